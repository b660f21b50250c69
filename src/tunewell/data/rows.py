"""Defines `Chunk`, a block of rows read from a file, and converts its cells to text."""

import datetime
import decimal
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunewell.errors import quoted

ROWS_PER_CHUNK = 2048
CHARACTERS_PER_CHUNK = 4 * 2**20
MAX_ROW_CHARACTERS = 16 * 2**20
CELLS_PER_CHUNK = 2**20  # This limit applies when every column is kept.
MAX_COLUMNS = 2**14  # as in Excel
MAX_DEPTH = 64
TOO_LARGE = "the row is over the limit of 16 MiB"
TOO_WIDE = f"the row is over the limit of {MAX_COLUMNS:,} columns"
TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels"


class BadRow(Exception):
    """One row can't be used. The code that reads it adds the file and the line.

    Example:
        raise BadRow("the label is empty", "Fill it in")
    """

    def __init__(self, cause: str, fix: str = "Correct it") -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix


class TooLong(BadRow):
    """A row is longer than `data.max_length`. `data.on_too_long` says what becomes of it."""


class Empty(BadRow):
    """A row to predict holds nothing at all. It gets an error as its result, to keep its place."""


class Pointless(BadRow):
    """A well-formed row from which nothing can be learned. It is skipped and counted."""


@dataclass(frozen=True)
class Remark:
    """Something suspicious in a row that is still used. Remarks of one cause share one warning."""

    cause: str  # a clause that completes "In 3 rows, "
    fix: str
    instances: tuple[str, ...] = ()  # the characters or names in question


class Number(float):
    """A JSON number that remembers its spelling, so that 1.10 stays 1.10."""

    spelling: str

    def __new__(cls, spelling: str) -> "Number":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def folded(name: object) -> str:
    """Normalise a column's name, so that case, spaces, hyphens and underscores don't matter."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


@dataclass
class Chunk:
    """Up to a few thousand rows of one file, held by column."""

    file: str
    unit: str  # "line" or "row"
    numbers: list[int]
    columns: dict[str, Any]  # by folded name: a list or an Arrow array, as long as `numbers`
    faults: dict[int, BadRow] = field(default_factory=dict)  # by position in the chunk
    class_names: dict[str, list[str]] = field(default_factory=dict)  # a ClassLabel's, by column
    unread: list[str] = field(default_factory=list)  # columns with content that were not asked for
    spellings: dict[str, str] = field(default_factory=dict)  # as the file has them, by folded name
    remarks: list[tuple[int, Remark]] = field(default_factory=list)  # by the row's number
    folder: Path | None = None  # where the paths of media start. If None, no path is allowed.
    media_files: dict[str, int] = field(default_factory=dict)  # a digest for each path checked
    # Reads the file again from its start, with every column, for what only all its rows can tell.
    read_again: Callable[[], Iterator["Chunk"]] | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, position: int) -> str:
        """Name a row for a message, as in "train.csv, line 7"."""
        return f"{self.file}, {self.unit} {self.numbers[position]}"

    def whole_file(self) -> Iterator["Chunk"]:
        """Yield all chunks of this chunk's file, or only this chunk if it comes from no file."""
        return self.read_again() if self.read_again else iter([self])

    def remark(self, position: int, remark: Remark) -> None:
        """Note something doubtful about the row at a position, for a later warning."""
        self.remarks.append((self.numbers[position], remark))

    def has(self, name: str) -> bool:
        """Return whether a name is a column, or a dotted path that leads to a value in some row."""
        return folded(name) in self.columns or any(cell is not None for cell in self.cells(name))

    def cells(self, name: str) -> list[Any]:
        """Return the cells of a column or of a dotted path; all None if there is none."""
        for column_name, path in readings_of(name):
            if column_name in self.columns:
                column = self.columns[column_name]
                cells = column if isinstance(column, list) else column.to_pylist()
                return [_follow(cell, path) for cell in cells] if path else cells
        return [None] * len(self)

    def named_cells(self, name: str) -> list[Any]:
        """Return a column's cells, with a ClassLabel's names in place of its numbers."""
        names = dict(enumerate(self.class_names.get(folded(name), ())))
        cells = self.cells(name)
        if not names:
            return cells
        return [names.get(cell) if isinstance(cell, int) else cell for cell in cells]

    def rows(self, roles: dict[str, list[str]]) -> list[dict[str, list[Any]]]:
        """Return each row as a dict from a role, such as `text`, to the cells of its columns.

        `roles` names the columns of each role.
        """
        cells = {}
        for role, names in roles.items():
            # A label's numbers are kept, since the job may have other names for them.
            read = self.cells if role in ("label", "score", "tags") else self.named_cells
            cells[role] = [read(name) for name in names]
        return [
            {role: [column[position] for column in columns] for role, columns in cells.items()}
            for position in range(len(self))
        ]

    def take(self, positions: Sequence[int]) -> "Chunk":
        """Return a chunk of only these rows."""
        columns = {}
        for name, cells in self.columns.items():
            if isinstance(cells, list):
                columns[name] = [cells[position] for position in positions]
            else:
                columns[name] = cells.take(list(positions))
        faults = {new: self.faults[old] for new, old in enumerate(positions) if old in self.faults}
        numbers = [self.numbers[position] for position in positions]
        kept = set(numbers)
        remarks = [(number, remark) for number, remark in self.remarks if number in kept]
        return replace(self, numbers=numbers, columns=columns, faults=faults, remarks=remarks)


