"""Cuts a packed batch's attention into tiles of scores, each of which is one batched matmul.

Lengths are rounded up, since the matmul library generates code for each new shape, and examples of
one rounded length share a tile. A long example is cut by its queries, which skips the keys that a
causal model or a window hides. How an example is cut depends on its own length alone.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

ROUND_TO = 16
CAUSAL_ROWS = 128  # queries in a tile, where a causal mask or a window lets it skip keys
MAX_SCORES = 2**21  # for examples that share a tile, so that it stays in the cache


@dataclass(frozen=True)
class Form:
    """What a layer's tiling depends on, besides the examples' lengths."""

    heads: int
    key_heads: int
    causal: bool = False
    window: int | None = None
    first_only: bool = False  # each example's first token is its only query
    max_rows: int = 512  # queries in a tile, where all see all keys


@dataclass(frozen=True)
class Tile:
    """One block of attention scores, which a single batched matmul computes.

    It covers a range of queries, in examples of one rounded length, and the keys that they may see.
    """

    query_rows: slice  # of the tiled queries: [examples, heads, queries], flattened
    key_rows: slice  # of the tiled keys: [examples, key heads, length], flattened
    visible_keys: slice  # of that length
    shape: tuple[int, int, int, int]  # of the scores: examples, heads, queries, visible keys
    length: int  # rounded
    key_heads: int
    score_mask: Tensor | None  # -inf or 0, added to the scores of the last keys
    segment_ids: Tensor  # [examples, 1]
    dropout_offsets: Tensor  # [heads * queries]: where each row lies in its example's mask

    def queries_of(self, tiled: Tensor) -> Tensor:
        """Return this tile's part of the tiled queries, or of a tensor that is laid out alike.

        It is a view: [examples * key heads, queries of all heads that share a key head, width].
        """
        return tiled[self.query_rows].view(self.shape[0] * self.key_heads, -1, tiled.shape[1])

    def keys_of(self, tiled: Tensor) -> Tensor:
        """View this tile's keys or values as [examples * key heads, visible keys, width]."""
        return tiled[self.key_rows].view(-1, self.length, tiled.shape[1])[:, self.visible_keys]


@dataclass(frozen=True)
class Order:
    """Indices between the packed rows, [tokens * heads], and the tiled rows, which have padding."""

    to_tiles: Tensor  # [tiled rows]; padding copies its example's last token
    from_tiles: Tensor  # [tokens * heads]
    padding: Tensor  # the tiled rows that are padding


@dataclass(frozen=True)
class Tiling:
    """A batch's tiles, and the indices that move its queries and keys into and out of them."""

    tiles: list[Tile]
    queries: Order
    keys: Order


class _TiledRows:
    """Collects the packed rows that make up the tiled queries, or the tiled keys."""

    def __init__(self, heads: int) -> None:
        self._heads = heads
        self._parts: list[np.ndarray] = []  # padding is noted as ~row, which is negative
        self._size = 0

    def append(self, starts: np.ndarray, lengths: np.ndarray, positions: range) -> slice:
        """Add these positions of some examples, and return where they lie among all rows."""
        last = lengths[:, None, None] - 1
        wanted = np.array(positions)
        tokens = starts[:, None, None] + np.minimum(wanted, last)  # [examples, 1, positions]
        rows = tokens * self._heads + np.arange(self._heads)[:, None]  # [.., heads, positions]
        self._parts.append(np.where(wanted > last, ~rows, rows).ravel())
        self._size += rows.size
        return slice(self._size - rows.size, self._size)

    def to_order(self) -> Order:
        rows = np.concatenate(self._parts)
        is_padding = rows < 0
        unpadded = np.flatnonzero(~is_padding)
        from_tiles = np.empty(len(unpadded), np.int64)
        from_tiles[rows[unpadded]] = unpadded
        return Order(
            to_tiles=torch.from_numpy(np.where(is_padding, ~rows, rows)),
            from_tiles=torch.from_numpy(from_tiles),
            padding=torch.from_numpy(np.flatnonzero(is_padding)),
        )


