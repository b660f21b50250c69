"""glibc's heap. Keeping freed memory is faster than faulting it in again, but leaves gaps.

Where there is an arena, the large tensors lie in that, and it follows the same rules.
"""

import ctypes
import os
import platform

from tunewell.hardware import arena, machine

GROWTH = 1.35  # beyond what one step needs, at which the gaps are given back
IS_GLIBC = platform.libc_ver()[0] == "glibc"


def bound_kernel_caches() -> None:
    """oneDNN keeps a kernel for each shape, and a thousand small ones pin the heap's gaps open.

    Both caches read their size once, at their first use.
    """
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


def keep_freed_memory(keep: bool = True) -> None:
    """Not for a sharded model, the gaps between whose parts would add up to the whole."""
    arena.use(keep)
    if IS_GLIBC:
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0 if keep else 2**16)
        libc.mallopt(mmap_threshold, 2**19)
        libc.mallopt(trim_threshold, -1 if keep else 2**24)


class Gaps:
    """Passes of varied sizes touch ever more of the heap. This keeps that within bounds."""

    def __init__(self) -> None:
        self._needed, self._fresh = 0, True

    def after_step(self) -> None:
        held = machine.resident_memory()
        if self._fresh:
            self._needed, self._fresh = max(self._needed, held), False
        elif held > GROWTH * self._needed:
            self.give_back()

    def give_back(self) -> None:
        self._fresh = True
        if IS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)
        arena.give_back()
