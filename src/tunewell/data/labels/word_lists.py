"""Reads a cell that lists words, or the tag of each word."""

from typing import Any

from tunewell.data.labels import label_cells
from tunewell.data.rows import BadRow, as_text
from tunewell.errors import quoted


def list_of(cell: Any, role: str) -> list[str]:
    """Return the items of a cell in the role `tokens` or `tags`.

    In a table, the list is printed as Python prints it, or has spaces between its items.
    """
    if isinstance(cell, str):
        cell = label_cells.as_words(cell)
    if cell is not None and not isinstance(cell, list):
        raise BadRow(f"the {role} are {quoted(cell)}, not a list", "Give a list")
    return [as_text(item, role.removesuffix("s")) for item in cell or ()]