def round_up(length: Any) -> Any:
    """Round a length, or an array of them, up to a multiple of `ROUND_TO`."""
    return (length + ROUND_TO - 1) // ROUND_TO * ROUND_TO


@functools.lru_cache(maxsize=4)  # a micro-batch's layers are of a few kinds
def tiling(runs: tuple[tuple[int, int], ...], form: Form, dtype: torch.dtype) -> Tiling:
    """Divide a batch's attention scores into tiles, each of which is one batched matmul.

    `runs` is `Batch.runs`, the (length, count) of each run of equally long sequences.
    """
    run_lengths, run_counts = np.array(runs).T
    lengths = np.repeat(run_lengths, run_counts)
    starts = np.cumsum(lengths) - lengths
    query_starts = np.arange(len(lengths)) if form.first_only else starts
    rounded_lengths = round_up(lengths)
    queries_per_tile = CAUSAL_ROWS if form.causal or form.window else form.max_rows

    tiles = []
    queries = _TiledRows(form.heads)
    keys = _TiledRows(form.key_heads)
    for length in np.unique(rounded_lengths).tolist():
        num_queries = 1 if form.first_only else length
        scores_per_example = form.heads * min(num_queries, queries_per_tile) * length
        for ids in _split_by_scores(np.flatnonzero(rounded_lengths == length), scores_per_example):
            key_rows = keys.append(starts[ids], lengths[ids], range(length))
            for first in range(0, num_queries, queries_per_tile):
                positions = range(first, min(first + queries_per_tile, num_queries))
                visible = _visible_keys(positions, length, form)
                score_rows = np.arange(form.heads)[:, None] * length + np.array(positions)
                tile = Tile(
                    query_rows=queries.append(query_starts[ids], lengths[ids], positions),
                    key_rows=key_rows,
                    visible_keys=slice(visible.start, visible.stop),
                    shape=(len(ids), form.heads, len(positions), len(visible)),
                    length=length,
                    key_heads=form.key_heads,
                    score_mask=_score_mask(positions, visible, lengths[ids], form, dtype),
                    segment_ids=torch.from_numpy(ids[:, None]),
                    dropout_offsets=torch.from_numpy(score_rows.ravel() * length),
                )
                tiles.append(tile)
    return Tiling(tiles, queries.to_order(), keys.to_order())


def _split_by_scores(segment_ids: np.ndarray, scores_per_example: int) -> list[np.ndarray]:
    """Split examples into groups whose tiles have at most `MAX_SCORES`, or a single example."""
    size = max(1, MAX_SCORES // scores_per_example)
    return [segment_ids[first : first + size] for first in range(0, len(segment_ids), size)]


def _visible_keys(positions: range, length: int, form: Form) -> range:
    """Return the keys that a query at any of these positions may see, rounded outwards."""
    reach = round_up(form.window or length)
    start = max(0, positions.start - reach)
    if form.causal:
        return range(start, positions.stop)
    return range(start, min(length, positions.stop + reach))


def _score_mask(
    positions: range, visible: range, lengths: np.ndarray, form: Form, dtype: torch.dtype
) -> Tensor | None:
    """Return a tile's additive attention mask of 0 and -inf, or None if nothing is masked.

    It is [examples, 1, queries or 1, columns], and covers only as many of the last columns as
    needed. A query that is padding sees what the token that it copies sees.
    """
    if form.window and form.window < lengths.max():
        columns = np.array(visible)
    elif form.causal:
        columns = np.array(positions)  # the square on the diagonal
    else:
        columns = np.array(visible[-ROUND_TO:])  # only these can be padding
    last = lengths[:, None, None, None] - 1
    is_masked = columns > last
    if form.causal or form.window:
        distance = np.minimum(np.array(positions)[:, None], last) - columns
        if form.causal:
            is_masked = is_masked | (distance < 0)
        is_masked = is_masked | (abs(distance) >= (form.window or visible.stop))
    if not is_masked.any():
        return None
    return torch.from_numpy(np.where(is_masked, np.float32("-inf"), np.float32(0))).to(dtype)
