// A "cuda" device for a CPU build of torch. Its tensors say cuda:N and keep their values on the host.
//
// One boxed kernel serves every operator under the CUDA dispatch key. It checks devices as CUDA
// does, raises where CUDA would make the host wait, counts memory, and runs the CPU's kernel.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

using namespace c10;
using Names = std::set<std::string>;

// Python reads and sets these through ctypes.
extern "C" {
long device_count = 1;
long syncs_raise = 0;
long memory_limit = 0;
long memory_peak = 0;
long bytes_exchanged = 0;  // the largest tensor of each collective, added up
}

static thread_local int selected_device = 0;
static std::atomic<long> memory_held = 0;

// Devices, streams and events. Work is done when its call returns, so nothing ever waits.

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(kCUDA, selected_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) selected_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
  double elapsedTime(void*, void*, const DeviceIndex) const override { return 1; }
};

// Pinned host memory is ordinary memory whose address we remember.

struct PinnedAllocator : Allocator {
  static inline std::mutex lock;
  static inline auto& sizes = *new std::map<const char*, size_t>;

  DataPtr allocate(size_t size) override {
    void* start = aligned_alloc(64, (size / 64 + 1) * 64);
    std::lock_guard held(lock);
    sizes[static_cast<char*>(start)] = size;
    return {start, start, &release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  static void release(void* start) {
    std::lock_guard held(lock);
    sizes.erase(static_cast<char*>(start));
    free(start);
  }
  static bool holds(const void* address) {
    auto byte = static_cast<const char*>(address);
    std::lock_guard held(lock);
    auto block = sizes.upper_bound(byte);
    if (block == sizes.begin()) return false;
    --block;
    return byte <= block->first + block->second;
  }
};

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasCUDA() const override { return device_count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return selected_device; }
  bool isPinnedPtr(const void* address) const override { return PinnedAllocator::holds(address); }
  Allocator* getPinnedMemoryAllocator() const override {
    static PinnedAllocator allocator;
    return &allocator;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

namespace c10d {
struct NoTimer : Timer {  // DDP asks for a timer of its device
  NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer)
}  // namespace c10d

// Device memory: a storage counts from the first operator that sees it on the device until it is
// freed. What a kernel needs only while it runs, and an allocator's gaps, are not counted.

struct CountedMemory {
  DataPtr memory;
  long size;
  static void release(void* context) {
    auto counted = static_cast<CountedMemory*>(context);
    memory_held -= counted->size;
    delete counted;
  }
};

static void count_memory(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return;
  StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  long size = storage->nbytes();
  if (storage->device_type() == kMeta) return;  // of a fake tensor
  if (size == 0 || storage->data_ptr().get_deleter() == &CountedMemory::release) return;
  TORCH_CHECK_WITH(OutOfMemoryError, memory_held + size <= memory_limit,
                   "CUDA out of memory. Tried to allocate ", size, " bytes");
  auto counted = new CountedMemory{storage->set_data_ptr({nullptr, Device(kCPU)}), size};
  storage->set_data_ptr({counted->memory.get(), counted, &CountedMemory::release, Device(kCPU)});
  memory_peak = std::max(memory_peak, memory_held += size);
}

// The kernel.

static const Names COPIES = {"aten::copy_", "aten::_to_copy", "aten::_foreach_copy_"};
static const Names INDEXING = {"aten::index", "aten::index_put", "aten::index_put_",
                               "aten::_index_put_impl_"};
static const Names TAKE_HOST_SCALARS = {"aten::fill_", "aten::masked_fill", "aten::masked_fill_",
                                        "aten::where", "aten::floor_divide"};
static const Names READ_VALUES = {
    "aten::_local_scalar_dense", "aten::nonzero",    "aten::masked_select",      "aten::equal",
    "aten::_unique2",            "aten::unique_dim", "aten::unique_consecutive", "aten::bincount"};
static const Names SOFTMAXES = {"aten::_softmax", "aten::_log_softmax"};
static const Names SOFTMAX_GRADIENTS = {"aten::_softmax_backward_data",
                                        "aten::_log_softmax_backward_data"};
static const Names NEED_NO_KERNEL = {"aten::is_pinned", "aten::_pin_memory",
                                     "aten::_has_same_storage_numel"};

static void set_device(const at::Tensor& tensor, Device device) {
  struct Fields : TensorImpl {
    using TensorImpl::device_opt_;
  };
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(device);
  impl->*(&Fields::device_opt_) = device;
}

template <class Visit>
static void for_each_tensor(const IValue& value, Visit&& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

// One call of an operator. Its tensors are the CPU's for as long as this object lives.
struct Call {
  const OperatorHandle& op;
  const std::string& name;
  IValue* arguments;
  std::vector<std::pair<at::Tensor, Device>> inputs;
  std::optional<Device> device;     // of the first input that is on a GPU
  std::optional<Device> requested;  // by a `device` argument
  std::string misplaced;            // an argument on the wrong device
  std::string sync;                 // why the host would wait
  bool blocking = true, has_host_input = false, has_pageable_input = false;

  Call(const OperatorHandle& op, IValue* arguments)
      : op(op), name(op.schema().name()), arguments(arguments) {}

  ~Call() {
    for (auto& [tensor, home] : inputs)
      if (home.is_cuda()) set_device(tensor, home);
  }

  bool is_collective() const { return name.starts_with("c10d::"); }
  Device target() const { return requested.value_or(device.value_or(Device(kCUDA, selected_device))); }

  void read_argument(const Argument& argument, IValue& value) {
    if (value.isDevice()) {
      requested = value.toDevice();
      if (requested->is_cuda() && !requested->has_index()) requested->set_index(selected_device);
      if (requested->is_cuda()) value = Device(kCPU);
    }
    if (argument.name() == "non_blocking") {
      blocking = !value.toBool();
      value = false;
    }
    TORCH_CHECK(!value.isGenerator() || value.toGenerator().device().is_cuda(),
                "Expected a 'cuda' device type for generator but found 'cpu'");
    for_each_tensor(value, [&](const at::Tensor& tensor) { read_tensor(argument, tensor); });
  }

  void read_tensor(const Argument& argument, const at::Tensor& tensor) {
    inputs.emplace_back(tensor, tensor.device());
    bool is_index = INDEXING.contains(name) && argument.name() == "indices";
    if (is_index && tensor.scalar_type() == kBool) sync = "an index of booleans";
    if (tensor.is_cuda()) {
      if (!device) device = tensor.device();
      if (*device != tensor.device()) misplaced = argument.name();
      return;
    }
    has_host_input = true;
    has_pageable_input |= tensor.has_storage() && !PinnedAllocator::holds(tensor.storage().data());
    if (is_index) {
      sync = "an index on the host";
      return;
    }
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool takes_scalars = op.hasTag(at::Tag::pointwise) || name.starts_with("aten::_foreach") ||
                         INDEXING.contains(name) || TAKE_HOST_SCALARS.contains(name);
    if (tensor.dim() > 0 || is_written || !takes_scalars) misplaced = argument.name();
  }

  void check() {
    if (!COPIES.contains(name)) {
      TORCH_CHECK(misplaced.empty() || !device, "Expected all tensors to be on the same device, but ",
                  misplaced, " of ", name, " is not on ", device->str());
    } else if (requested ? requested->is_cpu() : inputs[0].second.is_cpu()) {
      if (blocking) sync = "a copy to the host";
    } else if (has_host_input && (blocking || has_pageable_input)) {
      sync = blocking ? "a blocking copy from the host" : "a copy from memory that is not pinned";
    }
    bool repeats_by_tensor = name == "aten::repeat_interleave" && arguments[1].isNone();
    if (READ_VALUES.contains(name) || repeats_by_tensor) sync = "reading values";
    TORCH_CHECK(sync.empty() || !syncs_raise, "called a synchronizing CUDA operation: ", sync,
                ", in ", name);
  }

  void move_to_host() {
    long largest = 0;
    for (auto& [tensor, home] : inputs) {
      if (!home.is_cuda()) continue;
      count_memory(tensor);
      set_device(tensor, Device(kCPU));
      if (is_collective()) largest = std::max<long>(largest, tensor.nbytes());
    }
    bytes_exchanged += largest;
  }

  // Where CUDA's kernel takes types that the CPU's does not. Gives the result's type, if it differs.
  std::optional<ScalarType> convert_arguments() {
    if (SOFTMAXES.contains(name) && arguments[2].toBool()) {
      arguments[0] = arguments[0].toTensor().to(kFloat);
      arguments[2] = false;
    } else if (SOFTMAX_GRADIENTS.contains(name)) {
      ScalarType wanted = arguments[3].toScalarType();
      arguments[3] = arguments[0].toTensor().scalar_type();
      return wanted;
    } else if (name == "aten::histc" && !arguments[0].toTensor().is_floating_point()) {
      ScalarType wanted = arguments[0].toTensor().scalar_type();
      arguments[0] = arguments[0].toTensor().to(kDouble);
      return wanted;
    }
    return std::nullopt;
  }

  void place_result(const at::Tensor& result) {
    for (auto& [input, home] : inputs) {
      if (!input.is_same(result)) continue;
      if (home.is_cuda()) count_memory(result);  // which may have been resized
      return;
    }
    if (!target().is_cuda()) return;
    count_memory(result);
    set_device(result, target());
  }
};

static void run_on_host(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  const auto& arguments = op.schema().arguments();
  size_t first = stack->size() - arguments.size();
  Call call(op, stack->data() + first);
  for (size_t i = 0; i < arguments.size(); i++) call.read_argument(arguments[i], (*stack)[first + i]);
  call.check();
  call.move_to_host();
  auto result_type = call.convert_arguments();
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  if (result_type) stack->back() = stack->back().toTensor().to(*result_type);
  // Gloo works in a thread of its own, which must be done before the tensors are a GPU's again.
  if (call.is_collective() && !stack->empty() && stack->back().isCustomClass())
    stack->back().toCustomClass<c10d::Work>()->wait();
  for (size_t i = first; i < stack->size(); i++)
    for_each_tensor((*stack)[i], [&](const at::Tensor& result) { call.place_result(result); });
}

extern "C" {
long get_device() { return selected_device; }
void select_device(long index) { selected_device = index; }
long get_memory_held() { return memory_held; }
void register_device() { impl::device_guard_impl_registry[int(kCUDA)].store(new Guard()); }

// For each operator of a namespace that the CPU can run.
void register_kernels(const char* prefix) {
  static auto& handles = *new std::vector<RegistrationHandleRAII>;
  struct Silent : WarningHandler {  // about the few CUDA kernels that are replaced
    void process(const Warning&) override {}
  } silent;
  WarningUtils::WarningHandlerGuard quietly(&silent);
  auto& dispatcher = Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with(prefix) || NEED_NO_KERNEL.contains(name.name)) continue;
    for (auto key : {DispatchKey::CPU, DispatchKey::CompositeExplicitAutograd,
                     DispatchKey::CompositeExplicitAutogradNonFunctional}) {
      if (!op->hasKernelForDispatchKey(key)) continue;
      auto kernel = KernelFunction::makeFromBoxedFunction<&run_on_host>();
      handles.push_back(
          dispatcher.registerImpl(name, DispatchKey::CUDA, kernel, std::nullopt, nullptr, "simcuda"));
      break;
    }
  }
}
}
