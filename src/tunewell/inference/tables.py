"""Writes the input's columns, and then the predictions, to a file of the user's choice."""

import csv
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tunewell.console import say, short_path
from tunewell.data.columns import names_in
from tunewell.data.labels.label_cells import numbers_of
from tunewell.data.media.kinds import as_text
from tunewell.data.rows import Number, folded
from tunewell.data.sources.stream import Rows
from tunewell.errors import Failed, Refused, plural, quoted
from tunewell.inference.new_rows import NewRows
from tunewell.runs import outputs

Columns = dict[str, list[Any]]  # some rows, by the name of the column in the output
EXCEL_ROWS, EXCEL_CHARACTERS = 2**20, 32_767
_FORMULA = re.compile(r"\s*[=+\-@]")  # how a spreadsheet's formula may begin


@dataclass
class _Table:
    names: list[str]
    chunks: Callable[[], Iterator[Columns]]  # Each call reads the rows anew.

    def rows(self) -> Iterator[tuple[Any, ...]]:
        for chunk in self.chunks():
            yield from zip(*chunk.values(), strict=True)


def require_writable(file: Path, inputs: Iterable[Rows], option: str = "--to") -> None:
    """Refuse an output file of unknown format, in no folder, or that must not be overwritten.

    Call this before loading a model. Messages name the command line's `option`.
    """
    if file.suffix.lower() not in WRITERS:
        raise Refused(
            f"{option}: the ending {quoted(file.suffix)} is not one that tunewell writes. "
            f"Use one of {', '.join(WRITERS)}."
        )
    if not file.absolute().parent.is_dir() or file.is_dir():
        raise Refused(f"{option}: {file} is not a file in a folder that exists. Check the path.")
    if file.exists() and any(file.samefile(path) for rows in inputs for path, _ in rows.files):
        raise Refused(f"{option}: {file} is the input, which would be lost. Name another file.")
    outputs.require_replaceable(file, option)


def write_records(file: Path, records: list[dict[str, Any]]) -> None:
    """Write a list of dicts, such as a model's mistakes, as a table in the file's format."""
    names = list(dict.fromkeys(name for record in records for name in record)) or [
        "file",
        "line",
        "text",
    ]
    columns = {name: [record.get(name) for record in records] for name in names}
    with outputs.written(file) as temporary:
        WRITERS[file.suffix.lower()](temporary, _Table(names, lambda: iter([columns])))
    say(f"Wrote {plural(len(records), 'row')} to {short_path(file)}")


def write(file: Path, results: Iterable[dict[str, Any]], new: NewRows) -> int:
    """Write the input rows with their predictions to a file, and return the number of rows.

    The file's ending decides the format. It is written whole or not at all.
    """
    try:
        with tempfile.TemporaryFile("w+", encoding="utf-8", dir=file.absolute().parent) as held:
            keys: dict[str, None] = {}
            count = 0
            for result in results:
                held.write(json.dumps(result, default=as_text) + "\n")
                keys |= dict.fromkeys(result)
                count += 1
            table = _join(new, held, sorted(keys, key=lambda key: key == "error"))
            with outputs.written(file) as temporary:
                WRITERS[file.suffix.lower()](temporary, table)
    except OSError as error:
        cause = error.strerror or str(error)
        raise Failed(
            f"{file} can't be written: {cause}. Free some space, or name another."
        ) from None
    return count


def _join(new: NewRows, held: IO[str], keys: list[str]) -> _Table:
    """Build a table of the input's columns and the predictions, which `held` has as JSON lines."""
    # With the same columns in use, the readers find the same header and rows as before.
    rows, wanted = new.rows, names_in(new.job.data.columns.roles())
    inputs = {
        name: f"input_{spelling}" if folded(spelling) in keys else spelling
        for name, spelling in rows.column_names(wanted).items()
    }

    def chunks() -> Iterator[Columns]:
        held.seek(0)
        for chunk in rows.chunks(wanted, every_column=True):
            results = [json.loads(held.readline()) for _ in range(len(chunk))]
            columns = {title: chunk.named_cells(name) for name, title in inputs.items()}
            yield columns | {key: [result.get(key) for result in results] for key in keys}

    return _Table([*inputs.values(), *keys], chunks)


