"""Flattens JSON whose rows lie in nested lists, such as SQuAD's questions within paragraphs."""

from collections.abc import Iterator
from typing import Any

from tunewell.data.rows import readings_of

# The keys that hold further rows, from the outermost to the innermost. Only the last is required.
KEYS = ("paragraphs", "qas")


def has_rows(value: Any) -> bool:
    """Return whether an object has the innermost of the `KEYS`, directly or within the others."""
    if not isinstance(value, dict):
        return False
    if _objects_under(value, KEYS[-1]) is not None:
        return True
    return any(has_rows(item) for key in KEYS[:-1] for item in _objects_under(value, key) or ())


def needs_flattening(value: Any, columns: frozenset[str]) -> bool:
    """Return whether an object has nested rows, and the columns in use don't all lie outside them.

    While no columns are known, any object with nested rows is flattened.
    """
    if not has_rows(value):
        return False
    are_outer = [any(key in value for key, _ in readings_of(name)) for name in columns]
    return not columns or not all(are_outer)


def flatten(value: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield one row for each innermost item. It inherits the keys that it lacks from outside."""
    for key in KEYS:
        items = _objects_under(value, key)
        if items is not None:
            outer = {name: cell for name, cell in value.items() if name != key}
            for item in items:
                yield from flatten(outer | item)
            return
    yield value


def _objects_under(value: dict[str, Any], key: str) -> list[dict[str, Any]] | None:
    """Return the list of objects that a key holds, or None if it holds anything else."""
    items = value.get(key)
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return items
    return None
