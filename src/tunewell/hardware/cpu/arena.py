"""An allocator for torch's large CPU tensors, on huge pages. It needs Linux and GCC's C++.

In glibc's heap, small objects land between the tensors and fragment it, which can add half to a
run's memory. Huge pages also spare the CPU most of its TLB misses.
"""

import ctypes
import functools
import sys
from pathlib import Path

import torch

from tunewell.hardware import machine
from tunewell.hardware.cpu import compiler

SOURCES = Path(__file__).with_name("c")
_library: ctypes.CDLL | None = None


def use(wanted: bool) -> None:
    """Turn the arena on or off for the tensors that are allocated from now on."""
    global _library
    if wanted:
        _library = _install()
    if _library:
        _library.keep(wanted)
        _library.give_back()


def installed() -> bool:
    """Return whether the arena has been made torch's allocator in this process."""
    return _library is not None


def give_back() -> None:
    """Return the arena's free pages to the operating system."""
    if _library:
        _library.give_back()


@functools.cache
def _install() -> ctypes.CDLL | None:
    """Compile the arena and make it torch's CPU allocator. Return None where that is impossible."""
    if sys.platform != "linux" or machine.counts_addresses():
        return None
    home = Path(torch.__file__).parent
    abi = int(torch.compiled_with_cxx11_abi())
    flags = (
        "-O1", "-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{home / 'include'}",
        f"-L{home / 'lib'}", "-lc10", "-lstdc++",
    )  # fmt: skip
    library = compiler.library(SOURCES, flags)
    if library is None:
        return None
    library.install.restype = ctypes.c_bool
    return library if library.install(ctypes.c_size_t(machine.usable_memory())) else None
