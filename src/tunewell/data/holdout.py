"""Splits off rows for evaluation, stratified by label, and keeps related rows together."""

from collections import deque
from collections.abc import Callable

import numpy as np

from tunewell.data.order import scrambled, seed_of


def held_out(
    texts: np.ndarray, groups: np.ndarray | None, labels: np.ndarray, wanted: int, seed: int
) -> np.ndarray:
    """Choose the rows to hold out, and return them as a mask.

    Rows that share a text or a group form a family, which is never split. Every label keeps at
    least one family for training, so the mask may be empty.

    Args:
        texts: A hash of each row's text.
        groups: A hash of each row's group, if rows have groups.
        labels: Each row's class, from 0.
        wanted: About how many rows to hold out.
        seed: The job's seed.
    """
    family_hashes = texts if groups is None else families(texts, groups)
    names, first_rows, family_of_row, sizes = np.unique(
        family_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    shuffle_keys = scrambled(names, seed_of("holdout", seed))
    family_labels = labels[first_rows]
    order = np.lexsort((shuffle_keys, family_labels))  # by label, and shuffled within each
    ordered_labels = family_labels[order]

    # A family's quantile within its label, from 0 to 1. Taking the lowest quantiles takes the same
    # share of every label.
    label_sizes = np.bincount(family_labels, weights=sizes)
    label_starts = np.cumsum(label_sizes) - label_sizes
    rows_so_far = np.cumsum(sizes[order]) - label_starts[ordered_labels]
    quantiles = np.empty(len(names))
    quantiles[order] = (rows_so_far - sizes[order] / 2) / label_sizes[ordered_labels]

    # Each label's last family stays for training. A family counts under its first row's label, so
    # a label that is still missing from training keeps the family of its own first row.
    stays = np.zeros(len(names), dtype=bool)
    stays[order[rows_so_far == label_sizes[ordered_labels]]] = True
    for missing in np.setdiff1d(labels, labels[stays[family_of_row]]):
        stays[family_of_row[np.argmax(labels == missing)]] = True

    candidates = np.flatnonzero(~stays)
    candidates = candidates[np.lexsort((shuffle_keys[candidates], quantiles[candidates]))]
    return _take_families(candidates, sizes, wanted)[family_of_row]


def _take_families(candidates: np.ndarray, sizes: np.ndarray, wanted: int) -> np.ndarray:
    """Choose groups of related rows to hold out, about `wanted` rows in all, as a mask.

    `sizes` has the number of rows in each group, or family. The candidates are tried in order, and
    each is taken if it brings the total closer to `wanted`.
    """
    taken = np.zeros(len(sizes), dtype=bool)
    missing = wanted
    for family in candidates:
        if missing <= 0:
            break
        if sizes[family] < 2 * missing:
            taken[family] = True
            missing -= int(sizes[family])
    # Every family is far beyond `wanted`: the smallest will do, unless it is most of the data.
    if wanted and not taken.any() and (sizes[candidates] <= sizes.sum() / 2).any():
        taken[candidates[np.argmin(sizes[candidates])]] = True
    return taken


def with_every_label(
    mask: np.ndarray, family_hashes: np.ndarray, labels: np.ndarray, wanted: int, seed: int
) -> np.ndarray:
    """Swap rows between training and the holdout to cover rare labels, and return the new mask.

    An even share of a rare label rounds down to no row at all. Each such label gives one family,
    and rows of the labels that have several return to training, so the holdout keeps its size.
    Where there is no room for all labels, the commoner ones come first.

    Args:
        mask: The rows that `held_out` chose. It is returned unchanged if it lacks no label.
        family_hashes: Each row's family: a hash shared by the rows that must stay together.
        labels: Each row's class, or a [rows, classes] array of flags.
        wanted: About how many rows to hold out.
        seed: The job's seed.
    """
    rows, classes = np.nonzero(labels) if labels.ndim == 2 else (np.arange(len(labels)), labels)
    totals = np.bincount(classes)
    held = np.bincount(classes[mask[rows]], minlength=len(totals))
    missing = np.flatnonzero((held == 0) & (totals > 1))
    if not len(missing):
        return mask

    names, family_of_row, sizes = np.unique(family_hashes, return_inverse=True, return_counts=True)
    shuffle_keys = scrambled(names, seed_of("rare labels", seed))
    classes_of = _lookup(family_of_row[rows], classes)
    families_of = _lookup(classes, family_of_row[rows])
    is_held = np.zeros(len(names), dtype=bool)
    is_held[family_of_row[mask]] = True
    target = max(wanted, int(mask.sum()))
    excess = int(mask.sum()) - target
    # Families can't be split, so with large ones the holdout may grow, at most to twice its size.
    tolerance = target if sizes.mean() >= 2 else 0

    def move(family: int, direction: int) -> int:
        """Hold a family out (1) or put it back (-1). Return the change in held-out rows."""
        own, counts = classes_of(family)
        held[own] += direction * counts
        is_held[family] = direction > 0
        return direction * int(sizes[family])

    def can_be_held(family: int) -> bool:
        """Return whether a family is small enough, and leaves its labels training rows."""
        own, counts = classes_of(family)
        return bool(sizes[family] <= 2 * target and (held[own] + counts < totals[own]).all())

    returnable = deque(sorted(np.flatnonzero(is_held).tolist(), key=shuffle_keys.__getitem__))
    for label in missing[np.argsort(-totals[missing], kind="stable")]:
        if held[label]:  # It came along with another label's family.
            continue
        candidates, counts = families_of(label)
        candidates = candidates[np.lexsort((shuffle_keys[candidates], sizes[candidates], counts))]
        added = next(filter(can_be_held, candidates), None)
        if added is None:
            continue
        excess += move(added, 1)
        returned = []
        while excess > 0 and returnable:
            family = returnable.popleft()
            own, counts = classes_of(family)
            if sizes[family] < 2 * excess and (held[own] > counts).all():
                excess += move(family, -1)
                returned.append(family)
        if excess > tolerance:  # There is no room, so the exchange is undone.
            excess += move(added, -1) + sum(move(family, 1) for family in returned)
    return is_held[family_of_row]


def _lookup(keys: np.ndarray, values: np.ndarray) -> Callable[[int], tuple[np.ndarray, np.ndarray]]:
    """Return a function that gives a key's distinct values, and how often each occurs."""
    order = np.argsort(keys, kind="stable")
    keys, values = keys[order], values[order]

    def values_of(key: int) -> tuple[np.ndarray, np.ndarray]:
        start, end = np.searchsorted(keys, [key, key + 1])
        return np.unique(values[start:end], return_counts=True)

    return values_of


def families(texts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a family id for each row, given the hashes of its text and of its group.

    Groups that share a text, directly or through other groups, form one family. Its id is the
    lowest of their hashes.
    """
    names, group = np.unique(groups, return_inverse=True)
    _, first, text = np.unique(texts, return_index=True, return_inverse=True)
    parent = list(range(len(names)))  # a union-find over the groups

    def root(node: int) -> int:
        while parent[node] != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    partner = group[first[text]]  # the group of the first row with the same text
    linked = partner != group
    for one, other in zip(group[linked].tolist(), partner[linked].tolist(), strict=True):
        low, high = sorted((root(one), root(other)))
        parent[high] = low
    return names[np.array([root(node) for node in range(len(names))])[group]]
