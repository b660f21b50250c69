"""Finds examples' rows in their files again, to show them as the user wrote them."""

from collections.abc import Iterator

import numpy as np

from tunewell.data.cache import Cache
from tunewell.data.encoding import Cells
from tunewell.data.examples import Examples
from tunewell.errors import Refused


def cells_of(examples: Examples, position: int) -> Cells | None:
    """Return the row that an example comes from, or None if its file has changed or gone.

    The first call reads the rows of all the `examples`, so pass no more of them than are needed.
    """
    cache = examples.cache
    row = int(cache.columns["rows"][examples.ids[position]])
    if row not in cache.originals:
        wanted = np.unique(examples.column("rows"))
        try:
            found = dict(_read(cache, wanted))
        except (Refused, OSError):
            found = {}
        cache.originals |= {number: found.get(number) for number in wanted.tolist()}
    return cache.originals[row]


def _read(cache: Cache, wanted: np.ndarray) -> Iterator[tuple[int, Cells]]:
    """Yield the number and the cells of each wanted row. Rows are numbered as the cache did."""
    if any(rows.has_changed() for rows in cache.sources):
        return
    first = 0
    for recipe in cache.recipes:
        for chunk in recipe.chunks():
            inside = wanted[slice(*wanted.searchsorted([first, first + len(chunk)]))]
            if len(inside):
                cells = chunk.take((inside - first).tolist()).rows(recipe.roles)
                yield from zip(inside.tolist(), cells, strict=True)
            first += len(chunk)


def preview(examples: Examples, position: int) -> dict[str, str]:
    """Return an example's first file of media as a cell of a report's table, under its role.

    The result is empty if the split has no media.
    """
    kind = examples.cache.media_kind
    if kind is None:
        return {}
    files = examples.cache.media(int(examples.ids[position]))
    return {kind.role: kind.preview(files[0]) if files else ""}
