"""glibc's heap. Keeping freed memory is faster than faulting it in again, but leaves gaps.

Huge pages spare the CPU most of its address look-ups, which are dearest in a virtual machine.
"""

import ctypes
import os
import platform

from tunewell.hardware import machine

GROWTH = 1.35  # beyond what one step needs, at which the gaps are given back
MOST_AHEAD = 2**32
IS_GLIBC = platform.libc_ver()[0] == "glibc"
MADV_HUGEPAGE, MADV_NOHUGEPAGE = 14, 15
_ahead = 0  # bytes of untouched heap that are marked for huge pages


def bound_kernel_caches() -> None:
    """oneDNN keeps a kernel for each shape, and a thousand small ones pin the heap's gaps open.

    Both caches read their size once, at their first use.
    """
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


def keep_freed_memory(keep: bool = True) -> None:
    """Not for a sharded model, the gaps between whose parts would add up to the whole."""
    global _ahead
    if IS_GLIBC:
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0 if keep else 2**16)
        libc.mallopt(mmap_threshold, 2**19)
        libc.mallopt(trim_threshold, -1 if keep else 2**24)
        if _ahead:
            _advise(MADV_NOHUGEPAGE)
        wanted = keep and not machine.counts_addresses()
        _ahead = min(MOST_AHEAD, machine.usable_memory() // 4) if wanted else 0
        _use_huge_pages()


def _use_huge_pages() -> None:
    """Only what the heap already spans can be marked, so it is first stretched."""
    if _ahead:
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_ahead))))
        _advise(MADV_HUGEPAGE)


def _advise(advice: int) -> None:
    libc = ctypes.CDLL(None)
    libc.sbrk.restype = ctypes.c_size_t
    if start := machine.heap_start():
        size = libc.sbrk(ctypes.c_ssize_t(0)) - start
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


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
        _use_huge_pages()

    def give_back(self) -> None:
        self._fresh = True
        if IS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)
        _use_huge_pages()
