"""A CPU's attention in one compiled call, which keeps no weights and moves no rows.

Tiles spend more time on gathering rows and on passes over the scores than on their products.
They remain for a machine without GCC or AVX2, and give the same dropout masks.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunewell.models import dropout
from tunewell.models.batch import Batch
from tunewell.models.fast.attention import compiled, disentangled, tiles
from tunewell.models.network import Network

_OPERANDS = "q k v upstream out grad_k grad_v"
_ADDRESSES = "scratch strip query_bounds key_bounds starts"
_COUNTS = "examples longest heads key_heads width causal window places round_to threads"


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, compiled.Operand) for name in _OPERANDS.split()),
        *((name, ctypes.c_void_p) for name in _ADDRESSES.split()),
        *((name, ctypes.c_long) for name in _COUNTS.split()),
        ("scale", ctypes.c_float),
        ("keep_scale", ctypes.c_float),
    )


def install(network: Network) -> bool:
    wanted = network.on_cpu and network.packed and not disentangled.applies(network)
    if not (wanted and compiled.library()):
        return False
    network.patch(network.context, "fused", True)
    return True


@dataclass(frozen=True)
class Work:
    batch: Batch
    masks: dropout.Masks | None
    causal: bool
    scale: float
    window: int | None

    def run(self, q: Tensor, k: Tensor, v: Tensor, **others: Tensor) -> None:
        lengths, bounds, masks = self.batch.lengths, self.batch.cu_seqlens, self.masks
        # Nothing in C would notice.
        if len(k) != sum(lengths) or len(q) not in (len(k), len(lengths)):
            raise ValueError("attention over other tokens than the batch's")
        call = _Call(
            examples=len(lengths), longest=max(lengths), heads=q.shape[1], key_heads=k.shape[1],
            width=q.shape[2], causal=self.causal, window=self.window or 0, places=dropout.PLACES,
            round_to=tiles.ROUND_TO, threads=torch.get_num_threads(), scale=self.scale,
            keep_scale=masks.scale if masks else 1.0,
        )  # fmt: skip
        for name, tensor in (others | {"q": q, "k": k, "v": v}).items():
            setattr(call, name, compiled.operand(tensor))
        kernel: Any = compiled.library()
        firsts = torch.arange(len(lengths) + 1, dtype=torch.int32)
        room = kernel.room(ctypes.byref(call))
        tensors = {
            "key_bounds": bounds,
            "query_bounds": bounds if len(q) == len(k) else firsts,
            "scratch": torch.zeros(call.threads, room, dtype=torch.float32),
        }
        if masks:
            tensors |= {"strip": masks.strip(torch.float32), "starts": masks.own}
        for name, tensor in tensors.items():
            setattr(call, name, tensor.data_ptr())
        kernel.attend(ctypes.byref(call))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Work, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.work = work
        work.run(q, k, v, out=(out := torch.empty_like(q)))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        grad_q, shared = torch.empty_like(q), [k.new_empty(len(k), *q.shape[1:]) for _ in "kv"]
        ctx.work.run(
            q, k, v, upstream=grad.contiguous(), out=grad_q, grad_k=shared[0], grad_v=shared[1]
        )
        if q.shape[1] > k.shape[1]:
            shared = [each.unflatten(1, (k.shape[1], -1)).sum(2) for each in shared]
        return None, grad_q, *shared


def applies(q: Tensor, k: Tensor, v: Tensor) -> bool:
    alike = k.shape == v.shape and q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0
    return alike and compiled.takes(q, k, v)


def attend(work: Work, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[tokens, heads, width]. `q` may hold each example's first token alone."""
    return _Attention.apply(work, q.contiguous(), k.contiguous(), v.contiguous())
