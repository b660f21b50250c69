"""Excel workbooks. A cell is read as the text that the sheet shows."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from tunewell.data.formats import Reading, table
from tunewell.data.rows import Chunk, as_text, chunked, folded
from tunewell.errors import Refused, first_line, listed, quoted

MOST_UNPACKED_BYTES = 2 * 2**30
MOST_PACKING_RATIO = 200  # sheets of real text pack about tenfold
MOST_ROWS = 2**20  # Excel's own


def read(reading: Reading) -> Iterator[Chunk]:
    return chunked(reading.title, "row", table.records(_rows(reading), reading))


def _rows(reading: Reading) -> Iterator[table.Line]:
    try:
        _refuse_bombs(reading)
        with reading.path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet = _sheet(book, reading)
            stated = sheet.max_row or MOST_ROWS
            sheet.reset_dimensions()  # some writers state too small a range
            for number, cells in enumerate(sheet.iter_rows(), 1):
                if number > MOST_ROWS:
                    raise Refused(f"{reading.title} has more rows than Excel allows. Use CSV.")
                reading.share_read = min(1.0, number / stated)
                yield number, [_shown(cell) for cell in cells]
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, TypeError) as error:
        raise Refused(
            f"{reading.title} can't be read as a workbook ({first_line(error)}). "
            "Save it again as xlsx, without a password, or as CSV."
        ) from None


def _refuse_bombs(reading: Reading) -> None:
    # zipfile never yields more than a part's stated size, so the stated sizes can be trusted.
    with zipfile.ZipFile(reading.path) as archive:
        unpacked = sum(part.file_size for part in archive.infolist())
    allowed = min(MOST_UNPACKED_BYTES, 2**24 + MOST_PACKING_RATIO * reading.path.stat().st_size)
    if unpacked > allowed:
        raise Refused(
            f"{reading.title} would unpack to {unpacked / 2**20:,.0f} MiB, over the limit of 2 GiB "
            f"or {MOST_PACKING_RATIO} times its size. If the data is real, save it as CSV."
        )


def _sheet(book: Any, reading: Reading) -> Any:
    sheets = book.worksheets
    if reading.sheet is not None:
        by_number = {str(number): sheet for number, sheet in enumerate(sheets, 1)}
        known = by_number | {folded(sheet.title): sheet for sheet in sheets}
        if folded(reading.sheet) not in known:
            raise Refused(
                f"{reading.title} has no sheet {quoted(reading.sheet)}. "
                f"Choose one of {listed(sheet.title for sheet in sheets)}."
            )
        return known[folded(reading.sheet)]
    tables = [sheet for sheet in sheets if sheet.sheet_state == "visible" and _holds_table(sheet)]
    if len(tables) > 1:
        raise Refused(
            f"{reading.title} has tables on the sheets {listed(s.title for s in tables)}. "
            f"Choose one with the source's sheet key, as in data.train.sheet={tables[0].title}."
        )
    sheet = (tables or sheets)[0]
    if len(sheets) > 1:
        reading.note(f"read the sheet {quoted(sheet.title)}.")
    return sheet


def _holds_table(sheet: Any) -> bool:
    rows = sheet.iter_rows(max_row=table.HEAD_ROWS, values_only=True)
    return sum(sum(cell is not None for cell in row) > 1 for row in rows) > 1


def _shown(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":  # #N/A and its kind stand for a missing value
        return ""
    if isinstance(value, str):
        return str(unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float) and (
        digits := re.fullmatch(r"(0+)(\.0+)?", cell.number_format)
    ):
        decimals = len(digits[2] or ".") - 1
        return f"{value:0{len(digits[0])}.{decimals}f}"
    return str(value) if isinstance(value, datetime.timedelta) else as_text(value, "cell")
