"""glibc's heap. Keeping freed memory is faster than faulting it in again, but leaves gaps.

Where there is an arena, the large tensors lie in that, and it follows the same rules.
"""

import ctypes
import os
import platform

from tunewell.hardware import machine
from tunewell.hardware.cpu import arena

GROWTH = 1.35  # beyond what one step needs, at which the gaps are given back
IS_GLIBC = platform.libc_ver()[0] == "glibc"
# The parameters of mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4


def bound_kernel_caches() -> None:
    """Limits oneDNN's caches, which read their size once, at their first use.

    oneDNN keeps a kernel for each shape, and a thousand small ones pin the heap's gaps open.
    """
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


def keep_freed_memory(keep: bool = True) -> None:
    """Has the allocators keep freed memory for reuse, or return it to the system.

    Don't keep it for a sharded model: the gaps between its parts would add up to the whole.
    """
    arena.use(keep)
    if IS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0 if keep else 2**16)
        libc.mallopt(M_MMAP_THRESHOLD, 2**19)
        libc.mallopt(M_TRIM_THRESHOLD, -1 if keep else 2**24)


class Gaps:
    """Bounds the heap's gaps, which grow as micro-batches of varied sizes come and go."""

    def __init__(self) -> None:
        self._needed = 0  # the most that one step has taken, starting without gaps
        self._is_compact = True

    def after_step(self) -> None:
        held = machine.resident_memory()
        if self._is_compact:
            self._needed = max(self._needed, held)
            self._is_compact = False
        elif held > GROWTH * self._needed:
            self.give_back()

    def give_back(self) -> None:
        """Returns the freed memory to the system."""
        self._is_compact = True
        if IS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)
        arena.give_back()
