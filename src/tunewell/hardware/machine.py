"""The cores and memory that this process may use."""

import ctypes
import math
import os
import platform
import re
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Every core within the affinity mask and the cgroup's quota, unless OMP_NUM_THREADS says."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [_numbers(folder / "cpu.max") for folder in _cgroups()]
    quotas.append(
        [n for f in ("quota", "period") for n in _numbers(CGROUP / f"cpu/cpu.cfs_{f}_us")]
    )
    return min([cores or 1, *(math.ceil(q[0] / q[1]) for q in quotas if len(q) == 2)])


def usable_memory() -> int:
    """Bytes of memory: the machine's, or the cgroup's limit."""
    files = [folder / "memory.max" for folder in _cgroups()]
    files.append(CGROUP / "memory/memory.limit_in_bytes")
    limits = [limit for file in files for limit in _numbers(file)]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def free_memory() -> int:
    """Bytes that this process could still take."""
    found = re.search(r"MemAvailable:\s*(\d+)", _read(Path("/proc/meminfo")))
    return min(usable_memory(), 1024 * int(found[1])) if found else usable_memory()


def processor() -> str:
    """Enough about the CPU to tell apart two on which a measurement would differ."""
    lines = _read(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines()
    telling = [line for line in lines if line.startswith(("model", "cpu family", "flags", "Feat"))]
    return "\n".join([platform.machine(), *telling])


def keep_freed_memory() -> None:
    """Stops glibc from returning each large tensor to the system, to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def _cgroups() -> list[Path]:
    """This process's cgroup and those above it."""
    own = _read(Path("/proc/self/cgroup")).partition("0::/")[2].strip()
    return [CGROUP / own, *(CGROUP / parent for parent in Path(own).parents)]


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
