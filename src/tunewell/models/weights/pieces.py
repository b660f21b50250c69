"""Tensors that several workers store between them, each a stretch of the flattened values.

A whole tensor is stored under its name, and a piece under NAME@SHAPE@START, as in w@64x8@128.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tunewell.models.weights import shards

_PIECE = re.compile(r"(.+)@([\dx]+)@(\d+)")


def piece(
    name: str, values: Tensor, start: int, shape: Sequence[int]
) -> Iterator[tuple[str, Tensor]]:
    """What to store for `values`, which begin at `start`. Padding beyond the end is left out."""
    size = math.prod(shape)
    values = values.detach().flatten()[: max(0, size - start)]
    if len(values) == size:
        yield name, values.view(tuple(shape))
    elif len(values):
        yield f"{name}@{'x'.join(map(str, shape))}@{start}", values


class Joined(Mapping[str, Tensor]):
    """The tensors of some files by name, however they were divided."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._stored = shards.Tensors(files)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._pieces: dict[str, list[tuple[int, int, str]]] = {}  # start, stop and key
        for key, stored_shape in self._stored.shapes.items():
            name, shape, start = key, stored_shape, 0
            if match := _PIECE.fullmatch(key):
                name, shape, start = match[1], tuple(map(int, match[2].split("x"))), int(match[3])
            self.shapes[name] = shape
            self._pieces.setdefault(name, []).append((start, start + math.prod(stored_shape), key))
        for name, pieces in self._pieces.items():
            pieces.sort()
            starts, stops, _ = zip(*pieces, strict=True)
            if (*starts, math.prod(self.shapes[name])) != (0, *stops):
                raise ValueError(f"a piece of {name} is missing")

    def stretch(self, name: str, start: int, stop: int) -> Tensor:
        """Of the flattened values, as far as they go. Reads only the files that hold it."""
        pieces = self._pieces[name]
        overlapping = [each for each in pieces if each[0] < stop and start < each[1]]
        parts = [
            self._stored[key].flatten()[max(0, start - first) : stop - first]
            for first, _, key in overlapping or pieces[-1:]
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def __getitem__(self, name: str) -> Tensor:
        return self.stretch(name, 0, math.prod(self.shapes[name])).view(self.shapes[name])

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
