"""Dropout whose mask is keyed by (seed, step, example, segment, call site).

An example then gets the same mask in whichever pass it is scheduled. The key picks a place in one
long strip of random draws, so a mask costs a copy, and need not be kept for the backward pass.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from tunewell.models.context import ForwardContext

_LEVELS = 2**16
PLACES = 4_194_301  # a prime, so that a mask which wraps around does not repeat in whole rows
_WIDEST = 2**18


class Masks:
    """The masks of one call. They hold 0 and 1, since bf16's rounding would bias the scale."""

    def __init__(self, context: ForwardContext, module: str, rate: float) -> None:
        site = xxhash.xxh3_64_intdigest(f"{context.batch.key} {context.site(module)}".encode())
        self._threshold = min(round(rate * _LEVELS), _LEVELS - 1)
        self.scale = _LEVELS / (_LEVELS - self._threshold)
        self.shared = site % PLACES
        self.own = torch.from_numpy(_scattered(context.batch.identities + np.uint64(site)))

    def strip(self, dtype: torch.dtype) -> Tensor:
        return _strip(self._threshold, dtype)

    def rows(self, starts: Tensor, like: Tensor) -> Tensor:
        """For each row of `like`, the stretch from a start: `own` or `shared`, plus an offset."""
        stretches = self.strip(like.dtype).unfold(0, like.shape[-1], 1)
        return stretches.index_select(0, starts.flatten() % PLACES).view(like.shape)


def _scattered(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return ((keys ^ keys >> np.uint64(31)) % np.uint64(PLACES)).astype(np.int64)


@functools.lru_cache(maxsize=6)
def _strip(threshold: int, dtype: torch.dtype) -> Tensor:
    draws = np.random.PCG64(0).random_raw((PLACES + _WIDEST) // 4 + 1).view(np.uint16)
    return torch.from_numpy(draws >= threshold).to(dtype)


class _Dropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, masks: Masks, starts: Tensor) -> Tensor:
        ctx.apply_to = lambda values: masks.rows(starts, values).mul_(values).mul_(masks.scale)
        return ctx.apply_to(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.apply_to(grad), None, None


def keyed(module: nn.Dropout, name: str, context: ForwardContext) -> Callable[[Tensor], Tensor]:
    def forward(x: Tensor) -> Tensor:
        if module.training and module.p and x.device.type == "cpu" and x.shape[-1] <= _WIDEST:
            masks = Masks(context, name, module.p)
            if name.endswith("pos_dropout"):  # DeBERTa's relative positions serve the whole batch
                return _Dropped.apply(x, masks, masks.shared + _offsets(x.shape))
            if (starts := _by_example(x.shape, masks.own, context)) is not None:
                return _Dropped.apply(x, masks, starts)
        return nn.Dropout.forward(module, x)

    return forward


def _offsets(shape: Sequence[int]) -> Tensor:
    return torch.arange(0, math.prod(shape), shape[-1])


def _by_example(shape: torch.Size, own: Tensor, context: ForwardContext) -> Tensor | None:
    """Where each row's mask starts, whose example is told by the shape. None for an unknown one."""
    batch = context.batch
    count, longest = len(batch.lengths), max(batch.lengths)
    if len(shape) == 3 and shape[:2] == (1, sum(batch.lengths)):  # packed
        return own[batch.segment_ids] + batch.positions * shape[2]
    if len(shape) == 3 and shape[:2] == (count, longest):  # padded
        return own[:, None] + _offsets(shape[1:])
    if len(shape) == 4 and (shape[0], *shape[2:]) == (count, longest, longest):  # padded attention
        lengths = torch.tensor(batch.lengths)[:, None, None]
        rows = torch.arange(shape[1])[:, None] * lengths + torch.arange(longest)
        return own[:, None, None] + rows * lengths
    return own if shape[:-1] in ((count,), (1, count), (count, 1)) else None  # pooled
