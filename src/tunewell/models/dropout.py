"""Dropout whose mask is keyed by (seed, step, example, segment, call site).

An example then gets the same mask in whichever pass it is scheduled. Sixteen random bits for each
value also cost far less on a CPU than torch's own draw.
"""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from tunewell.models.flight import Flight

_LEVELS = 2**16


class Masks:
    """The masks of one call."""

    def __init__(self, flight: Flight, module: str, rate: float) -> None:
        self._key = f"{flight.batch.key} {flight.site(module)}"
        self._ids = [f"{s.id}.{s.segment}" if s.segment else s.id for s in flight.batch.segments]
        self._threshold = min(round(rate * _LEVELS), _LEVELS - 1)
        self._bits = np.random.PCG64(0)
        self.scale = _LEVELS / (_LEVELS - self._threshold)

    def draw(self, out: np.ndarray, row: int | None) -> None:
        """Fills `out` with the mask of the batch's segment `row`, or one that all share."""
        key = f"{self._key} {None if row is None else self._ids[row]}"
        state = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=16).digest(), "little")
        self._bits.state = {
            "bit_generator": "PCG64",
            "state": {"state": state, "inc": 0x5851F42D4C957F2D14057B7EF767814F},
            "has_uint32": 0,
            "uinteger": 0,
        }
        values = self._bits.random_raw(math.ceil(out.size / 4)).view(np.uint16)[: out.size]
        np.greater_equal(values.reshape(out.shape), self._threshold, out=out)


def as_factor(keep: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(keep.view(np.uint8)).to(like.dtype)


def keyed(module: nn.Dropout, name: str, flight: Flight) -> Callable[[Tensor], Tensor]:
    def forward(x: Tensor) -> Tensor:
        if not module.training or not module.p or x.device.type != "cpu":
            return nn.Dropout.forward(module, x)
        masks, keep = Masks(flight, name, module.p), np.zeros(x.shape, dtype=bool)
        if name.endswith("pos_dropout"):  # DeBERTa's relative positions serve the whole batch
            masks.draw(keep, None)
        elif parts := _by_example(keep, flight.batch.lengths):
            for row, part in enumerate(parts):
                masks.draw(part, row)
        else:
            return nn.Dropout.forward(module, x)
        # The scale stays out of a bf16 mask, whose rounding would bias it.
        if x.dtype == torch.float32:
            return x * as_factor(keep, x).mul_(masks.scale)
        return (x * as_factor(keep, x)).mul_(masks.scale)

    return forward


def _by_example(keep: np.ndarray, lengths: list[int]) -> list[np.ndarray]:
    """Each example's part of a tensor, told by its shape. Empty for an unknown layout."""
    count, longest, shape = len(lengths), max(lengths), keep.shape
    if keep.ndim == 3 and shape[:2] == (1, sum(lengths)):  # packed
        return np.split(keep[0], np.cumsum(lengths[:-1], dtype=int))
    if keep.ndim == 3 and shape[:2] == (count, longest):  # padded
        return [keep[row, :length] for row, length in enumerate(lengths)]
    if keep.ndim == 4 and (shape[0], *shape[2:]) == (count, longest, longest):  # padded attention
        return [keep[row, :, :length, :length] for row, length in enumerate(lengths)]
    if shape[:-1] in ((count,), (1, count), (count, 1)):  # pooled
        return list(keep.reshape(count, -1))
    return []
