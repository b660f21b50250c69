"""Finds examples' rows in their files again, to show them as the user wrote them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tunewell.data.cache import Cache, Recipe
from tunewell.data.encoding import Cells
from tunewell.data.examples import Examples
from tunewell.data.rows import Chunk, readings_of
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


def columns_of(examples: Examples, names: Sequence[str] = ()) -> list[dict[str, Any]] | None:
    """Return each example's cells by column, or None if a file has changed or gone.

    The columns are those in `names`, or without it all those that the model doesn't read.
    """
    cache = examples.cache
    sources = examples.column("sources").tolist()
    places = [
        (source, *cache.place(example).values())
        for source, example in zip(sources, examples.ids.tolist(), strict=True)
    ]
    found: dict[tuple[Any, ...], dict[str, Any]] = {place: {} for place in places}
    try:
        for source in sorted(set(sources)):
            recipe = cache.recipes[source]
            if not (
                names or cache.tallies[source].unread or recipe.group_by or recipe.every_column
            ):
                continue
            if recipe.rows.has_changed():
                return None
            for chunk in recipe.rows.chunks([*recipe.columns, *names], every_column=not names):
                keys = [(source, chunk.file, number) for number in chunk.numbers]
                inside = [position for position, key in enumerate(keys) if key in found]
                for name, cells in _cells_by_column(chunk, inside, recipe, names).items():
                    for position, cell in zip(inside, cells, strict=True):
                        found[keys[position]][name] = cell
    except (Refused, OSError):
        return None
    return [found[place] for place in places]


def _cells_by_column(
    chunk: Chunk, positions: list[int], recipe: Recipe, names: Sequence[str]
) -> dict[str, list[Any]]:
    """Return some rows' cells in the named columns, or else in all columns that have no role."""
    if not positions:
        return {}
    chunk = chunk.take(positions)
    if names:
        return {name: chunk.named_cells(name) for name in names}
    read = {column for name in recipe.columns for column, _ in readings_of(name)}
    others = [name for name in chunk.columns if name not in read]
    return {chunk.spellings.get(name, name): chunk.named_cells(name) for name in others}


def preview(examples: Examples, position: int) -> dict[str, str]:
    """Return an example's first file of media as a cell of a report's table, under its role.

    The result is empty if the split has no media.
    """
    kind = examples.cache.media_kind
    if kind is None:
        return {}
    files = examples.cache.media(int(examples.ids[position]))
    return {kind.role: kind.preview(files[0]) if files else ""}
