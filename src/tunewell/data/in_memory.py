"""Rows given from Python are written to a file, so that the run can be resumed without them."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tunewell.errors import Refused
from tunewell.job.schema import Source


def is_rows(value: Any) -> bool:
    """Whether a source's value is the rows themselves, as opposed to where they are."""
    if isinstance(value, list | tuple):
        return not value or not all(isinstance(item, str | os.PathLike) for item in value)
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping | Source)


def spool(rows: Any, folder: Path, stem: str, title: str) -> Source:
    if hasattr(rows, "features") and hasattr(rows, "data"):  # a datasets.Dataset
        path = folder / f"{stem}.arrow"
        _write_arrow(rows, path)
    else:
        path = folder / f"{stem}.jsonl"
        if hasattr(rows, "itertuples"):  # a pandas DataFrame, whose columns may mix types
            names, cells = (
                list(map(str, rows.columns)),
                rows.astype(object).where(rows.notna(), None),
            )
            rows = (dict(zip(names, row, strict=True)) for row in cells.itertuples(index=False))
        elif hasattr(rows, "iter_rows"):  # a polars DataFrame
            rows = rows.iter_rows(named=True)
        _write_json_lines(rows, path, title)
    return Source.model_validate({"path": str(path)}).titled(title)


def _write_arrow(dataset: Any, path: Path) -> None:
    import pyarrow as pa

    schema = dataset.features.arrow_schema
    with pa.ipc.new_stream(str(path), schema) as writer:
        for table in dataset.with_format("arrow").iter(batch_size=1024):
            writer.write_table(table.cast(schema))


def _write_json_lines(rows: Iterable[Any], path: Path, title: str) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else str(value)

    def whole(cell: Any) -> Any:
        # pandas turns a column of integers into floats as soon as one is missing.
        return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise Refused(f"{title}, row {number}: this is no dict. Give a dict for each row.")
            try:
                line = json.dumps({str(k): whole(v) for k, v in row.items()}, default=plain)
            except (TypeError, ValueError, RecursionError) as error:
                raise Refused(f"{title}, row {number}: {error}. Give text and numbers.") from None
            file.write(line + "\n")
