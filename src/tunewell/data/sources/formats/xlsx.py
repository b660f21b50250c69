"""Excel workbooks. A cell is read as the text that the sheet shows."""

import datetime
import itertools
import operator
import re
import shlex
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.escape import unescape

from tunewell.data.rows import Chunk, as_text, folded
from tunewell.data.sources.formats import SourceFile, table
from tunewell.errors import Refused, first_line, listed, quoted

MAX_UNPACKED_BYTES = 2 * 2**30
MAX_PACKING_RATIO = 200  # sheets of real text pack about tenfold
MAX_ROWS = 2**20  # Excel's own


def read(source_file: SourceFile) -> Iterator[Chunk]:
    return source_file.chunks("row", table.records(_rows(source_file), source_file))


def _rows(source_file: SourceFile) -> Iterator[table.Line]:
    """Yield the number and the cell texts of each row in the chosen sheet."""
    try:
        _refuse_bombs(source_file)
        with source_file.path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet = _choose_sheet(book, source_file)
            stated = sheet.max_row or MAX_ROWS
            sheet.reset_dimensions()  # some writers state too small a range
            for number, cells in enumerate(sheet.iter_rows(), 1):
                if number > MAX_ROWS:
                    raise Refused(f"{source_file.title} has more rows than Excel allows. Use CSV.")
                source_file.share_read = min(1.0, number / stated)
                yield number, [_cell_text(cell) for cell in _without_padding(cells)]
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, TypeError) as error:
        raise Refused(
            f"{source_file.title} can't be read as a workbook ({first_line(error)}). "
            "Save it again as xlsx, without a password, or as CSV."
        ) from None


def _without_padding(cells: tuple[Any, ...]) -> tuple[Any, ...]:
    """Drop the empty cells at the end of a row.

    openpyxl pads a row up to its last cell, which may be a formatted one in column XFD.
    """
    if not cells or cells[-1].value is not None:
        return cells
    stored = itertools.compress(cells, map(operator.is_not, cells, itertools.repeat(EMPTY_CELL)))
    width = max((cell.column for cell in stored if cell.value is not None), default=0)
    return cells[:width]


def _refuse_bombs(source_file: SourceFile) -> None:
    """Refuse a workbook that would unpack to an implausible size, as a zip bomb does."""
    # zipfile never yields more than a part's stated size, so the stated sizes can be trusted.
    with zipfile.ZipFile(source_file.path) as archive:
        unpacked = sum(part.file_size for part in archive.infolist())
    allowed = min(MAX_UNPACKED_BYTES, 2**24 + MAX_PACKING_RATIO * source_file.path.stat().st_size)
    if unpacked > allowed:
        raise Refused(
            f"{source_file.title} would unpack to {unpacked / 2**20:,.0f} MiB, over the limit of "
            f"2 GiB or {MAX_PACKING_RATIO} times its size. If the data is real, save it as CSV."
        )


def _choose_sheet(book: Any, source_file: SourceFile) -> Any:
    """Return the sheet that the job names, or else the only visible sheet with a table.

    If no sheet has a table, the first is taken. If several have one, the file is refused.
    """
    sheets = book.worksheets
    if source_file.sheet is not None:
        by_number = {str(number): sheet for number, sheet in enumerate(sheets, 1)}
        known = by_number | {folded(sheet.title): sheet for sheet in sheets}
        if folded(source_file.sheet) not in known:
            raise Refused(
                f"{source_file.title} has no sheet {quoted(source_file.sheet)}. "
                f"Choose one of {listed(sheet.title for sheet in sheets)}."
            )
        return known[folded(source_file.sheet)]
    tables = [sheet for sheet in sheets if sheet.sheet_state == "visible" and _holds_table(sheet)]
    if len(tables) > 1:
        raise Refused(
            f"{source_file.title} has tables on the sheets {listed(s.title for s in tables)}. "
            "Choose one with the source's sheet key, as in "
            f"{shlex.quote('data.train.sheet=' + tables[0].title)}."
        )
    sheet = (tables or sheets)[0]
    if len(sheets) > 1:
        source_file.note(f"read the sheet {quoted(sheet.title)}.")
    return sheet


def _holds_table(sheet: Any) -> bool:
    """Whether at least two of the first rows have two cells or more."""
    rows = sheet.iter_rows(max_row=table.HEAD_ROWS, values_only=True)
    wide_rows = [row for row in rows if len(row) - row.count(None) > 1]
    return len(wide_rows) > 1


def _cell_text(cell: Any) -> str:
    """Return a cell's value as text, close to how Excel displays it."""
    value = cell.value
    if cell.data_type == "e":  # #N/A and its kind stand for a missing value
        return ""
    if isinstance(value, str):
        return str(unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, datetime.timedelta):
        return str(value)
    if isinstance(value, int | float) and re.fullmatch(r"0+(\.0+)?", cell.number_format):
        width = len(cell.number_format)  # a format such as 000 or 0.00
        decimals = len(cell.number_format.partition(".")[2])
        return f"{value:0{width}.{decimals}f}"
    return as_text(value, "cell")
