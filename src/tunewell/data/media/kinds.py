"""The registry of the kinds of media, and the questions that are asked of all of them."""

import base64
from collections.abc import Container, Iterable
from typing import Any

from tunewell.data.media.base import Media
from tunewell.data.media.images.kind import IMAGES
from tunewell.data.rows import Chunk

# Where two kinds recognise the same cell, the earlier one gets it.
KINDS: list[Media] = [IMAGES]


def roles() -> list[str]:
    """List the column roles of all kinds of media."""
    return [kind.role for kind in KINDS]


def of_roles(roles: Container[str]) -> Media | None:
    """Return the kind of media that has one of these column roles, or None if all are text."""
    return next((kind for kind in KINDS if kind.role in roles), None)


def of_file(name: str) -> Media | None:
    """Return the kind of media that a file's name ends like, or None."""
    return next((kind for kind in KINDS if kind.has_ending(name)), None)


def find_columns(sample: Chunk, names: Iterable[str]) -> dict[str, list[str]]:
    """Find the columns of media among the named ones, and return them under their role.

    The result is empty if the sample has no media, and never has more than one role.
    """
    names = list(names)
    found = {kind: kind.find_columns(sample, names) for kind in KINDS}
    # Bare bytes may be of any kind, so a kind whose name the column has comes first.
    for kind in sorted(KINDS, key=lambda kind: not any(map(kind.is_usual_name, found[kind]))):
        if found[kind]:
            return {kind.role: found[kind]}
    return {}


def as_text(value: object) -> str:
    """Write a value for a format that holds only text. A file's bytes become a data URL."""
    if isinstance(value, bytes) and any(kind.recognises(value) for kind in KINDS):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    return str(value)


def without_content(cell: Any) -> Any:
    """Return a cell as it is shown to a person, with a title for each file in its messages."""
    for kind in KINDS:
        if kind.is_part(cell):
            return {kind.role: kind.title_of(cell)}
    if isinstance(cell, dict):
        return {key: without_content(value) for key, value in cell.items()}
    if isinstance(cell, list):
        return list(map(without_content, cell))
    return cell
