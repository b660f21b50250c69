"""Copies standard input to a file, with the extension of the format that its content has."""

import csv
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.rows import folded
from tunewell.data.sources.formats.delimited import SEPARATORS
from tunewell.data.sources.formats.table import HEAD_ROWS, is_name
from tunewell.errors import Refused
from tunewell.job.schema import Source

_MAGIC_BYTES = {b"PAR1": ".parquet", b"PK\x03\x04": ".xlsx", b"ARROW1": ".arrow"}


def spool(folder: Path, columns: Iterable[str]) -> Source:
    """Copy standard input to a file in `folder`, and return that as a source.

    It may be JSON, a table whose header names one of `columns` or another known column, a binary
    format, or else a text on each line.
    """
    if sys.stdin is None or sys.stdin.isatty():
        raise Refused(
            "- stands for standard input, and nothing is piped in. Pipe rows in, or name a file."
        )
    path = folder / "piped"
    with path.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    with path.open("rb") as file:
        start = file.read(2**16)
    path = path.rename(path.with_suffix(_ending(start, columns)))
    return Source.model_validate({"path": str(path)}).titled("Standard input")


def _ending(start: bytes, columns: Iterable[str]) -> str:
    """Guess the format of standard input from its first bytes, and return that format's ending."""
    for magic, ending in _MAGIC_BYTES.items():
        if start.startswith(magic):
            return ending
    text = start.decode("utf-8-sig", errors="replace").lstrip()
    if re.match(r'(\[\s*)?\{\s*"', text):
        return ".jsonl"
    known_names = KNOWN_NAMES | {folded(name) for name in columns}
    is_table = any(_is_table(text, separator, known_names) for separator in SEPARATORS)
    return ".csv" if is_table else ".txt"


def _is_table(text: str, separator: str, known_names: frozenset[str]) -> bool:
    """Return whether the first line is a header, and not a sentence like "Question, why?"."""
    parsed = csv.reader(text.splitlines(keepends=True)[:HEAD_ROWS], delimiter=separator)
    header, *rows = [row for row in parsed if row] or [[]]
    names = {folded(cell) for cell in header}
    if not names & known_names:
        return False
    if names <= known_names:
        return True
    is_even = all(len(row) == len(header) for row in rows[:-1] or rows)  # the last may be cut off
    return is_even and all(is_name(cell) and not cell.startswith(" ") for cell in header)
