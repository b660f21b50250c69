"""A split: some of a cache's examples, with what the model is to give for each."""

import copy
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunewell.data.cache import PER_SEGMENT, Cache


@dataclass(frozen=True)
class Example:
    """One row's tokens. They may form several segments, which the model reads apart."""

    id: int
    tokens: np.ndarray
    marks: np.ndarray
    label: Any = 0  # a class, a flag for each class, a number, or DPO's reference scores
    sizes: tuple[int, ...] = ()  # of the segments, if there are several
    hashes: tuple[int, ...] = ()  # of the segments' texts, where a task needs them
    segment: int = 0  # which one this is, if it was taken from such an example

    def __len__(self) -> int:
        return len(self.tokens)

    def segments(self) -> list["Example"]:
        if not self.sizes:
            return [self]
        spans = itertools.pairwise([0, *itertools.accumulate(self.sizes)])
        return [
            Example(
                self.id, self.tokens[start:end], self.marks[start:end], self.label, segment=index
            )
            for index, (start, end) in enumerate(spans)
        ]


def segments_of(examples: Iterable[Example]) -> list[Example]:
    return [segment for example in examples for segment in example.segments()]


class Examples:
    def __init__(self, cache: Cache, ids: np.ndarray, meanings: np.ndarray) -> None:
        """`meanings` holds what each of the cache's label texts stands for."""
        self.cache, self.ids = cache, ids
        self.lengths = self.column("lengths")
        self.weights = self.column("weights")
        self.labels = meanings[self.column("labels")]

    def __len__(self) -> int:
        return len(self.ids)

    def column(self, name: str) -> np.ndarray:
        return self.cache.columns[name][self.ids]

    def subset(self, chosen: np.ndarray) -> "Examples":
        """By a mask or by positions."""
        part = copy.copy(self)
        for name in ("ids", "lengths", "weights", "labels"):
            setattr(part, name, getattr(self, name)[chosen])
        return part

    def take(self, positions: Iterable[int]) -> list[Example]:
        starts, columns, taken = self.cache.starts, self.cache.columns, []
        for position in positions:
            example = int(self.ids[position])
            span = slice(starts[example], starts[example + 1])
            tokens, marks = columns["tokens"][span], columns["marks"][span]
            sizes, hashes = (tuple(columns[name][example].tolist()) for name in PER_SEGMENT)
            taken.append(Example(example, tokens, marks, self.labels[position], sizes, hashes))
        return taken
