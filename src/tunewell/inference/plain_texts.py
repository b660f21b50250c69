"""Turns bare texts or media that are passed from Python into rows."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunewell.data.media import kinds
from tunewell.data.media.base import Media
from tunewell.data.sources.listing import FORMATS
from tunewell.job.paths import HUB_ID
from tunewell.job.schema import Source

SAVED_DATA_SET_FILES = ("dataset_info.json", "dataset_dict.json")


def texts_as_rows(data: Any) -> Any:
    """Turn a list or a column of texts, or of files of media, into rows.

    Anything else is returned as it is, and so is a list all of whose strings name data files.
    """
    if not isinstance(data, str | Path) and _kind_of(data):
        data = [data]
    is_table = hasattr(data, "columns") or hasattr(data, "column_names")
    if is_table or isinstance(data, str | Mapping | Source) or not isinstance(data, Iterable):
        return data
    values = list(data)
    kind = _kind_of(values[0]) if values else None
    if kind and all(_is_file_of(kind, value) for value in values):
        return [{kind.role: value} for value in values]
    texts = [value for value in values if not _is_missing(value)]
    if not values or not all(isinstance(text, str) for text in texts):
        return values
    if isinstance(data, list | tuple) and texts == values and all(map(names_data, texts)):
        return values
    return [{"text": None if _is_missing(value) else str(value)} for value in values]


def _kind_of(value: object) -> Media | None:
    """Return the kind of media that a value from Python is, or None if it is something else."""
    return next((kind for kind in kinds.KINDS if _is_file_of(kind, value)), None)


def _is_file_of(kind: Media, value: object) -> bool:
    """Return whether a value is a path, a data URL, the bytes or a decoded object of one kind."""
    if isinstance(value, str | Path):
        text = str(value)
        return kind.recognises(text) and (text.startswith("data:") or names_data(text))
    return kind.is_object(value) or (isinstance(value, bytes) and kind.recognises(value))


def _is_missing(value: object) -> bool:
    """Return whether a value is None, NaN or pandas' NA."""
    return value is None or (not isinstance(value, str | Mapping) and str(value) in ("nan", "<NA>"))


def names_data(value: str) -> bool:
    """Return whether a string is a file, a saved data set or a Hub id, or looks meant as one."""
    path = Path(value)
    with suppress(OSError, ValueError):  # a text may be too long for a path
        if path.is_file() or any((path / name).is_file() for name in SAVED_DATA_SET_FILES):
            return True
        if "/" in value and path.is_dir():
            return True
    if any(character.isspace() for character in value):
        return False
    is_hub_id = "/" in value and HUB_ID.fullmatch(value) is not None
    ending = Path(value.removesuffix(".gz")).suffix.lower()
    return is_hub_id or ending in FORMATS or kinds.of_file(ending) is not None
