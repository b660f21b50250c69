"""Loads the kernels in the folder `c`, which need GCC and a CPU with AVX2."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from tunewell.hardware.cpu import compiler

SOURCES = Path(__file__).with_name("c")


class Operand(ctypes.Structure):
    """A tensor's address and dtype for the C kernels. It mirrors `Tensor` in vectors.h."""

    _fields_ = (("address", ctypes.c_void_p), ("bf16", ctypes.c_long))


def library() -> ctypes.CDLL | None:
    """Return the compiled kernels, or None if this machine can't build or run them."""
    return compiler.library(SOURCES)


def accepts(*tensors: Tensor) -> bool:
    """Return whether all are plain CPU tensors in fp32 or bf16, which the C kernels can read.

    A sharded or quantized tensor has no plain values.
    """
    return all(
        type(t) in (Tensor, torch.nn.Parameter)
        and t.is_cpu
        and t.dtype in (torch.float32, torch.bfloat16)
        for t in tensors
    )


def operand(tensor: Tensor) -> Operand:
    """Return a tensor's address and type for C. The caller must keep the tensor alive."""
    assert tensor.is_contiguous()
    return Operand(tensor.data_ptr(), tensor.dtype == torch.bfloat16)
