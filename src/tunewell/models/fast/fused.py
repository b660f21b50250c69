"""A CPU's attention in one compiled call, fused.c, which keeps no weights and moves no rows.

Tiles spend more time on gathering rows and on passes over the scores than on their products.
They remain for a machine without GCC or AVX2, and give the same dropout masks.
"""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewell.hardware import compiler
from tunewell.models import dropout
from tunewell.models.batch import Batch
from tunewell.models.fast import disentangled, tiles
from tunewell.models.network import Network

SOURCE = Path(__file__).with_suffix(".c")
_ADDRESSES = "q k v upstream out grad_k grad_v scratch strip query_bounds key_bounds starts"
_COUNTS = "examples longest heads key_heads width causal window places round_to threads"


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _ADDRESSES.split()),
        *((name, ctypes.c_long) for name in _COUNTS.split()),
        ("scale", ctypes.c_float),
        ("keep_scale", ctypes.c_float),
    )


def install(network: Network) -> bool:
    wanted = network.on_cpu and network.packed and not disentangled.applies(network)
    if library := compiler.library(SOURCE) if wanted else None:
        network.patch(network.flight, "kernel", library)
    return library is not None


@dataclass(frozen=True)
class Work:
    kernel: ctypes.CDLL
    batch: Batch
    masks: dropout.Masks | None
    causal: bool
    scale: float
    window: int | None

    def run(self, q: Tensor, k: Tensor, v: Tensor, **others: Tensor) -> None:
        lengths, bounds, masks = self.batch.lengths, self.batch.bounds, self.masks
        # Nothing in C would notice.
        if len(k) != sum(lengths) or len(q) not in (len(k), len(lengths)):
            raise ValueError("attention over other tokens than the batch's")
        call = _Call(
            examples=len(lengths), longest=max(lengths), heads=q.shape[1], key_heads=k.shape[1],
            width=q.shape[2], causal=self.causal, window=self.window or 0, places=dropout.PLACES,
            round_to=tiles.ROUND_TO, threads=torch.get_num_threads(), scale=self.scale,
            keep_scale=masks.scale if masks else 1.0,
        )  # fmt: skip
        firsts = torch.arange(len(lengths) + 1, dtype=torch.int32)
        tensors = others | {"q": q, "k": k, "v": v, "key_bounds": bounds}
        tensors["query_bounds"] = bounds if len(q) == len(k) else firsts
        tensors["scratch"] = q.new_zeros(call.threads, self.kernel.room(ctypes.byref(call)))
        if masks:
            tensors |= {"strip": masks.strip(torch.float32), "starts": masks.own}
        for name, tensor in tensors.items():
            setattr(call, name, tensor.data_ptr())
        self.kernel.attend(ctypes.byref(call))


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
    return alike and v.is_cpu and v.dtype == torch.float32


def attend(work: Work, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[tokens, heads, width]. `q` may hold each example's first token alone."""
    return _Attention.apply(work, q.contiguous(), k.contiguous(), v.contiguous())
