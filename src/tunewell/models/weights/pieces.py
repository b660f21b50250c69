"""Tensors that several workers store between them, each a range of the flattened values.

A whole tensor is stored under its name, and a piece under NAME@SHAPE@START, as in w@64x8@128.
"""

import copy
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tunewell.models.weights import shards
from tunewell.models.weights.named import LazyTensors

_PIECE_KEY = re.compile(r"(?P<name>.+)@(?P<shape>[\dx]+)@(?P<start>\d+)")


class _Piece(NamedTuple):
    start: int
    stop: int
    key: str  # in its file


def piece(
    name: str, values: Tensor, start: int, shape: Sequence[int]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the key and the tensor to store for a part of a tensor, or nothing if that is empty.

    Args:
        name: The name of the whole tensor.
        values: The part. Any padding beyond the whole tensor's end is left out.
        start: Where the part begins among the flattened values.
        shape: The shape of the whole tensor.
    """
    size = math.prod(shape)
    values = values.detach().flatten()[: max(0, size - start)]
    if len(values) == size:
        yield name, values.view(tuple(shape))
    elif len(values):
        shape_text = "x".join(map(str, shape))
        yield f"{name}@{shape_text}@{start}", values


class Joined(LazyTensors):
    """Reads tensors by name from safetensors files, joining those that workers saved in pieces."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        """Read the files' headers. Raise `ValueError` if a tensor's pieces don't add up to it."""
        self._stored = shards.Tensors(files)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._pieces: dict[str, list[_Piece]] = {}
        self._in_memory: dict[str, Tensor] = {}
        for key, stored_shape in self._stored.shapes.items():
            name = key
            shape = stored_shape
            start = 0
            match = _PIECE_KEY.fullmatch(key)
            if match:
                name = match["name"]
                start = int(match["start"])
                shape = tuple(int(size) for size in match["shape"].split("x"))
            self.shapes[name] = shape
            stop = start + math.prod(stored_shape)
            self._pieces.setdefault(name, []).append(_Piece(start, stop, key))
        for name, pieces in self._pieces.items():
            pieces.sort()
            if not _cover_exactly(pieces, math.prod(self.shapes[name])):
                raise ValueError(f"a piece of {name} is missing")

    def renamed(self, old_names: Mapping[str, str]) -> "Joined":
        """Return a view of some of these tensors. `old_names` maps each new name to its old one."""
        view = copy.copy(self)
        view.shapes = {new: self.shapes[old] for new, old in old_names.items()}
        view._pieces = {new: self._pieces[old] for new, old in old_names.items()}
        view._in_memory = {}
        return view

    def put(self, name: str, tensor: Tensor) -> None:
        """Add or replace a tensor in memory. The files stay as they are."""
        self._in_memory[name] = tensor
        self.shapes[name] = tuple(tensor.shape)

    def stretch(self, name: str, start: int, stop: int) -> Tensor:
        """Return `tensor.flatten()[start:stop]`, reading only the files that hold that range."""
        if name in self._in_memory:
            return self._in_memory[name].flatten()[start:stop]
        pieces = self._pieces[name]
        needed = [each for each in pieces if each.start < stop and start < each.stop]
        if not needed:  # the result is empty, and takes its type from the last piece
            needed = pieces[-1:]
        parts = [
            self._stored[each.key].flatten()[max(0, start - each.start) : stop - each.start]
            for each in needed
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def __getitem__(self, name: str) -> Tensor:
        shape = self.shapes[name]
        return self.stretch(name, 0, math.prod(shape)).view(shape)

    def _names(self) -> Collection[str]:
        return self.shapes


def _cover_exactly(sorted_pieces: list[_Piece], size: int) -> bool:
    position = 0
    for each in sorted_pieces:
        if each.start != position:
            return False
        position = each.stop
    return position == size
