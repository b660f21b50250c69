"""Rows given from Python are written to a file, so that the run can be resumed without them."""

import base64
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tunewell.data.media import kinds
from tunewell.errors import Refused
from tunewell.job.schema import SOURCES, Source


def is_rows(value: Any) -> bool:
    """Return whether a data source is given as rows in memory, rather than as paths."""
    if isinstance(value, list | tuple):
        return not value or not all(map(_says_where, value))
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping | Source)


def _says_where(item: Any) -> bool:
    """Return whether an item is a path or one source of a mixture, rather than a row."""
    if isinstance(item, Mapping):
        return "path" in item and item.keys() <= Source.model_fields.keys()
    return isinstance(item, str | os.PathLike | Source)


def spool_sources(data: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Write in-memory rows to files, and return a job's `data` section with those in place.

    This includes the rows of any source within a mixture.
    """

    def spooled(value: Any, stem: str, title: str) -> Any:
        if is_rows(value):
            return spool(value, folder, stem, title, is_kept=True)
        if isinstance(value, list | tuple):
            return [spooled(v, f"{stem}_{n}", f"{title}.{n}") for n, v in enumerate(value, 1)]
        if isinstance(value, Mapping) and is_rows(value.get("path")):
            source = spool(value["path"], folder, stem, title, is_kept=True)
            try:
                return Source.model_validate({**value, "path": source.path}).titled(title)
            except ValueError:  # Validating the job will report the error.
                return {**value, "path": source.path}
        return value

    return {k: spooled(v, k, f"data.{k}") if k in SOURCES else v for k, v in data.items()}


def spool(rows: Any, folder: Path, stem: str, title: str, *, is_kept: bool = False) -> Source:
    """Write rows to a file, and return that as a source.

    Args:
        rows: Dicts, a DataFrame of pandas or polars, or a `datasets.Dataset`.
        folder: Where the file goes.
        stem: Its name, without an ending.
        title: What messages call the rows.
        is_kept: Whether the file goes into a run's folder.
    """
    if hasattr(rows, "features") and hasattr(rows, "data"):  # a datasets.Dataset
        path = folder / f"{stem}.arrow"
        _write_arrow(rows, path)
    else:
        path = folder / f"{stem}.jsonl"
        if hasattr(rows, "itertuples"):
            rows = _pandas_rows(rows)
        elif hasattr(rows, "to_pylist"):  # an Arrow table
            rows = rows.to_pylist()
        elif hasattr(rows, "iter_rows"):  # polars
            rows = rows.iter_rows(named=True)
        _write_json_lines(rows, path, title, is_kept)
    return Source.model_validate({"path": str(path)}).titled(title)


def _pandas_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """Yield a DataFrame's rows as dicts. An Arrow table would refuse a column of mixed types."""
    names = [str(name) for name in frame.columns]
    cells = frame.astype(object).where(frame.notna(), None)
    for row in cells.itertuples(index=False):
        yield dict(zip(names, row, strict=True))


def _write_arrow(dataset: Any, path: Path) -> None:
    """Write a `datasets.Dataset` to an Arrow stream, with the features in its schema."""
    import pyarrow as pa

    schema = dataset.features.arrow_schema
    with pa.ipc.new_stream(str(path), schema) as writer:
        for table in dataset.with_format("arrow").iter(batch_size=1024):
            writer.write_table(table.cast(schema))


def _write_json_lines(rows: Iterable[Any], path: Path, title: str, is_kept: bool) -> None:
    """Write dicts as JSON Lines. If the file `is_kept`, paths of media are made absolute."""
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise Refused(
                    f"{title}, row {number}: this is not a dict. Give a dict for each row."
                )
            try:
                cells = {str(name): _restore_integer(cell) for name, cell in row.items()}
                if is_kept:
                    cells = {
                        name: _with_absolute_paths(cell, _may_name_media(name))
                        for name, cell in cells.items()
                    }
                line = json.dumps(cells, default=_to_json)
            except (TypeError, ValueError, RecursionError) as error:
                raise Refused(f"{title}, row {number}: {error}. Give text and numbers.") from None
            file.write(line + "\n")


def _restore_integer(cell: Any) -> Any:
    # pandas turns a column of integers into floats as soon as one is missing.
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return cell


@functools.lru_cache(maxsize=256)
def _may_name_media(column: str) -> bool:
    return any(kind.is_usual_name(column) for kind in kinds.KINDS)


def _with_absolute_paths(cell: Any, is_media: bool) -> Any:
    """Make the paths of media in a cell absolute, since a run may be resumed from another folder.

    `is_media` says whether the cell's column, or the part of a message around it, may hold media.
    """
    if isinstance(cell, list) and cell and not isinstance(cell[0], int):
        return [_with_absolute_paths(item, is_media) for item in cell]
    if isinstance(cell, dict):
        is_media = is_media or any(kind.is_part(cell) for kind in kinds.KINDS)
        return {key: _with_absolute_paths(value, is_media) for key, value in cell.items()}
    if is_media and isinstance(cell, str | Path) and kinds.of_file(str(cell).strip()):
        return os.path.abspath(cell) if os.path.isfile(cell) else cell  # noqa: PTH100, PTH113
    return cell


def _to_json(value: Any) -> Any:
    """Convert a value that JSON has no type for, such as a tensor or a decoded image."""
    for kind in kinds.KINDS:
        if kind.is_object(value):
            return {"bytes": base64.b64encode(kind.encode_object(value)).decode()}
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and torch's tensors
        return value.tolist()
    return kinds.as_text(value)
