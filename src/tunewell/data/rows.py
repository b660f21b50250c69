"""Rows as the readers hand them over: a chunk at a time, each row knowing where it stood."""

import datetime
import decimal
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunewell.errors import quoted

ROWS_PER_CHUNK = 2048
CHARACTERS_PER_CHUNK = 4 * 2**20
MAX_ROW_CHARACTERS = 16 * 2**20
MAX_DEPTH = 64
TOO_LARGE = "the row is over the limit of 16 MiB"
TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels"


class BadRow(Exception):
    """One row can't be used. The code that reads it adds the file and the line.

    Example:
        raise BadRow("the label is empty", "Fill it in")
    """

    def __init__(self, cause: str, fix: str = "Correct it") -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix


class TooLong(BadRow):
    """A row is beyond `data.max_length`, which `data.on_too_long` rules on."""


class Pointless(BadRow):
    """A well-formed row from which nothing can be learned. It is skipped and counted."""


class Number(float):
    """A JSON number that remembers its spelling, so that 1.10 stays 1.10."""

    spelling: str

    def __new__(cls, spelling: str) -> "Number":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def folded(name: object) -> str:
    """A column's name without the differences that people don't mean."""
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

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, position: int) -> str:
        """Names a row for a message, as in "train.csv, line 7"."""
        return f"{self.file}, {self.unit} {self.numbers[position]}"

    def cells(self, name: str) -> list[Any]:
        """Returns a column's cells; all None if the chunk lacks the column."""
        column = self.columns.get(folded(name))
        if column is None:
            return [None] * len(self)
        return column if isinstance(column, list) else column.to_pylist()

    def rows(self, roles: dict[str, list[str]]) -> list[dict[str, list[Any]]]:
        """Returns each row as the cells of each role. `roles` names the columns of each."""
        cells = {role: [self.cells(name) for name in names] for role, names in roles.items()}
        return [
            {role: [column[position] for column in columns] for role, columns in cells.items()}
            for position in range(len(self))
        ]

    def take(self, positions: Sequence[int]) -> "Chunk":
        """Returns a chunk of only these rows."""
        columns = {}
        for name, cells in self.columns.items():
            if isinstance(cells, list):
                columns[name] = [cells[position] for position in positions]
            else:
                columns[name] = cells.take(positions)
        faults = {new: self.faults[old] for new, old in enumerate(positions) if old in self.faults}
        numbers = [self.numbers[position] for position in positions]
        return Chunk(self.file, self.unit, numbers, columns, faults, self.class_names)


# A row's number, its size in characters, and its cells by folded name or its fault.
# Readers make one for every row, and a plain tuple is several times cheaper than a named one.
Record = tuple[int, int, dict[str, Any] | BadRow]


def chunked(file: str, unit: str, records: Iterable[Record]) -> Iterator[Chunk]:
    """Gathers rows into chunks, bounded in both rows and characters."""
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        _, characters, _ = record
        size += characters
        if len(held) == ROWS_PER_CHUNK or size > CHARACTERS_PER_CHUNK:
            yield _chunk(file, unit, held)
            held, size = [], 0
    if held:
        yield _chunk(file, unit, held)


def _chunk(file: str, unit: str, records: list[Record]) -> Chunk:
    faults = {i: row for i, (_, _, row) in enumerate(records) if isinstance(row, BadRow)}
    rows = [{} if isinstance(row, BadRow) else row for _, _, row in records]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    return Chunk(file, unit, [number for number, _, _ in records], columns, faults)


def as_text(cell: Any, role: str) -> str:
    """Returns a cell as the text that its file shows, or "" if it is missing.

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
    kind = "a list" if isinstance(cell, list) else "an object"
    raise BadRow(f"the {role} is {kind}, not text: {quoted(cell)}", "Make it text")


def joined(cells: list[Any], role: str, *, required: bool = True) -> str:
    """Joins a role's cells into one text, with a blank line between those that are filled.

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
