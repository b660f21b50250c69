"""What CSV files and spreadsheets share: finding the header, and naming a row's cells by it."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.formats import SourceFile
from tunewell.data.rows import BadRow, Record, folded
from tunewell.errors import Refused, quoted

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


def records(rows: Iterable[Line], source_file: SourceFile) -> Iterator[Record]:
    """Finds the header among the first rows, and yields those below it with their cells named."""
    filled = (
        (number, cells)
        for number, cells in rows
        if isinstance(cells, BadRow) or not is_blank(cells)
    )
    head = list(itertools.islice(filled, HEAD_ROWS))
    readable = [_Row(number, cells) for number, cells in head if not isinstance(cells, BadRow)]
    if not readable:
        yield from ((number, 0, fault) for number, fault in head if isinstance(fault, BadRow))
        return

    if _is_numbered(source_file.wanted):
        layout = _layout_by_number(readable[0], source_file)
    else:
        header = _find_header(readable, source_file.wanted)
        names = [folded(cell) for cell in header.cells]
        _refuse_repeated_names(names, header.number, source_file)
        first_number, _ = head[0]
        if header.number != first_number:
            source_file.note(
                f"the header is row {header.number}; what stands above it is not read."
            )
        layout = _Layout(names, header=names, start=header.number + 1)

    for number, cells in itertools.chain(head, filled):
        if number < layout.start:
            continue
        if isinstance(cells, BadRow):
            yield number, 0, cells
        else:
            yield number, sum(map(len, cells)), _name_cells(cells, layout.names, layout.header)


def _layout_by_number(first: _Row, source_file: SourceFile) -> _Layout:
    """Names the columns 1, 2 and so on. The table may have a header all the same."""
    names = [str(number) for number in range(1, len(first.cells) + 1)]
    if not _reads_as_header(first.cells, source_file.wanted):
        return _Layout(names, header=None, start=first.number)
    source_file.note(f"row {first.number} holds column names, so it is no example.")
    return _Layout(names, header=[folded(cell) for cell in first.cells], start=first.number + 1)


def _is_numbered(wanted: frozenset[str]) -> bool:
    return bool(wanted) and all(name.isdecimal() for name in wanted)


def _reads_as_header(cells: list[str], wanted: frozenset[str]) -> bool:
    """Whether a row counts up from 0 or 1, or has known names in all the columns in use."""
    for start in (0, 1):
        if cells == [str(start + index) for index in range(len(cells))]:
            return True
    numbers = [int(name) for name in wanted]
    used = [folded(cells[number - 1]) for number in numbers if 0 < number <= len(cells)]
    return bool(used) and all(name in KNOWN_NAMES for name in used)


def _find_header(head: list[_Row], wanted: frozenset[str]) -> _Row:
    """Picks the first row as wide as the table, unless another names the columns better."""
    usual_width = Counter(_count_filled(row) for row in reversed(head)).most_common(1)[0][0]
    min_width = min(usual_width, max(2, usual_width - 1))  # pandas' index has no name
    first_wide = next(row for row in head if _count_filled(row) >= min_width)

    names = wanted or KNOWN_NAMES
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


def _name_cells(
    cells: list[str], names: list[str], header: list[str] | None
) -> dict[str, str] | BadRow:
    if len(cells) > len(names) and not is_blank(cells[len(names) :]):
        return BadRow(
            f"the row has {len(cells)} cells, but the table has {len(names)} columns",
            "Put quotes around a text that holds the separator",
        )
    # Files that were joined end to end repeat the header, each with its byte-order mark.
    may_repeat = header and len(header) > 1 and len(cells[0]) < 100
    if may_repeat and [folded(cell.lstrip("\ufeff")) for cell in cells[: len(names)]] == header:
        return BadRow("the row repeats the header", "Remove it")
    padded = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
    return {name: cell for name, cell in padded if name}  # pandas' index has no name