def _flat(cell: Any) -> Any:
    """Convert a value to a scalar cell: lists and dicts become JSON, and NaN and infinity None."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=as_text)
    if isinstance(cell, float) and not math.isfinite(cell):
        return None
    if isinstance(cell, str):
        return cell.encode(errors="backslashreplace").decode()
    return cell if cell is None or isinstance(cell, int | float) else as_text(cell)


def _write_delimited(file: Path, table: _Table, separator: str) -> None:
    # Without the byte-order mark, Excel would take it for Windows-1252.
    with file.open("w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.writer(stream, delimiter=separator)
        writer.writerow(map(_csv_cell, table.names))
        writer.writerows(map(_csv_cell, row) for row in table.rows())


def _csv_cell(cell: Any) -> Any:
    """Convert a value to a CSV cell.

    CSV has no types, so a text that a spreadsheet would run as a formula gets an apostrophe in
    front.
    """
    if isinstance(cell, Number):
        return cell.spelling
    cell = _flat(cell)
    if isinstance(cell, str) and _FORMULA.match(cell):
        return cell if isinstance(numbers_of([cell])[0], float) else f"'{cell}"
    return cell


def _write_workbook(file: Path, table: _Table) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def typed(value: Any, number: int) -> Any:
        if number > EXCEL_ROWS or (isinstance(value, str) and len(value) > EXCEL_CHARACTERS):
            raise Refused(f"--to: row {number:,} is more than Excel can hold. Write .csv instead.")
        if not isinstance(value, str):
            return float(value) if isinstance(value, Number) else value
        escaped = ILLEGAL_CHARACTERS_RE.sub(lambda match: f"_x{ord(match[0]):04X}_", value)
        cell = openpyxl.cell.WriteOnlyCell(sheet, escaped)
        cell.data_type = "s"  # A text must never become a formula.
        return cell

    try:
        sheet.append([typed(name, 1) for name in table.names])
        for number, row in enumerate(table.rows(), 2):
            sheet.append([typed(_flat(cell), number) for cell in row])
    finally:
        book.save(file)  # Saving also removes openpyxl's own temporary file.


def _write_parquet(file: Path, table: _Table) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    fields = {name: pa.field(name, pa.null()) for name in table.names}
    mixed = set()  # the columns that have no one type, and become text
    for chunk in table.chunks():
        for name, cells in chunk.items():
            try:
                both = [pa.schema([fields[name]]), pa.schema([(name, pa.array(cells).type)])]
                fields[name] = pa.unify_schemas(both, promote_options="permissive")[0]
                if "struct<>" in str(fields[name].type):  # Parquet can't hold an empty struct.
                    mixed.add(name)
            except (pa.ArrowException, OverflowError, UnicodeError):
                mixed.add(name)
    schema = pa.schema([(n, pa.string()) if n in mixed else field for n, field in fields.items()])
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for chunk in table.chunks():
            for name in mixed:
                chunk[name] = [None if cell is None else str(_flat(cell)) for cell in chunk[name]]
            writer.write_table(pa.table(chunk, schema))


def _write_json_lines(file: Path, table: _Table) -> None:
    with file.open("w", encoding="utf-8") as stream:
        for row in table.rows():
            cells = [_flat(cell) if isinstance(cell, float) else cell for cell in row]
            stream.write(
                json.dumps(dict(zip(table.names, cells, strict=True)), default=as_text) + "\n"
            )


WRITERS: dict[str, Callable[[Path, _Table], None]] = {
    ".csv": lambda file, table: _write_delimited(file, table, ","),
    ".tsv": lambda file, table: _write_delimited(file, table, "\t"),
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
}
