"""Reads a cell that rates an answer as good or bad."""

from typing import Any

from tunewell.data.labels import label_cells
from tunewell.data.rows import is_filled

_WORDS = dict.fromkeys(("good", "up", "thumbs_up", "desirable", "👍", "+1"), True)
_WORDS |= dict.fromkeys(("bad", "down", "thumbs_down", "undesirable", "👎", "-1", "-1.0"), False)


def rating_of(cell: Any) -> bool | None:
    """Return True for a good rating, False for a bad one, and None if the cell is neither."""
    if not is_filled(cell):
        return None
    return _WORDS.get(str(cell).strip().lower(), label_cells.flag_of(cell))
