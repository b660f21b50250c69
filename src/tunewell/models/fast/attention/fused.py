"""Attention on a CPU in one call of a C kernel, which saves no probabilities and moves no rows.

`tiled` spends more time on gathering rows and on sweeping over the scores than on its matmuls. It
remains for a machine without GCC or AVX2, and draws the same dropout masks.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunewell.models import dropout
from tunewell.models.batch import Batch
from tunewell.models.fast.attention import compiled, disentangled, relative, tiles
from tunewell.models.network import Network

_OPERANDS = "q k v upstream out grad_k grad_v"
_ADDRESSES = "scratch strip query_bounds key_bounds starts"
_COUNTS = "examples longest heads key_heads width causal window places round_to threads"


class _Call(ctypes.Structure):
    """The C kernel's arguments. It mirrors `Call` in attention.c, field for field."""

    _fields_ = (
        *((name, compiled.Operand) for name in _OPERANDS.split()),
        *((name, ctypes.c_void_p) for name in _ADDRESSES.split()),
        *((name, ctypes.c_long) for name in _COUNTS.split()),
        ("scale", ctypes.c_float),
        ("keep_scale", ctypes.c_float),
    )


def install(network: Network) -> bool:
    """Switch packed attention over to the C kernel, and return whether it could."""
    if not network.on_cpu or not network.packed:
        return False
    if disentangled.applies(network) or relative.applies(network):
        return False
    if not compiled.library():
        return False
    network.patch(network.context, "fused", True)
    return True


@dataclass(frozen=True)
class Work:
    """All that the kernel needs besides its tensors. The backward pass uses it again."""

    batch: Batch
    masks: dropout.Masks | None
    causal: bool
    scale: float
    window: int | None

    def run(self, q: Tensor, k: Tensor, v: Tensor, **operands: Tensor) -> None:
        """Call the kernel, which writes to `out`. Given `upstream`, it runs the backward pass."""
        lengths = self.batch.lengths
        # The C code doesn't check its bounds.
        if len(k) != sum(lengths) or len(q) not in (len(k), len(lengths)):
            raise ValueError("attention over other tokens than the batch's")
        call = _Call(
            examples=len(lengths),
            longest=max(lengths),
            heads=q.shape[1],
            key_heads=k.shape[1],
            width=q.shape[2],
            causal=self.causal,
            window=self.window or 0,
            places=dropout.PERIOD,
            round_to=tiles.ROUND_TO,
            threads=torch.get_num_threads(),
            scale=self.scale,
            keep_scale=self.masks.scale if self.masks else 1.0,
        )
        for name, tensor in (operands | {"q": q, "k": k, "v": v}).items():
            setattr(call, name, compiled.operand(tensor))

        kernel: Any = compiled.library()
        cu_seqlens_q = cu_seqlens_k = self.batch.cu_seqlens
        if len(q) != len(k):  # one query for each example
            cu_seqlens_q = torch.arange(len(lengths) + 1, dtype=torch.int32)
        scratch_size = kernel.room(ctypes.byref(call))
        buffers = {  # held here until the kernel returns
            "query_bounds": cu_seqlens_q,
            "key_bounds": cu_seqlens_k,
            "scratch": torch.zeros(call.threads, scratch_size, dtype=torch.float32),
        }
        if self.masks:
            buffers["strip"] = self.masks.strip(torch.float32)
            buffers["starts"] = self.masks.segment_starts
        for name, buffer in buffers.items():
            setattr(call, name, buffer.data_ptr())
        kernel.attend(ctypes.byref(call))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Work, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.work = work
        out = torch.empty_like(q)
        work.run(q, k, v, out=out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        heads = q.shape[1]
        key_heads = k.shape[1]
        grad_q = torch.empty_like(q)
        # [tokens, heads, width]: each query head writes its own, so that no two threads collide.
        grad_k = k.new_empty(len(k), *q.shape[1:])
        grad_v = k.new_empty(len(k), *q.shape[1:])
        ctx.work.run(q, k, v, upstream=grad.contiguous(), out=grad_q, grad_k=grad_k, grad_v=grad_v)
        if heads > key_heads:
            grad_k = grad_k.unflatten(1, (key_heads, -1)).sum(2)
            grad_v = grad_v.unflatten(1, (key_heads, -1)).sum(2)
        return None, grad_q, grad_k, grad_v


def applies(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Return whether the C kernel supports these tensors, each [tokens, heads, width]."""
    shapes_fit = k.shape == v.shape and q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0
    return shapes_fit and compiled.accepts(q, k, v)


def attend(work: Work, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend within each example. The inputs and the result are [tokens, heads, width].

    `q` may instead hold only each example's first token, and then so does the result.
    """
    return _Attention.apply(work, q.contiguous(), k.contiguous(), v.contiguous())
