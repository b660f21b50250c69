"""Setting rows aside for evaluation: stratified by label, with related rows on one side."""

import numpy as np

from tunewell.data.order import scrambled, seed_of


def held_out(
    texts: np.ndarray, groups: np.ndarray | None, labels: np.ndarray, wanted: int, seed: int
) -> np.ndarray:
    """A mask of about `wanted` rows. `texts` and `groups` hold hashes.

    Rows that share a text or a group form a family, which is never split. Every label keeps at
    least one family for training, so the mask may be empty.
    """
    family = texts if groups is None else families(texts, groups)
    names, first, of_row, sizes = np.unique(
        family, return_index=True, return_inverse=True, return_counts=True
    )
    luck = scrambled(names, seed_of("holdout", seed))
    label = labels[first]
    order = np.lexsort((luck, label))
    # A family's place within its label, from 0 to 1. Taking the lowest places takes the same
    # share of every label.
    totals = np.bincount(label, weights=sizes)
    through = np.cumsum(sizes[order]) - (np.cumsum(totals) - totals)[label[order]]
    place = np.empty(len(names))
    place[order] = (through - sizes[order] / 2) / totals[label[order]]

    stays = np.zeros(len(names), dtype=bool)
    stays[order[through == totals[label[order]]]] = True
    for missing in np.setdiff1d(labels, labels[stays[of_row]]):
        stays[of_row[np.argmax(labels == missing)]] = True

    free = np.flatnonzero(~stays)
    free = free[np.lexsort((luck[free], place[free]))]
    taken = np.zeros(len(names), dtype=bool)
    room = wanted
    for index in free:
        if room <= 0:
            break
        if sizes[index] < 2 * room:
            taken[index] = True
            room -= int(sizes[index])
    # Every family is far beyond `wanted`: the smallest will do, unless it is most of the data.
    if wanted and not taken.any() and (sizes[free] <= len(texts) / 2).any():
        taken[free[np.argmin(sizes[free])]] = True
    return taken[of_row]


def families(texts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Joins groups that share a text, and names each family by its lowest group."""
    names, group = np.unique(groups, return_inverse=True)
    _, first, text = np.unique(texts, return_index=True, return_inverse=True)
    parent = list(range(len(names)))

    def root(node: int) -> int:
        while parent[node] != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    partner = group[first[text]]
    linked = partner != group
    for one, other in zip(group[linked].tolist(), partner[linked].tolist(), strict=True):
        low, high = sorted((root(one), root(other)))
        parent[high] = low
    return names[np.array([root(node) for node in range(len(names))])[group]]
