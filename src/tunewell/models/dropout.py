"""Dropout whose mask is keyed by (seed, step, example, segment, call site).

An example then gets the same mask in any micro-batch and on any worker. The key picks an offset
into one long, fixed strip of random draws. So a mask costs only a copy, and the backward pass
copies it again instead of keeping it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from tunewell.models.batch import Batch
from tunewell.models.context import ForwardContext

PERIOD = 4_194_301  # The strip's period is prime, so a mask that wraps repeats no whole rows.
_LEVELS = 2**16  # a draw has 16 bits
_MAX_WIDTH = 2**18  # the widest row; the strip is that much longer than its period


class Masks:
    """The dropout masks for one call of one module.

    A mask holds only 0 and 1. The factor `scale` is applied separately, since rounding it to bf16
    would bias the result.
    """

    def __init__(self, context: ForwardContext, module_name: str, rate: float) -> None:
        key = f"{context.batch.key} {context.call_site(module_name)}"
        key_hash = xxhash.xxh3_64_intdigest(key.encode())
        self._threshold = min(round(rate * _LEVELS), _LEVELS - 1)
        self.scale = _LEVELS / (_LEVELS - self._threshold)
        # Masks begin at these offsets: one for tensors that the batch shares, and one per segment.
        self.shared_start = key_hash % PERIOD
        segment_keys = context.batch.identities + np.uint64(key_hash)
        self.segment_starts = torch.from_numpy(_hash_to_offsets(segment_keys))

    def strip(self, dtype: torch.dtype) -> Tensor:
        """Return the random vector that all masks are cut from: 1 keeps a value, 0 drops it."""
        return _make_strip(self._threshold, dtype)

    def drop(self, x: Tensor, starts: Tensor) -> Tensor:
        """Apply dropout to `x`. `starts` has each row's offset in the random vector `strip`."""
        return _Dropout.apply(x, self, starts)

    def rows(self, starts: Tensor, like: Tensor) -> Tensor:
        """Return a 0/1 mask shaped like `like`, cutting each row from `strip` at its `starts`."""
        windows = self.strip(like.dtype).unfold(0, like.shape[-1], 1)  # [offsets, width], a view
        return windows.index_select(0, starts.flatten() % PERIOD).view(like.shape)


def _hash_to_offsets(keys: np.ndarray) -> np.ndarray:
    """Hash 64-bit keys to offsets below `PERIOD`, with SplitMix64's finaliser."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys = keys ^ (keys >> np.uint64(31))
    return (keys % np.uint64(PERIOD)).astype(np.int64)


@functools.lru_cache(maxsize=6)
def _make_strip(threshold: int, dtype: torch.dtype) -> Tensor:
    """Build the fixed random vector of zeros and ones from which all masks are cut."""
    words = (PERIOD + _MAX_WIDTH) // 4 + 1  # each of 64 bits holds four draws
    draws = np.random.PCG64(0).random_raw(words).view(np.uint16)
    return torch.from_numpy(draws >= threshold).to(dtype)


class _Dropout(torch.autograd.Function):
    """Dropout that rebuilds its mask in the backward pass instead of storing it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, masks: Masks, starts: Tensor) -> Tensor:
        ctx.masks = masks
        ctx.starts = starts
        return _apply_mask(x, masks, starts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _apply_mask(grad, ctx.masks, ctx.starts), None, None


def _apply_mask(x: Tensor, masks: Masks, starts: Tensor) -> Tensor:
    return masks.rows(starts, x).mul_(x).mul_(masks.scale)


def keyed(module: nn.Dropout, name: str, context: ForwardContext) -> Callable[[Tensor], Tensor]:
    """Return a `forward` for a dropout module whose masks don't depend on the batching.

    On a CPU, each mask is fixed by the seed, the step, the example and the module's call. On other
    devices, and for an input of an unknown layout, torch's own dropout is used.
    """

    def forward(x: Tensor) -> Tensor:
        if module.training and module.p and x.device.type == "cpu" and x.shape[-1] <= _MAX_WIDTH:
            masks = Masks(context, name, module.p)
            if name.endswith("pos_dropout"):  # DeBERTa's relative positions serve the whole batch
                return masks.drop(x, masks.shared_start + _row_offsets(x.shape))
            starts = _row_starts(x.shape, masks.segment_starts, context.batch)
            if starts is not None:
                return masks.drop(x, starts)
        return nn.Dropout.forward(module, x)

    return forward


def _row_offsets(shape: Sequence[int]) -> Tensor:
    """Return where each row of a contiguous tensor of this shape begins."""
    return torch.arange(0, math.prod(shape), shape[-1])


def _row_starts(shape: torch.Size, segment_starts: Tensor, batch: Batch) -> Tensor | None:
    """Return the offset in `Masks.strip` at which each row's dropout mask begins.

    The activation's layout is inferred from its shape. The result is None if the shape doesn't tell
    which segment each row belongs to.
    """
    segments = len(batch.lengths)
    longest = max(batch.lengths)
    # Packed: [1, tokens, width].
    if len(shape) == 3 and shape[:2] == (1, sum(batch.lengths)):
        return segment_starts[batch.segment_ids] + batch.positions * shape[2]
    # Padded: [segments, longest, width].
    if len(shape) == 3 and shape[:2] == (segments, longest):
        return segment_starts[:, None] + _row_offsets(shape[1:])
    # Padded attention probabilities: [segments, heads, longest, longest].
    if len(shape) == 4 and (shape[0], *shape[2:]) == (segments, longest, longest):
        lengths = torch.tensor(batch.lengths)[:, None, None]
        rows = torch.arange(shape[1])[:, None] * lengths + torch.arange(longest)
        return segment_starts[:, None, None] + rows * lengths
    # Pooled: one row for each segment.
    if shape[:-1] in ((segments,), (1, segments), (segments, 1)):
        return segment_starts
    # One image for each segment, in any layout.
    if shape[0] == segments and batch.examples[0].is_media_only:
        return segment_starts[:, None] + _row_offsets(shape[1:])
    return None
