"""Setting rows aside for evaluation: stratified by label, with related rows on one side."""

import numpy as np

from tunewell.data.order import scrambled, seed_of


def held_out(
    texts: np.ndarray, groups: np.ndarray | None, labels: np.ndarray, wanted: int, seed: int
) -> np.ndarray:
    """Chooses the rows to hold out, and returns them as a mask.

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

    # Each label's last family stays for training. So does one for a label that begins no family.
    stays = np.zeros(len(names), dtype=bool)
    stays[order[rows_so_far == label_sizes[ordered_labels]]] = True
    for missing in np.setdiff1d(labels, labels[stays[family_of_row]]):
        stays[family_of_row[np.argmax(labels == missing)]] = True

    candidates = np.flatnonzero(~stays)
    candidates = candidates[np.lexsort((shuffle_keys[candidates], quantiles[candidates]))]
    return _take_families(candidates, sizes, wanted)[family_of_row]


def _take_families(candidates: np.ndarray, sizes: np.ndarray, wanted: int) -> np.ndarray:
    """Takes each candidate in turn that brings the total closer to `wanted`. Returns a mask."""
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


def families(texts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Joins groups that share a text, and names each family by its lowest group."""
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
