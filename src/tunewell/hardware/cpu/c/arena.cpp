// An allocator of torch's large CPU tensors: the best fit in one range of huge pages.
// arena.py says why. Whatever it doesn't take goes to torch's own allocator.

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <map>
#include <set>

namespace {

constexpr size_t SMALLEST = 1 << 16, ALIGNMENT = 64, HUGE_PAGE = 1 << 21;

size_t rounded_up(size_t number, size_t unit) { return (number + unit - 1) / unit * unit; }

void release(void *address);

struct Arena final : c10::Allocator {
    c10::Allocator *const plain = c10::GetDefaultCPUAllocator();
    size_t start = 0, end = 0;
    bool keeps = true;
    std::mutex lock;
    std::map<size_t, size_t> taken, gaps;         // sizes by address
    std::set<std::pair<size_t, size_t>> by_size;  // the gaps again, as sizes and addresses

    void open_gap(size_t at, size_t size) {
        gaps[at] = size;
        by_size.emplace(size, at);
    }

    size_t close_gap(size_t at) {
        size_t size = gaps.extract(at).mapped();
        by_size.erase({size, at});
        return size;
    }

    void *take(size_t size) {
        std::lock_guard guard(lock);
        auto fit = by_size.lower_bound({size, 0});
        if (!keeps || fit == by_size.end()) return nullptr;
        size_t at = fit->second, used = taken[at] = rounded_up(size, ALIGNMENT);
        if (size_t rest = close_gap(at) - used) open_gap(at + used, rest);
        return (void *)at;
    }

    void put_back(size_t at) {
        std::lock_guard guard(lock);
        size_t size = taken.extract(at).mapped();
        if (gaps.count(at + size)) size += close_gap(at + size);
        if (auto before = gaps.lower_bound(at); before != gaps.begin()) {
            --before;
            if (before->first + before->second == at) size += close_gap(at = before->first);
        }
        open_gap(at, size);
        if (!keeps) give_back(at, size);
    }

    static void give_back(size_t at, size_t size) {
        size_t first = rounded_up(at, HUGE_PAGE), last = (at + size) / HUGE_PAGE * HUGE_PAGE;
        if (first < last) madvise((void *)first, last - first, MADV_DONTNEED);
    }

    c10::DataPtr allocate(size_t size) override {
        void *address = size < SMALLEST ? nullptr : take(size);
        if (address) c10::profiledCPUMemoryReporter().New(address, size);
        else address = plain->raw_allocate(size);
        return {address, address, release, c10::Device(c10::DeviceType::CPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    void copy_data(void *to, const void *from, size_t size) const override {
        default_copy_data(to, from, size);
    }
};

Arena &arena = *new Arena;  // never destroyed, since tensors are freed until the very end

void release(void *address) {
    size_t at = (size_t)address;
    if (at < arena.start || at >= arena.end) return arena.plain->raw_deallocate(address);
    c10::profiledCPUMemoryReporter().Delete(address);
    arena.put_back(at);
}

}  // namespace

// Reserves the addresses, once. It leaves alone an allocator that the program has chosen.
extern "C" bool install(size_t size) {
    if (c10::GetCPUAllocator() != arena.plain) return false;
    size = rounded_up(size, HUGE_PAGE);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *range = mmap(nullptr, size + HUGE_PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (range == MAP_FAILED) return false;
    arena.start = rounded_up((size_t)range, HUGE_PAGE);
    arena.end = arena.start + size;
    madvise((void *)arena.start, size, MADV_HUGEPAGE);
    arena.open_gap(arena.start, size);
    auto unlock = [] { arena.lock.unlock(); };
    pthread_atfork([] { arena.lock.lock(); }, unlock, unlock);
    c10::SetCPUAllocator(&arena);
    return true;
}

// While it doesn't keep, it takes no tensor, and gives back those that it has as they are freed.
extern "C" void keep(bool keeps) {
    std::lock_guard guard(arena.lock);
    arena.keeps = keeps;
}

extern "C" void give_back() {
    std::lock_guard guard(arena.lock);
    for (auto [at, size] : arena.gaps) Arena::give_back(at, size);
}
