"""The way to the kernels in the folder c, which a CPU with AVX2 runs if GCC is installed."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from tunewell.hardware import compiler

SOURCES = Path(__file__).with_name("c")


class Operand(ctypes.Structure):
    """`Tensor` in vectors.h."""

    _fields_ = (("address", ctypes.c_void_p), ("bf16", ctypes.c_long))


def library() -> ctypes.CDLL | None:
    return compiler.library(SOURCES)


def takes(*tensors: Tensor) -> bool:
    """Plain tensors alone: a sharded or quantized one has no values at its address."""
    return all(
        type(t) in (Tensor, torch.nn.Parameter)
        and t.is_cpu
        and t.dtype in (torch.float32, torch.bfloat16)
        for t in tensors
    )


def operand(tensor: Tensor) -> Operand:
    """It does not keep the tensor alive."""
    assert tensor.is_contiguous()
    return Operand(tensor.data_ptr(), tensor.dtype == torch.bfloat16)
