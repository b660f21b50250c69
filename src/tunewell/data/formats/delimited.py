"""CSV and TSV, with whichever separator the file uses."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.formats import SourceFile, table
from tunewell.data.formats.text import lines, open_text
from tunewell.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Chunk, chunked

SEPARATORS = ",\t;|"
_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's first line


class _Fit(NamedTuple):
    """How well a separator explains the first rows. Greater is better."""

    known_names: int  # that it finds in one row
    even_share: float  # of the rows that have the usual width


def read(source_file: SourceFile) -> Iterator[Chunk]:
    """Reads a table, after working out its separator and its quoting."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    dialect = _dialect(source_file)
    with open_text(source_file) as stream:
        text = lines(stream, source_file)
        # Excel's hint becomes an empty line, so that the other lines keep their numbers.
        first = ["\n" if _HINT.fullmatch(line) else line for line in itertools.islice(text, 1)]
        rows = _rows(itertools.chain(first, text), dialect)
        yield from chunked(source_file.title, "line", table.records(rows, source_file))


def _rows(
    text: Iterable[str], dialect: dict[str, Any], strict: bool = True
) -> Iterator[table.Line]:
    """Each row with the line on which it starts."""
    reader = csv.reader(text, strict=strict, **dialect)
    while True:
        start = reader.line_num + 1
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = TOO_LARGE if "limit" in str(error) else "a quoted cell is not closed properly"
            if reader.line_num > start:
                cause += f" (it runs on to line {reader.line_num})"
            yield start, BadRow(cause, 'Close the quote, and write "" for one inside it')


def _dialect(source_file: SourceFile) -> dict[str, Any]:
    """Works out the arguments for `csv.reader`."""
    head = _first_lines(source_file)
    separator = _separator(head, source_file)
    dialect: dict[str, Any] = {"delimiter": separator}
    if _has_space_after_separators(head, dialect):
        dialect["skipinitialspace"] = True
    if separator == "\t":
        if "quoted" not in source_file.learned:
            source_file.learned["quoted"] = _quotes_are_csv(source_file, dialect)
        if not source_file.learned["quoted"]:
            source_file.note("its quotes don't follow CSV's rules, so they are read as text.")
            dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _first_lines(source_file: SourceFile) -> list[str]:
    head = []
    size = 0
    with open_text(source_file) as stream:
        for line in lines(stream, source_file):
            head.append(line)
            size += len(line)
            if len(head) == 4 * table.HEAD_ROWS or size > 2**20:
                break
    return head


def _separator(head: list[str], source_file: SourceFile) -> str:
    hint = _HINT.fullmatch(head[0]) if head else None
    if hint:
        return hint[1]
    candidates = SEPARATORS
    if ".tsv" in source_file.path.name.lower():
        candidates = "\t" + SEPARATORS  # the first wins a tie
    names = source_file.wanted or KNOWN_NAMES
    return max(candidates, key=lambda separator: _fit(head, separator, names))


def _has_space_after_separators(head: list[str], dialect: dict[str, Any]) -> bool:
    """Judges by the first row that has several cells."""
    for _, cells in _rows(head, dialect):
        if isinstance(cells, list) and len(cells) > 1:
            first, *others = cells
            return not first.startswith(" ") and all(cell.startswith(" ") for cell in others)
    return False


def _fit(head: list[str], separator: str, names: frozenset[str]) -> _Fit:
    parsed = (cells for _, cells in _rows(head, {"delimiter": separator}, strict=False))
    rows = [cells for cells in parsed if isinstance(cells, list) and not table.is_blank(cells)]
    if not rows:
        return _Fit(0, 0.0)
    known_names = max(table.count_names(row, names) for row in rows[:20])
    width, count = Counter(map(len, rows)).most_common(1)[0]
    # Any separator finds one name, and a width of one.
    return _Fit(
        known_names=known_names if known_names > 1 else 0,
        even_share=count / len(rows) if width > 1 else 0.0,
    )


def _quotes_are_csv(source_file: SourceFile, dialect: dict[str, Any]) -> bool:
    """Whether the whole file can be read with CSV's quoting.

    Many TSV files know no quoting. There, a text that opens with a quote would swallow rows.
    """
    with open_text(source_file) as stream:
        width = 0
        for _, cells in _rows(lines(stream, source_file), dialect):
            if isinstance(cells, BadRow):
                return False
            width = width or len(cells)
            if any("\n" in cell and cell.count("\t") >= max(1, width - 1) for cell in cells):
                return False
    return True