def readings_of(name: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each way to read a dotted name as a column and a path, the longest column first."""
    parts = folded(name).split(".")
    for end in range(len(parts), 0, -1):
        yield ".".join(parts[:end]), parts[end:]


def _follow(cell: Any, path: list[str]) -> Any:
    """Return the value at a path within a cell, or None if it has none.

    In a list, a step that is a number picks an item, from 0. Any other step is taken in each item.
    """
    if not path:
        return cell
    if isinstance(cell, str) and cell.startswith(("{", "[")):  # JSON, in a table's cell
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell, parse_float=Number)
    step, rest = path[0], path[1:]
    if isinstance(cell, dict):
        key = next((key for key in cell if folded(key) == step), None)
        return _follow(cell.get(key), rest)
    if not isinstance(cell, list):
        return None
    if step.isdecimal():
        return _follow(cell[int(step)], rest) if int(step) < len(cell) else None
    values = []
    for item in cell:
        value = _follow(item, path)
        if value is not None:
            values += value if isinstance(value, list) else [value]
    return values if values or not cell else None


def is_filled(cell: Any) -> bool:
    """Return whether a cell holds anything but None, or an empty text, list or dict."""
    return cell not in (None, "", [], {})


# A row's number, its size in characters, and its cells by folded name or its fault.
# Readers make one for every row, and a plain tuple is several times cheaper than a named one.
Record = tuple[int, int, dict[str, Any] | BadRow]


def chunked(
    file: str, unit: str, records: Iterable[Record], columns: frozenset[str] = frozenset()
) -> Iterator[Chunk]:
    """Gather rows into chunks, bounded in rows, characters and cells.

    If `columns` has any names, normalised by `folded`, only those columns are kept.
    """
    held: list[Record] = []
    names: set[str] = set()
    size = 0
    for record in records:
        held.append(record)
        _, characters, row = record
        size += characters
        if not columns and not isinstance(row, BadRow):  # in JSON, each row may bring new ones
            names.update(row)
        is_large = size > CHARACTERS_PER_CHUNK or len(held) * len(names) > CELLS_PER_CHUNK
        if is_large or len(held) == ROWS_PER_CHUNK:
            yield _chunk(file, unit, held, columns)
            held = []
            names = set()
            size = 0
    if held:
        yield _chunk(file, unit, held, columns)


def _chunk(file: str, unit: str, records: list[Record], kept: frozenset[str]) -> Chunk:
    """Turn parsed rows into a chunk of columns, and note the non-empty columns that are dropped."""
    faults = {i: row for i, (_, _, row) in enumerate(records) if isinstance(row, BadRow)}
    rows = [{} if isinstance(row, BadRow) else row for _, _, row in records]
    has_content: dict[str, bool] = {}
    for row in rows:
        for name, cell in row.items():
            if not has_content.get(name):
                has_content[name] = is_filled(cell)
    names = [name for name in has_content if name in kept or not kept]
    columns = {name: [row.get(name) for row in rows] for name in names}
    unread = [name for name, filled in has_content.items() if filled and name not in columns]
    return Chunk(file, unit, [number for number, _, _ in records], columns, faults, unread=unread)


def as_text(cell: Any, role: str) -> str:
    """Return a cell as the text that its file shows, or "" if it is missing.

    `role` is what a `BadRow` calls the cell.
    """
    if isinstance(cell, bytes):  # as some Parquet writers store text
        try:
            cell = cell.decode()
        except UnicodeError:
            raise BadRow(f"the {role} is bytes that are not UTF-8") from None
    if isinstance(cell, str):
        if len(cell) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE, "Split it")
        if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
            raise BadRow(f"the {role} holds half of a Unicode surrogate pair")
        return cell
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, Number):
        return cell.spelling
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return str(int(cell))  # spreadsheets and DataFrames hold whole numbers as floats
    if isinstance(cell, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(cell)
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        if len(set(cell)) > 1:
            fix = "Name one in data.columns, as in COLUMN.0 for the first"
            raise BadRow(f"the {role} is a list of several texts: {quoted(cell)}", fix)
        return as_text(cell[0], role) if cell else ""  # as SQuAD has its answers
    kind = "a list" if isinstance(cell, list) else "an object"
    raise BadRow(f"the {role} is {kind}, not text: {quoted(cell)}", "Make it text")


def joined(cells: list[Any], role: str, *, required: bool = True) -> str:
    """Join a role's cells into one text, with a blank line between those that are filled.

    Raises `BadRow` if the text is empty and `required`.

    Example:
        joined(row["text"], "text")
    """
    texts = [as_text(cell, role) for cell in cells]
    text = texts[0] if len(texts) == 1 else "\n\n".join(part for part in texts if part.strip())
    if not text or text.isspace():
        if required:
            raise BadRow(f"the {role} is empty", "Fill it in")
        return ""
    return text
