"""Samples each epoch from weighted sources, so that each has a set share of the examples."""

import numpy as np

from tunewell.data.order import scrambled, seed_of


class Mixture:
    """Interleaves the examples of several sources in proportion to their weights.

    An epoch has about as many examples as all sources together. Each source is an endless series
    of shuffles of its examples, so none is repeated before all have been used. The sources
    alternate evenly, so that every step has about the set shares.

    Args:
        sources: The source of each training example, from 0.
        weights: The sampling weight of each source.
    """

    def __init__(self, sources: np.ndarray, weights: list[float]) -> None:
        self._members = [np.flatnonzero(sources == index) for index in range(len(weights))]
        self._counts = [max(1, round(len(sources) * weight / sum(weights))) for weight in weights]

    def __len__(self) -> int:
        return sum(self._counts)

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """Return the indices of an epoch's examples, in the order in which they are trained on."""
        examples = []
        times = []
        for source, (members, count) in enumerate(zip(self._members, self._counts, strict=True)):
            key = seed_of("source", seed, source)
            examples.append(members[_draw(len(members), epoch * count, count, key)])
            times.append((np.arange(count) + 0.5) / count)
        return np.concatenate(examples)[np.argsort(np.concatenate(times), kind="stable")]


def _draw(size: int, start: int, count: int, seed: int) -> np.ndarray:
    """Return `count` items, from `start` on, of an endless series of shuffles of `range(size)`."""
    first = start // size
    last = (start + count - 1) // size
    keys = scrambled(np.arange(first * size, (last + 1) * size), seed)
    shuffles = np.argsort(keys.reshape(-1, size), axis=1).ravel()
    return shuffles[start - first * size :][:count]
