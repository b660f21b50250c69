"""CSV and TSV, with whichever separator the file uses."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Chunk, Remark
from tunewell.data.sources.formats import SourceFile, table
from tunewell.data.sources.formats.text import lines, open_text
from tunewell.errors import plural

SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's first line


class _Fit(NamedTuple):
    """How well a separator explains the first rows. Greater is better."""

    known_names: int  # the most column names found in one row
    even_share: float  # the share of rows that have the usual width


def read(source_file: SourceFile) -> Iterator[Chunk]:
    """Reads a table, after working out its separator and its quoting."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    dialect = _dialect(source_file)
    with open_text(source_file) as stream:
        text = lines(stream, source_file)
        # Excel's hint becomes an empty line, so that the other lines keep their numbers.
        first = ["\n" if _HINT.fullmatch(line) else line for line in itertools.islice(text, 1)]
        rows = _noting_stray_quotes(
            _rows(itertools.chain(first, text), dialect), dialect, source_file
        )
        yield from source_file.chunks("line", table.records(rows, source_file))


def _rows(
    text: Iterable[str], dialect: dict[str, Any], strict: bool = True
) -> Iterator[table.Line]:
    """Yield each CSV row with the number of the line on which it starts.

    A line with an unclosed quote becomes a `BadRow`, and parsing resumes on the next line.
    """
    remaining = _Lines(text)
    reader = csv.reader(remaining, strict=strict, **dialect)
    start = 1
    while True:
        remaining.taken.clear()
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = TOO_LARGE if "limit" in str(error) else "a quoted cell is not closed properly"
            if len(remaining.taken) > 1:
                cause += f" (it runs on to line {start + len(remaining.taken) - 1})"
            remaining.put_back_all_but_first()
            yield start, BadRow(cause, 'Close the quote, and write "" for one inside it')
        start += len(remaining.taken)


class _Lines:
    """An iterator of lines for `csv.reader` that can replay the lines of a broken row."""

    def __init__(self, text: Iterable[str]) -> None:
        self._text = iter(text)
        self._again: deque[str] = deque()
        self.taken: list[str] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else next(self._text)
        self.taken.append(line)
        return line

    def put_back_all_but_first(self) -> None:
        self._again.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def _noting_stray_quotes(
    rows: Iterable[table.Line], dialect: dict[str, Any], source_file: SourceFile
) -> Iterator[table.Line]:
    """Pass the rows through, and record a remark for each cell that seems to contain rows.

    Two stray quotes make valid CSV, in which all rows between them become a single cell.
    """
    for number, cells in rows:
        for column, cell in enumerate(() if isinstance(cells, BadRow) else cells):
            if "\n" in cell and _holds_rows(cell, column, cells, dialect["delimiter"]):
                count = cell.count("\n")
                remark = Remark(
                    "a quoted cell has swallowed what looks like further rows",
                    'If its opening quote is part of the text, write it as """',
                    (f"{plural(count, 'row')}, up to line {number + count}",),
                )
                source_file.remarks.append((number, remark))
        yield number, cells


def _holds_rows(cell: str, column: int, row: Any, separator: str) -> bool:
    """Return whether a cell with several lines looks like rows that a stray quote has joined.

    The sign is that each line break has as many separators around it as one between rows would.
    """
    lines = cell.splitlines()
    before = column
    after = len(row) - column - 1
    if not before and not after:
        return False
    fitting = 0
    for line, following in itertools.pairwise(lines):
        ends = line.split(separator)[1:]
        starts = following.split(separator)[:-1]
        if len(ends) >= after and len(starts) >= before:
            # In prose, a space follows the comma, and a line doesn't end with one.
            joints = ends[len(ends) - after :] + following.split(separator)[1 : before + 1]
            fitting += all(part[:1].strip() for part in joints[-1:] + joints[:1])
    return fitting >= 0.8 * (len(lines) - 1) > 0


def _dialect(source_file: SourceFile) -> dict[str, Any]:
    """Infer a file's separator and quoting, and return them as arguments for `csv.reader`."""
    head = _first_lines(source_file)
    separator = _separator(head, source_file)
    if source_file.is_predicted and _has_one_column(head, separator, source_file):
        separator = _NO_SEPARATOR
    dialect: dict[str, Any] = {"delimiter": separator}
    if _has_space_after_separators(head, dialect):
        dialect["skipinitialspace"] = True
    if separator in ("\t", _NO_SEPARATOR):
        key = f"is quoted at {separator}"
        if key not in source_file.learned:
            source_file.learned[key] = _quotes_are_csv(source_file, dialect)
        if not source_file.learned[key]:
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
    """Return the separator that Excel's `sep=` line names, or else the one that fits best."""
    hint = _HINT.fullmatch(head[0]) if head else None
    if hint:
        return hint[1]
    candidates = SEPARATORS
    if ".tsv" in source_file.path.name.lower():
        candidates = "\t" + SEPARATORS  # the first wins a tie
    return max(candidates, key=lambda separator: _fit(head, separator, source_file.likely_names))


def _has_one_column(head: list[str], separator: str, source_file: SourceFile) -> bool:
    """Whether each line is one text, in which a comma separates nothing."""
    names = source_file.likely_names | KNOWN_NAMES
    dialect = {"delimiter": separator}
    rows = [cells for _, cells in _rows(head, dialect, strict=False) if isinstance(cells, list)]
    first = next((cells for cells in rows if not table.is_blank(cells)), [])
    fit = _fit(head, separator, names)
    if len(source_file.wanted) > 1 or fit.known_names:
        return False
    if _has_space_after_separators(head, dialect) and not all(map(table.is_name, first)):
        return True  # a sentence
    if table.count_names(first, names):
        return len(first) == 1
    return fit.even_share < 0.8


def _has_space_after_separators(head: list[str], dialect: dict[str, Any]) -> bool:
    """Return whether a space follows every separator in the first row that has several cells."""
    for _, cells in _rows(head, dialect):
        if isinstance(cells, list) and len(cells) > 1:
            first, *others = cells
            return not first.startswith(" ") and all(cell.startswith(" ") for cell in others)
    return False


def _fit(head: list[str], separator: str, names: frozenset[str]) -> _Fit:
    """Score a separator by the column names that it reveals and by how even the rows become."""
    parsed = (cells for _, cells in _rows(head, {"delimiter": separator}, strict=False))
    rows = [cells for cells in parsed if isinstance(cells, list) and not table.is_blank(cells)]
    rows = [cells[:MAX_COLUMNS] for cells in rows]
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
