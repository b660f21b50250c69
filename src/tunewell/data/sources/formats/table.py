"""Finds the header of a CSV file or a spreadsheet, and names each row's cells by it."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tunewell.data.columns import KNOWN_NAMES, columns_override
from tunewell.data.rows import MAX_COLUMNS, TOO_WIDE, BadRow, Record, folded
from tunewell.data.sources.formats import SourceFile
from tunewell.data.sources.formats.text import EMPTY_ROW
from tunewell.errors import Refused, plural, quoted

HEAD_ROWS = 50
Line = tuple[int, list[str] | BadRow]  # a row's number, and its cells or its fault


class _Row(NamedTuple):
    number: int
    cells: list[str]


@dataclass
class _Layout:
    names: list[str]  # of the columns
    header: list[str] | None  # folded, if the table has one
    start: int  # the number of the first row that may be an example


def is_blank(cells: list[str]) -> bool:
    return not any(cell and not cell.isspace() for cell in cells)


def count_names(cells: list[str], names: frozenset[str]) -> int:
    """Counts the column names among a row's cells."""
    return len({folded(cell) for cell in cells if len(cell) < 100} & names)


def is_name(cell: str) -> bool:
    """Whether a cell could be a column's name, and is no sentence."""
    return len(cell) <= 40 and len(cell.split()) <= 3 and not re.search(r"[,;!?]|\.\s*$", cell)


def records(rows: Iterable[Line], source_file: SourceFile) -> Iterator[Record]:
    """Finds the header among the first rows, and yields those below it with their cells named."""
    rest = iter(rows)
    head, filled = _head(rest, source_file)
    readable = [_Row(number, cells) for number, cells in filled if not isinstance(cells, BadRow)]
    if not readable:
        yield from ((number, 0, fault) for number, fault in filled if isinstance(fault, BadRow))
        return
    layout = _layout(readable, filled[0][0], source_file)

    blanks: list[int] = []  # Blank rows are held back, since trailing ones don't count.
    for number, cells in itertools.chain(head, rest):
        if number < layout.start:
            continue
        if isinstance(cells, BadRow):
            record: Record = (number, 0, cells)
        elif not is_blank(cells):
            record = (number, sum(map(len, cells)), _name_cells(cells, layout))
        elif not source_file.is_predicted:
            continue
        elif cells == [""]:  # as pandas writes the empty cell of a lone column
            record = (number, 0, EMPTY_ROW)
        else:
            blanks.append(number)
            continue
        yield from ((blank, 0, EMPTY_ROW) for blank in blanks)
        blanks.clear()
        yield record


def _head(rows: Iterator[Line], source_file: SourceFile) -> tuple[list[Line], list[Line]]:
    """Take the first rows, and return two lists: all of them, and those that are not blank."""
    head = []
    filled = []
    for number, cells in rows:
        head.append((number, cells))
        if not isinstance(cells, BadRow) and len(cells) > MAX_COLUMNS:
            raise Refused(f"{source_file.title}, row {number}: {TOO_WIDE}. Keep those in use.")
        if isinstance(cells, BadRow) or not is_blank(cells):
            filled.append((number, cells))
        if len(filled) == HEAD_ROWS:
            break
    return head, filled


def _layout(head: list[_Row], first_number: int, source_file: SourceFile) -> _Layout:
    """Work out the column names and the first data row from the first rows of a table."""
    if _is_numbered(source_file.wanted):
        return _layout_by_number(head[0], source_file)
    has_one_column = all(is_blank(row.cells[1:]) for row in head)
    if source_file.is_predicted and has_one_column and not _has_lone_header(head, source_file):
        return _Layout(["text"], header=None, start=1)
    header = _find_header(head, source_file)
    if header.number != first_number:
        source_file.note(f"the header is row {header.number}; what stands above it is not read.")
    written = [folded(cell) for cell in header.cells]
    _refuse_repeated_names(written, header.number, source_file)
    names: dict[str, str] = {}
    for number, (name, cell) in enumerate(zip(written, header.cells, strict=True), 1):
        if not name:  # as pandas' index
            names[f"unnamed_{number}"] = ""
        elif name in names:
            names[f"{name}_{number}"] = f"{cell.strip()} {number}"
        else:
            names[name] = cell.strip()
    source_file.spellings |= {name: spelling for name, spelling in names.items() if spelling}
    return _Layout(list(names), header=written, start=header.number + 1)


