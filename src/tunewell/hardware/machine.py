"""The cores and memory that this process may use."""

import math
import os
import platform
import re
import resource
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

INFINIBAND = Path("/sys/class/infiniband")
CGROUP = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
PCI = Path("/sys/bus/pci/devices")
TPU_IDS = {
    "0x0027": "v3", "0x005e": "v4", "0x0063": "v5e", "0x0062": "v5p", "0x006f": "v6e",
    "0x0076": "7x",
}  # fmt: skip


def usable_cores(workers: int = 1) -> int:
    """One worker's share of the affinity mask and the cgroup's quota, or OMP_NUM_THREADS."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets it to 1 where the user has not, which would leave most cores idle.
    by_torchrun = asked == "1" and workers > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    if (
        asked.isdecimal()
        and int(asked)
        and not (by_torchrun and "TUNEWELL_PARENT" not in os.environ)
    ):
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [_numbers(folder / "cpu.max") for folder in _cgroups()]
    quotas.append(
        [n for f in ("quota", "period") for n in _numbers(CGROUP / f"cpu/cpu.cfs_{f}_us")]
    )
    usable = min([cores or 1, *(math.ceil(q[0] / q[1]) for q in quotas if len(q) == 2)])
    allotted = os.environ.get("SLURM_CPUS_PER_TASK", "")  # which not every site enforces
    return max(1, min(usable, int(allotted) if allotted.isdecimal() else usable) // workers)


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def sockets() -> int:
    return len({_place(core)[0] for core in _allowed()}) or 1


def pin(worker: int, workers: int) -> None:
    """Gives a worker neighbouring cores of its own, if the workers share all cores between them."""
    cores, threads = sorted(_allowed(), key=_place), usable_cores()
    if sys.platform == "linux" and workers > 1 and threads == len(cores) // workers:
        os.sched_setaffinity(0, cores[worker * threads : (worker + 1) * threads])


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def _place(core: int) -> tuple[int, ...]:
    """A core's socket, then its number there, which its hardware threads share."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    return (*(sum(_numbers(folder / name)) for name in ("physical_package_id", "core_id")), core)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})


def usable_memory() -> int:
    """Bytes of memory: the machine's, or the limit of a cgroup or of Slurm."""
    files = [folder / "memory.max" for folder in _cgroups()]
    files += [folder / "memory.limit_in_bytes" for folder in _cgroups("memory")]
    limits = [limit for file in files for limit in _numbers(file)]
    for name, times in (("NODE", "1"), ("CPU", os.environ.get("SLURM_CPUS_ON_NODE", ""))):
        if (given := os.environ.get(f"SLURM_MEM_PER_{name}", "")).isdecimal() and times.isdecimal():
            limits += [2**20 * int(given) * int(times)] if int(given) else []
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def free_memory() -> int:
    """Bytes that this process could still take."""
    return min(usable_memory(), _sizes("/proc/meminfo").get("MemAvailable") or usable_memory())


def own_memory(workers: int = 1) -> int:
    """Bytes that one of this node's workers can have in all, with what it holds by now."""
    own = _sizes("/proc/self/status")
    held = own.get("RssAnon", 0)
    most = [min(usable_memory() // workers, free_memory() // workers + held)]
    for kind, counted in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            most.append(limit - own.get(counted, 0) + held)
    return min(most)


def counts_addresses() -> bool:
    """Whether memory counts against some limit even before it is touched."""
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    strict = _numbers(Path("/proc/sys/vm/overcommit_memory")) == [2]
    return strict or limits != {resource.RLIM_INFINITY}


def resident_memory() -> int:
    return _sizes("/proc/self/status").get("VmRSS", 0)


def peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _sizes("/proc/self/status").get(
        "VmHWM", peak * (1 if sys.platform == "darwin" else 1024)
    )


def forget_peak_memory() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _sizes(file: str) -> dict[str, int]:
    return {k: 1024 * int(v) for k, v in re.findall(r"(\w+):\s*(\d+) kB", _read(Path(file)))}


def tpu() -> str | None:
    """Its kind, by the PCI bus. Asking XLA would take the chips for this process."""
    for device in PCI.glob("*"):
        by_google = _read(device / "vendor").strip() == "0x1ae0"
        if by_google and (kind := TPU_IDS.get(_read(device / "device").strip())):
            return kind
    return None


def lockable_memory() -> tuple[str, bool]:
    """The limit on locked memory, and whether this machine's InfiniBand, if any, needs more."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return "unlimited", False
    return f"{limit // 1024:,} KiB", limit < 2**30 and any(INFINIBAND.glob("*"))


def processor() -> str:
    """Enough about the CPU to tell apart two on which a measurement would differ."""
    lines = _read(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines()
    telling = [line for line in lines if line.startswith(("model", "cpu family", "flags", "Feat"))]
    return "\n".join([platform.machine(), *telling])


def _cgroups(controller: str = "") -> list[Path]:
    """This process's cgroup and those above it. Version 1 has a tree for each controller."""
    found = re.search(rf"^\d+:{controller}:/(.*)$", _read(OWN_CGROUPS), re.MULTILINE)
    own = Path(found[1] if found else "")
    return [CGROUP / controller / folder for folder in (own, *own.parents)]


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
