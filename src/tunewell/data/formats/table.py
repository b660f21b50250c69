"""What CSV files and spreadsheets share: finding the header, and naming a row's cells by it."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.formats import SourceFile
from tunewell.data.rows import BadRow, Record, folded
from tunewell.errors import Refused, quoted

HEAD_ROWS = 50
Line = tuple[int, list[str] | BadRow]  # a row's number, and its cells or its fault


def is_blank(cells: list[str]) -> bool:
    return not any(cell and not cell.isspace() for cell in cells)


def records(rows: Iterable[Line], source_file: SourceFile) -> Iterator[Record]:
    filled = (row for row in rows if isinstance(row[1], BadRow) or not is_blank(row[1]))
    head = list(itertools.islice(filled, HEAD_ROWS))
    readable = [(number, cells) for number, cells in head if not isinstance(cells, BadRow)]
    if not readable:
        yield from ((number, 0, fault) for number, fault in head if isinstance(fault, BadRow))
        return
    header: list[str] | None = None
    if _is_numbered(source_file.wanted):
        first, cells = readable[0]
        names = [str(number) for number in range(1, len(cells) + 1)]
        if _reads_as_header(cells, source_file.wanted):
            header = [folded(cell) for cell in cells]
            source_file.note(f"row {first} holds column names, so it is no example.")
        start = first + (header is not None)
    else:
        first, cells = _header(readable, source_file.wanted)
        names = header = [folded(cell) for cell in cells]
        _refuse_twins(names, first, source_file)
        if first != head[0][0]:
            source_file.note(f"the header is row {first}; what stands above it is not read.")
        start = first + 1
    for number, row in itertools.chain(head, filled):
        if number >= start:
            size = 0 if isinstance(row, BadRow) else sum(map(len, row))
            yield number, size, row if isinstance(row, BadRow) else _named(row, names, header)


def _is_numbered(wanted: frozenset[str]) -> bool:
    return bool(wanted) and all(name.isdecimal() for name in wanted)


def _reads_as_header(cells: list[str], wanted: frozenset[str]) -> bool:
    counted = [[str(n + start) for n in range(len(cells))] for start in (0, 1)]
    used = [folded(cells[int(n) - 1]) for n in wanted if 0 < int(n) <= len(cells)]
    return cells in counted or (bool(used) and all(name in KNOWN_NAMES for name in used))


def _header(head: list[tuple[int, list[str]]], wanted: frozenset[str]) -> tuple[int, list[str]]:
    """The first row that is as wide as the table, unless a later one names the columns better."""

    def filled(cells: list[str]) -> int:
        return sum(bool(cell.strip()) for cell in cells)

    def named(cells: list[str]) -> int:
        return len({folded(cell) for cell in cells if len(cell) < 100} & (wanted or KNOWN_NAMES))

    usual = Counter(filled(cells) for _, cells in reversed(head)).most_common(1)[0][0]
    wide = next(row for row in head if filled(row[1]) >= min(usual, max(2, usual - 1)))
    best = max(head[:20], key=lambda row: named(row[1]))
    # One known name convinces only as a lone first cell: the header of a single column.
    convincing = 1 if best is head[0] and len(best[1]) == 1 else min(2, len(wanted) or 2, usual)
    return best if named(best[1]) >= convincing and named(best[1]) > named(wide[1]) else wide


def _refuse_twins(names: list[str], number: int, source_file: SourceFile) -> None:
    for name, count in Counter(names).items():
        if count > 1 and name in source_file.wanted:
            raise Refused(
                f"{source_file.title}, row {number}: {count} columns are named {quoted(name)}. "
                "Rename all but one, or give data.columns by number."
            )


def _named(cells: list[str], names: list[str], header: list[str] | None) -> dict[str, str] | BadRow:
    if len(cells) > len(names) and not is_blank(cells[len(names) :]):
        return BadRow(
            f"the row has {len(cells)} cells, but the table has {len(names)} columns",
            "Put quotes around a text that holds the separator",
        )
    repeats = header and len(header) > 1 and len(cells[0]) < 100
    if repeats and [folded(cell.lstrip("\ufeff")) for cell in cells[: len(names)]] == header:
        return BadRow("the row repeats the header", "Remove it")
    padded = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
    return {name: cell for name, cell in padded if name}  # pandas' index has no name
