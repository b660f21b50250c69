"""Tunes glibc's heap. Keeping freed memory avoids page faults, but fragments the heap.

Where `arena` is installed it holds the large tensors, and these functions control it too.
"""

import ctypes
import os
import platform

from tunewell.hardware import machine
from tunewell.hardware.cpu import arena

GROWTH = 1.35  # Freed memory is released once the process holds this multiple of a step's need.
IS_GLIBC = platform.libc_ver()[0] == "glibc"
# The parameters of mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4


def bound_kernel_caches() -> None:
    """Limit oneDNN's kernel caches. Call this before the first matmul, which reads the limits.

    oneDNN keeps a kernel for each shape, and a thousand small allocations fragment the heap.
    """
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


def keep_freed_memory(keep: bool = True) -> None:
    """Choose whether the allocators keep freed memory for reuse, or return it to the system.

    Don't keep it for a sharded model, where the freed parts would add up to the whole model.
    """
    arena.use(keep)
    if IS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0 if keep else 2**16)
        libc.mallopt(M_MMAP_THRESHOLD, 2**19)
        libc.mallopt(M_TRIM_THRESHOLD, -1 if keep else 2**24)


class Gaps:
    """Limits the heap's fragmentation, which grows as micro-batches of varied sizes come and go."""

    def __init__(self) -> None:
        self._needed = 0  # the most that one step has taken, starting without gaps
        self._is_compact = True

    def after_step(self) -> None:
        """Release freed memory if the process holds much more than one step needs."""
        held = machine.resident_memory()
        if self._is_compact:
            self._needed = max(self._needed, held)
            self._is_compact = False
        elif held > GROWTH * self._needed:
            self.give_back()

    def give_back(self) -> None:
        """Return the freed memory of the heap and the arena to the operating system."""
        self._is_compact = True
        if IS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)
        arena.give_back()
