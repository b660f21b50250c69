"""Divides rows into folds for cross-validation, stratified, with related rows in one fold."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.order import scrambled, seed_of


@dataclass
class Folds:
    """The fold of each example of a cache. Both arrays are indexed by the examples' ids."""

    count: int
    numbers: np.ndarray  # from 0
    # An example is a repeat if its fold's model has seen its input, as through an earlier run.
    is_repeat: np.ndarray
    scores_repeats: bool = False
    out_of_scope: Examples | None = None  # Their fold's model scores them, and none trains on them.

    def scored(self, examples: Examples) -> Examples:
        """Return the examples that their fold's model scores, with any out-of-scope ones."""
        if self.out_of_scope is not None:
            examples = examples.joined(self.out_of_scope)
        if self.scores_repeats:
            return examples
        return examples.subset(~self.is_repeat[examples.ids])

    def splits(self, examples: Examples) -> Iterator[tuple[Examples, Examples]]:
        """Yield for each fold the examples that its model trains on, and those that it scores."""
        numbers = self.numbers[examples.ids]
        scored = self.scored(examples)
        for fold in range(self.count):
            yield examples.subset(numbers != fold), scored.subset(self.numbers[scored.ids] == fold)


def assign(family_hashes: np.ndarray, strata: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return each row's fold, from 0. No fold is empty if there are at least `count` families.

    Args:
        family_hashes: A hash for each row, shared by the rows that must stay together.
        strata: Each row's class. A family counts under that of its first row.
        count: The number of folds.
        seed: The job's seed.
    """
    names, first_rows, family_of_row, sizes = np.unique(
        family_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    family_strata = strata[first_rows]
    # The largest families go first, so that the small ones can even the folds out.
    order = np.lexsort((scrambled(names, seed_of("folds", seed)), family_strata, -sizes))
    totals = [0] * count
    by_stratum: dict[int, list[int]] = defaultdict(lambda: [0] * count)
    fold_of_family = np.empty(len(names), np.int64)
    for family in order.tolist():
        own = by_stratum[int(family_strata[family])]
        _, _, fold = min(zip(own, totals, range(count), strict=True))
        fold_of_family[family] = fold
        own[fold] += int(sizes[family])
        totals[fold] += int(sizes[family])
    return fold_of_family[family_of_row]
