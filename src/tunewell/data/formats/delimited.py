"""CSV and TSV, with whichever separator the file uses."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.formats import SourceFile, table
from tunewell.data.formats.text import lines, open_text
from tunewell.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Chunk, chunked, folded

SEPARATORS = ",\t;|"
_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's first line


def read(source_file: SourceFile) -> Iterator[Chunk]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    dialect = _dialect(source_file)
    with open_text(source_file) as stream:
        text = lines(stream, source_file)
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
            reach = f" (it runs on to line {reader.line_num})" if reader.line_num > start else ""
            cause = TOO_LARGE if "limit" in str(error) else "a quoted cell is not closed properly"
            yield start, BadRow(cause + reach, 'Close the quote, and write "" for one inside it')


def _dialect(source_file: SourceFile) -> dict[str, Any]:
    with open_text(source_file) as stream:
        head, size = [], 0
        for line in lines(stream, source_file):
            head.append(line)
            size += len(line)
            if len(head) == 4 * table.HEAD_ROWS or size > 2**20:
                break
    if head and (hint := _HINT.fullmatch(head[0])):
        separator = hint[1]
    else:
        order = "\t" + SEPARATORS if ".tsv" in source_file.path.name.lower() else SEPARATORS
        separator = max(order, key=lambda s: _fit(head, s, source_file.wanted or KNOWN_NAMES))
    dialect: dict[str, Any] = {"delimiter": separator}
    rows = [cells for _, cells in _rows(head, dialect) if isinstance(cells, list) and cells[1:]]
    if rows and all(cell[:1] == " " for cell in rows[0][1:]) and rows[0][0][:1] != " ":
        dialect["skipinitialspace"] = True
    if separator == "\t" and "quoted" not in source_file.learned:
        source_file.learned["quoted"] = _quotes_are_csv(source_file, dialect)
    if separator == "\t" and not source_file.learned["quoted"]:
        source_file.note("its quotes don't follow CSV's rules, so they are read as text.")
        dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _fit(head: list[str], separator: str, names: frozenset[str]) -> tuple[int, float]:
    """How well a separator explains the first rows: by the names it finds, then by even widths."""
    parsed = (cells for _, cells in _rows(head, {"delimiter": separator}, strict=False))
    rows = [cells for cells in parsed if isinstance(cells, list) and not table.is_blank(cells)]
    if not rows:
        return 0, 0.0
    named = max(len({folded(c) for c in row if len(c) < 100} & names) for row in rows[:20])
    width, count = Counter(map(len, rows)).most_common(1)[0]
    return named if named > 1 else 0, count / len(rows) if width > 1 else 0.0


def _quotes_are_csv(source_file: SourceFile, dialect: dict[str, Any]) -> bool:
    """Many TSV files know no quoting. There, a text that opens with a quote would swallow rows."""
    with open_text(source_file) as stream:
        width = 0
        for _, cells in _rows(lines(stream, source_file), dialect):
            if isinstance(cells, BadRow):
                return False
            width = width or len(cells)
            if any("\n" in cell and cell.count("\t") >= max(1, width - 1) for cell in cells):
                return False
    return True