def _has_lone_header(head: list[_Row], source_file: SourceFile) -> bool:
    """Return whether a table of one column starts with a header rather than a text to predict."""
    first, *others = (row.cells[0].strip() for row in head)
    if folded(first) in KNOWN_NAMES | source_file.wanted | (source_file.trained or frozenset()):
        return True
    if not is_name(first) or not others:
        return False
    is_header = statistics.median(len(text.split()) for text in others) > 2 * len(first.split())
    reading = "the header, and gets no result" if is_header else "a text, and not as the header"
    column = "1" if is_header else first
    source_file.note(
        f"its first row, {quoted(first)}, is read as {reading}. "
        f"If that is wrong, add {columns_override({'text': [column]})}.",
        doubtful=True,
    )
    return is_header


def _layout_by_number(first: _Row, source_file: SourceFile) -> _Layout:
    """Name the columns 1, 2 and so on, and skip the first row if it looks like a header."""
    names = [str(number) for number in range(1, len(first.cells) + 1)]
    if not _reads_as_header(first.cells, source_file.wanted):
        return _Layout(names, header=None, start=1)
    source_file.note(f"row {first.number} holds column names, so it is not an example.")
    return _Layout(names, header=[folded(cell) for cell in first.cells], start=first.number + 1)


def _is_numbered(wanted: frozenset[str]) -> bool:
    """Return whether the job refers to all its columns by number."""
    return bool(wanted) and all(name.isdecimal() for name in wanted)


def _reads_as_header(cells: list[str], wanted: frozenset[str]) -> bool:
    """Whether a row counts up from 0 or 1, or has known names in all the columns in use."""
    for start in (0, 1):
        if cells == [str(start + index) for index in range(len(cells))]:
            return True
    numbers = [int(name) for name in wanted]
    used = [folded(cells[number - 1]) for number in numbers if 0 < number <= len(cells)]
    return bool(used) and all(name in KNOWN_NAMES for name in used)


def _find_header(head: list[_Row], source_file: SourceFile) -> _Row:
    """Return the first row that is as wide as the table, unless another has more known names."""
    usual_width = Counter(_count_filled(row) for row in reversed(head)).most_common(1)[0][0]
    min_width = min(usual_width, max(2, usual_width - 1))  # pandas' index has no name
    first_wide = next(row for row in head if _count_filled(row) >= min_width)

    names, wanted = source_file.likely_names, source_file.wanted
    best_named = max(head[:20], key=lambda row: count_names(row.cells, names))
    # One known name convinces only as a lone first cell: the header of a single column.
    if best_named is head[0] and len(best_named.cells) == 1:
        min_names = 1
    else:
        min_names = min(2, len(wanted) or 2, usual_width)
    count = count_names(best_named.cells, names)
    if count >= min_names and count > count_names(first_wide.cells, names):
        return best_named
    return first_wide


def _count_filled(row: _Row) -> int:
    return sum(1 for cell in row.cells if cell.strip())


def _refuse_repeated_names(names: list[str], number: int, source_file: SourceFile) -> None:
    for name, count in Counter(names).items():
        if count > 1 and name in source_file.wanted:
            raise Refused(
                f"{source_file.title}, row {number}: {count} columns are named {quoted(name)}. "
                "Rename all but one, or give data.columns by number."
            )


def _name_cells(cells: list[str], layout: _Layout) -> dict[str, str] | BadRow:
    """Map the column names to a row's cells. A surplus cell or a repeated header is a `BadRow`."""
    names = layout.names
    header = layout.header
    if len(cells) > len(names) and not is_blank(cells[len(names) :]):
        return BadRow(
            f"the row has {len(cells)} cells, but the table has {plural(len(names), 'column')}",
            "Put quotes around a text that holds the separator",
        )
    # Files that were joined end to end repeat the header, each with its byte-order mark.
    may_repeat = header and len(header) > 1 and len(cells[0]) < 100
    if may_repeat and [folded(cell.lstrip("\ufeff")) for cell in cells[: len(names)]] == header:
        return BadRow("the row repeats the header", "Remove it")
    padded = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
    return {name: cell for name, cell in padded if cell or not name.startswith("unnamed_")}
