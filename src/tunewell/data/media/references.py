"""Hashes media files and resolves their paths, in ways that all kinds of media share."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from tunewell.data.rows import is_filled

# The ending of a folder that holds copies of the media that the data file beside it names. Runs
# that were sent to a cluster have such folders, so the name can't change.
COPIES = ".tunewell-images"


def digest_of(content: bytes | memoryview) -> int:
    """Hash a file's content. The hash fits an int64, and is never 0, which means a missing file."""
    return xxhash.xxh3_64_intdigest(content) >> 1 | 1


def digest_of_file(path: str) -> int:
    """Hash the content of the file at a path, or return 0 if it can't be read."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            return digest_of(Path(path).read_bytes())
    return 0


def listed_in(cells: Iterable[Any]) -> list[Any]:
    """List the references to media in some cells, each of which holds none, one or a list."""
    found: list[Any] = []
    for cell in cells:
        if isinstance(cell, str) and cell.startswith("["):  # A table's cell holds a list as JSON.
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        found += filter(is_filled, cell if isinstance(cell, list) else [cell])
    return [value for value in found if value == value]  # pandas writes NaN for an empty cell.


def copy_name(written: str) -> str:
    """Return the name that a file has in a `COPIES` folder, given its path as the row spells it."""
    return xxhash.xxh3_128_hexdigest(written.encode(errors="surrogatepass"))


def folder_for(data_file: Path) -> Path:
    """Return the folder from which the relative paths in a data file start."""
    copies = data_file.with_name(data_file.name + COPIES)
    if copies.is_dir():
        return copies
    return data_file if data_file.is_dir() else data_file.parent
