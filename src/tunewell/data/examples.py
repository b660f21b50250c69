"""A split: some of a cache's examples, with their labels as the model's class numbers."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tunewell.data.cache import Cache


@dataclass(frozen=True)
class Example:
    id: int
    tokens: np.ndarray
    marks: np.ndarray
    label: int = 0

    def __len__(self) -> int:
        return len(self.tokens)


class Examples:
    def __init__(self, cache: Cache, ids: np.ndarray, classes: np.ndarray) -> None:
        """`classes` holds the class number of each of the cache's label texts."""
        self.cache, self.ids, self._classes = cache, ids, classes
        self.lengths = self.column("lengths")
        self.weights = self.column("weights")
        self.labels = classes[self.column("labels")]

    def __len__(self) -> int:
        return len(self.ids)

    def column(self, name: str) -> np.ndarray:
        return self.cache.columns[name][self.ids]

    def subset(self, mask: np.ndarray) -> "Examples":
        return Examples(self.cache, self.ids[mask], self._classes)

    def take(self, positions: Iterable[int]) -> list[Example]:
        starts, columns, taken = self.cache.starts, self.cache.columns, []
        for position in positions:
            example = int(self.ids[position])
            span = slice(starts[example], starts[example + 1])
            label = int(self.labels[position])
            taken.append(Example(example, columns["tokens"][span], columns["marks"][span], label))
        return taken
