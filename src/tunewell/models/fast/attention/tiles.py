"""Cuts a packed batch's attention into tiles of scores, each of which is one batched product.

Lengths are rounded up, since the matrix library generates code for each new shape, and examples of
one rounded length share a tile. A long example is cut by its queries, which skips the keys that a
causal model or a window hides. How an example is cut depends on its own length alone.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

ROUND_TO = 16
CAUSAL_ROWS = 128
MAX_SCORES = 2**21  # for examples that share a tile, so that it stays in the cache


@dataclass(frozen=True)
class Form:
    heads: int
    key_heads: int
    causal: bool = False
    window: int | None = None
    first_only: bool = False  # each example's first token is its only query
    most_rows: int = 512


@dataclass(frozen=True)
class Tile:
    queries: slice  # of the tiled queries: [examples, heads, rows]
    group: slice  # of the tiled keys: [examples, key heads, length]
    keys: slice  # of that length
    shape: tuple[int, int, int, int]  # examples, heads, rows, keys
    length: int
    key_heads: int
    hidden: Tensor | None  # -inf or 0, added to the last keys' scores
    owners: Tensor  # [examples, 1]
    offsets: Tensor  # [heads * rows]: of each row among its example's scores

    def of_queries(self, tiled: Tensor) -> Tensor:
        """[examples * key heads, rows of all the heads that share one, width]."""
        return tiled[self.queries].view(self.shape[0] * self.key_heads, -1, tiled.shape[1])

    def of_keys(self, tiled: Tensor) -> Tensor:
        return tiled[self.group].view(-1, self.length, tiled.shape[1])[:, self.keys]


@dataclass(frozen=True)
class Order:
    """Between rows of [tokens * heads] and the tiled rows, whose fillers copy a real one."""

    to_tiles: Tensor
    from_tiles: Tensor
    fillers: Tensor

    @classmethod
    def of(cls, parts: list[np.ndarray]) -> "Order":
        """A filler is given as the complement of the row that it copies."""
        rows = np.concatenate([part.ravel() for part in parts])
        real = np.flatnonzero(rows >= 0)
        back = np.empty(len(real), np.int64)
        back[rows[real]] = real
        arrays = np.where(rows < 0, ~rows, rows), back, np.flatnonzero(rows < 0)
        return cls(*map(torch.from_numpy, arrays))


@dataclass(frozen=True)
class Tiling:
    tiles: list[Tile]
    queries: Order
    keys: Order


@functools.lru_cache(maxsize=4)  # for a pass's kinds of layer
def tiling(runs: tuple[tuple[int, int], ...], form: Form, dtype: torch.dtype) -> Tiling:
    lengths = np.repeat(*np.array(runs).T)
    starts, rounded = np.cumsum(lengths) - lengths, -(-lengths // ROUND_TO) * ROUND_TO
    step = CAUSAL_ROWS if form.causal or form.window else form.most_rows
    tiles, queries, keys = [], [], []
    query_rows = key_rows = 0
    for length in np.unique(rounded).tolist():
        alike, asking = np.flatnonzero(rounded == length), 1 if form.first_only else length
        together = max(1, MAX_SCORES // (form.heads * min(asking, step) * length))
        for chosen in np.split(alike, range(together, len(alike), together)):
            keys.append(_rows(starts[chosen], lengths[chosen], form.key_heads, range(length)))
            group = slice(key_rows, key_rows := key_rows + keys[-1].size)
            for first in range(0, asking, step):
                places = range(first, min(first + step, asking))
                firsts = chosen if form.first_only else starts[chosen]
                queries.append(_rows(firsts, lengths[chosen], form.heads, places))
                seen = _seen(places, length, form)
                offsets = (np.arange(form.heads)[:, None] * length + np.array(places)) * length
                tiles.append(
                    Tile(
                        queries=slice(query_rows, query_rows := query_rows + queries[-1].size),
                        group=group,
                        keys=slice(seen.start, seen.stop),
                        shape=(len(chosen), form.heads, len(places), len(seen)),
                        length=length,
                        key_heads=form.key_heads,
                        hidden=_hidden(places, seen, lengths[chosen], form, dtype),
                        owners=torch.from_numpy(chosen[:, None]),
                        offsets=torch.from_numpy(offsets.ravel()),
                    )
                )
    return Tiling(tiles, Order.of(queries), Order.of(keys))


def _rows(starts: np.ndarray, lengths: np.ndarray, heads: int, places: range) -> np.ndarray:
    """[examples, heads, places]."""
    last, wanted = lengths[:, None, None] - 1, np.array(places)
    rows = (starts[:, None, None] + np.minimum(wanted, last)) * heads + np.arange(heads)[:, None]
    return np.where(wanted > last, ~rows, rows)


def _seen(places: range, length: int, form: Form) -> range:
    reach = -(-(form.window or length) // ROUND_TO) * ROUND_TO
    end = places.stop if form.causal else min(length, places.stop + reach)
    return range(max(0, places.start - reach), end)


def _hidden(
    places: range, seen: range, lengths: np.ndarray, form: Form, dtype: torch.dtype
) -> Tensor | None:
    """As few of the last columns as will do. A filler sees what the token that it copies sees."""
    if form.window and form.window < lengths.max():
        columns = np.array(seen)
    else:
        columns = np.array(places if form.causal else seen[-ROUND_TO:])
    last = lengths[:, None, None, None] - 1
    hidden = columns > last
    if form.causal or form.window:
        distance = np.minimum(np.array(places)[:, None], last) - columns
        hidden = hidden | (form.causal & (distance < 0))
        hidden = hidden | (abs(distance) >= (form.window or seen.stop))
    if not hidden.any():
        return None
    return torch.from_numpy(np.where(hidden, np.float32("-inf"), np.float32(0))).to(dtype)
