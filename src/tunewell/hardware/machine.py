"""The cores and memory that this process may use.

Most facts come from psutil. Cgroups, the peak memory, the CPU's model and layout, and the PCI bus
are read from Linux's files.
"""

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
from typing import NamedTuple

import psutil

INFINIBAND = Path("/sys/class/infiniband")
CGROUP = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
PCI = Path("/sys/bus/pci/devices")
GOOGLE_PCI_ID = "0x1ae0"
TPU_IDS = {
    "0x0027": "v3", "0x005e": "v4", "0x0063": "v5e", "0x0062": "v5p", "0x006f": "v6e",
    "0x0076": "7x",
}  # fmt: skip


class _Core(NamedTuple):
    """A logical CPU. Sorting puts neighbours side by side."""

    socket: int
    physical_core: int  # The hardware threads of one core share this number.
    number: int


def usable_cores(workers: int = 1) -> int:
    """Returns one worker's share of the cores that affinity, cgroups and Slurm allow.

    A user's OMP_NUM_THREADS overrides that.
    """
    threads = _integer_variable("OMP_NUM_THREADS")
    # torchrun sets it to 1 where the user has not, which would leave most cores idle.
    under_users_torchrun = (
        "TORCHELASTIC_RUN_ID" in os.environ and "TUNEWELL_PARENT" not in os.environ
    )
    set_by_torchrun = threads == 1 and workers > 1 and under_users_torchrun
    if threads and not set_by_torchrun:
        return threads

    limits = [len(_affinity()) or psutil.cpu_count() or 1, *_cgroup_core_limits()]
    slurm_cores = _integer_variable("SLURM_CPUS_PER_TASK")  # Not every site enforces it.
    if slurm_cores is not None:
        limits.append(slurm_cores)
    return max(1, min(limits) // workers)


def _cgroup_core_limits() -> Iterator[int]:
    version_1 = _numbers(CGROUP / "cpu/cpu.cfs_quota_us") + _numbers(
        CGROUP / "cpu/cpu.cfs_period_us"
    )
    version_2 = [_numbers(folder / "cpu.max") for folder in _cgroups()]
    for numbers in (version_1, *version_2):
        if len(numbers) == 2:  # without a limit, the quota is "max" or -1
            quota, period = numbers
            yield math.ceil(quota / period)


def node_name() -> str:
    """Returns this machine's name, as Slurm knows it if it runs here."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def sockets() -> int:
    """Counts the CPU sockets on which this process may run."""
    return len({_locate(number).socket for number in _affinity()}) or 1


def pin(worker: int, workers: int) -> None:
    """Pin a worker to neighbouring cores of its own, if the workers divide up all cores."""
    cores = sorted(_affinity(), key=_locate)
    threads = usable_cores()
    if sys.platform == "linux" and workers > 1 and threads == len(cores) // workers:
        os.sched_setaffinity(0, cores[worker * threads : (worker + 1) * threads])


def _affinity() -> set[int]:
    """Return the logical CPUs on which this process may run, or an empty set on macOS."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def _locate(number: int) -> _Core:
    """Look up the socket and the physical core of a logical CPU."""
    folder = Path(f"/sys/devices/system/cpu/cpu{number}/topology")
    sockets = _numbers(folder / "physical_package_id") or [0]
    physical_cores = _numbers(folder / "core_id") or [0]
    return _Core(sockets[0], physical_cores[0], number)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the block, and restores them after it."""
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def usable_memory() -> int:
    """Returns the bytes of memory that the machine has, or that cgroups and Slurm allow."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups():
        limits += _numbers(folder / "memory.max")
    for folder in _cgroups("memory"):
        limits += _numbers(folder / "memory.limit_in_bytes")

    # To Slurm, 0 means all of the node's memory.
    mib_per_node = _integer_variable("SLURM_MEM_PER_NODE")
    if mib_per_node:
        limits.append(2**20 * mib_per_node)
    mib_per_cpu = _integer_variable("SLURM_MEM_PER_CPU")
    cpus = _integer_variable("SLURM_CPUS_ON_NODE")
    if mib_per_cpu and cpus:
        limits.append(2**20 * mib_per_cpu * cpus)
    return min(limits)


def free_memory() -> int:
    """Returns the bytes that this process could still take."""
    return min(usable_memory(), psutil.virtual_memory().available)


def worker_memory(workers: int = 1) -> int:
    """Return the bytes that one worker on this node may use, including what it already holds."""
    usage = psutil.Process().memory_info()
    # Pages of mapped files count as free already. Only Linux reports `shared` and `data`.
    held = usage.rss - getattr(usage, "shared", 0)
    limits = [usable_memory() // workers, free_memory() // workers + held]
    counted = {resource.RLIMIT_AS: usage.vms, resource.RLIMIT_DATA: getattr(usage, "data", 0)}
    for kind, used in counted.items():
        limit = _soft_limit(kind)
        if limit is not None:
            limits.append(limit - used + held)
    return min(limits)


def counts_addresses() -> bool:
    """Return whether memory that is reserved but untouched counts against a limit here."""
    never_overcommits = _numbers(Path("/proc/sys/vm/overcommit_memory")) == [2]
    kinds = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return never_overcommits or any(_soft_limit(kind) is not None for kind in kinds)


def resident_memory() -> int:
    """Returns the bytes that this process holds now."""
    return psutil.Process().memory_info().rss


def peak_memory() -> int:
    """Returns the most bytes that this process has held since `forget_peak_memory`."""
    # psutil has no peak on Linux, and getrusage's includes that of the parent process.
    match = re.search(r"VmHWM:\s*(\d+) kB", _read(Path("/proc/self/status")))
    if match:
        return 1024 * int(match[1])
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def forget_peak_memory() -> None:
    """Resets the peak to what is held now, on Linux."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def tpu() -> str | None:
    """Return the kind of TPU that this machine has, such as "v5e", or None.

    This reads the PCI bus, since asking XLA would claim the chips for this process.
    """
    for device in PCI.glob("*"):
        if _read(device / "vendor").strip() == GOOGLE_PCI_ID:
            device_id = _read(device / "device").strip()
            if device_id in TPU_IDS:
                return TPU_IDS[device_id]
    return None


def lockable_memory() -> tuple[str, bool]:
    """Returns the limit on locked memory, and whether InfiniBand is here and needs more."""
    limit = _soft_limit(resource.RLIMIT_MEMLOCK)
    if limit is None:
        return "unlimited", False
    return f"{limit // 1024:,} KiB", limit < 2**30 and any(INFINIBAND.glob("*"))


def processor() -> str:
    """Describes the CPU well enough to tell apart two on which a measurement would differ."""
    lines = _read(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines()
    telling = [line for line in lines if line.startswith(("model", "cpu family", "flags", "Feat"))]
    return "\n".join([platform.machine(), *telling])


def _cgroups(controller: str = "") -> list[Path]:
    """Lists this process's cgroup and those above it. Version 1 has a tree for each controller."""
    match = re.search(rf"^\d+:{controller}:/(.*)$", _read(OWN_CGROUPS), re.MULTILINE)
    group = Path(match[1] if match else "")
    return [CGROUP / controller / folder for folder in (group, *group.parents)]


def _soft_limit(kind: int) -> int | None:
    """Return the soft limit on a resource, as `ulimit` shows it, or None if it is unlimited."""
    limit, _ = resource.getrlimit(kind)
    return None if limit == resource.RLIM_INFINITY else limit


def _integer_variable(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
