"""The compiled part. It must be loaded before torch, which looks for CUDA only once."""

import ctypes
import os
import sys

from simcuda import CARDS

assert "torch" not in sys.modules
library = ctypes.CDLL(os.environ["SIMCUDA_LIBRARY"])
library.get_memory_held.restype = ctypes.c_long
library.register_device()

NAME = os.environ["SIMCUDA_GPU"]
CAPABILITY, MEMORY = CARDS[NAME][0], CARDS[NAME][1] * 2**30

count, syncs_raise, memory_limit, memory_peak, bytes_exchanged = (
    ctypes.c_long.in_dll(library, name)
    for name in ("device_count", "syncs_raise", "memory_limit", "memory_peak", "bytes_exchanged")
)
count.value, memory_limit.value = int(os.environ["SIMCUDA_COUNT"]), MEMORY


def on_host(tensor):
    """The same memory as a CPU's tensor, for a kernel that is written in Python."""
    import torch

    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(tensor.untyped_storage(), *layout)
