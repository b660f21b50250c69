"""Parquet and Arrow files. Only the columns in use are read, and flat ones stay Arrow arrays."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from tunewell.data.rows import (
    CHARACTERS_PER_CHUNK,
    MAX_COLUMNS,
    ROWS_PER_CHUNK,
    TOO_WIDE,
    BadRow,
    Chunk,
    folded,
)
from tunewell.data.sources.formats import SourceFile
from tunewell.data.sources.formats.jsons import parse
from tunewell.errors import Refused, first_line, quoted


def read(source_file: SourceFile) -> Iterator[Chunk]:
    """Reads Parquet, an Arrow file or an Arrow stream, whichever the first bytes show."""
    try:
        # Not memory-mapped: mapped pages would count toward the process's memory.
        with pa.OSFile(str(source_file.path)) as file:
            magic = file.read(6)
            file.seek(0)
            if magic[:4] == b"PAR1":
                parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                schema = parquet.schema_arrow
                names = _columns_to_read(schema, source_file)
                batches = parquet.iter_batches(ROWS_PER_CHUNK, columns=names, use_threads=False)
            elif magic == b"ARROW1":
                table = pa.ipc.open_file(file)
                schema = table.schema
                batches = (table.get_batch(index) for index in range(table.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            for chunk in _chunks(batches, schema, source_file):
                source_file.share_read = file.tell() / file.size()
                yield chunk
    except pa.ArrowException as error:
        raise Refused(
            f"{source_file.title} can't be read as Parquet or Arrow ({first_line(error)}). "
            "Write or copy it again."
        ) from None


def _columns_to_read(schema: pa.Schema, source_file: SourceFile) -> list[str]:
    """Return the names of the columns in use. Refuse a table that is too wide or ambiguous."""
    if len(schema.names) > MAX_COLUMNS:
        raise Refused(f"{source_file.title}: {TOO_WIDE}. Keep those in use.")
    kept = source_file.kept_columns
    names = [name for name in schema.names if not kept or folded(name) in kept]
    for name in source_file.wanted:
        if sum(folded(other) == name for other in names) > 1:
            raise Refused(f"{source_file.title}: two columns read as {quoted(name)}. Rename one.")
    return names


def _chunks(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, source_file: SourceFile
) -> Iterator[Chunk]:
    """Slice record batches into chunks of bounded size, with their rows numbered from 1."""
    names = _columns_to_read(schema, source_file)
    class_names = _class_names(schema)
    spellings = {folded(name): name for name in schema.names}
    unread = sorted(spellings.keys() - set(map(folded, names)))
    done = 0
    for batch in batches:
        fitting = CHARACTERS_PER_CHUNK * batch.num_rows // max(1, batch.nbytes)
        size = max(1, min(ROWS_PER_CHUNK, fitting))
        for start in range(0, batch.num_rows, size):
            part = batch.slice(start, size)
            arrays = dict(zip(part.schema.names, part.columns, strict=True))
            columns = {folded(name): _as_json_would(arrays[name]) for name in names}
            numbers = list(range(done + 1, done + 1 + part.num_rows))
            done += part.num_rows
            yield Chunk(
                source_file.title, "row", numbers, columns, {}, class_names, unread, spellings
            )


def _as_json_would(array: pa.Array) -> Any:
    """Convert an Arrow column so that its cells equal those of the same rows in JSON Lines."""
    if not _differs_from_json(array.type):
        return array
    return [_convert(cell, array.type) for cell in array.to_pylist()]


def _differs_from_json(kind: pa.DataType) -> bool:
    """Return whether values of an Arrow type need `_convert` to equal their JSON form."""
    if _is_list(kind):
        return _differs_from_json(kind.value_type)
    is_object = pa.types.is_struct(kind) or pa.types.is_map(kind)
    return is_object or isinstance(kind, pa.JsonType) or kind == pa.float32()


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not (
        pa.types.is_map(kind)
    )


def _convert(value: Any, kind: pa.DataType) -> Any:
    """Convert one value of an Arrow type to what parsing the same value as JSON would give."""
    if value is None:
        return None
    if _is_list(kind):
        return [_convert(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):  # Arrow fills in null for the fields that only other rows have.
        filled = (field for field in kind if value[field.name] is not None)
        return {field.name: _convert(value[field.name], field.type) for field in filled}
    if pa.types.is_map(kind):
        return {str(key): _convert(item, kind.item_type) for key, item in value}
    if isinstance(kind, pa.JsonType):
        with suppress(BadRow):  # then it stays a text
            return parse(value)
    if kind == pa.float32() and math.isfinite(value):
        return float(str(np.float32(value)))  # 0.1, and not 0.10000000149
    return value


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each ClassLabel column, which `datasets` stores in the metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return dict(_class_labels_in(features, ""))
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _class_labels_in(feature: Any, path: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each ClassLabel's dotted path and its names, also within lists and structs."""
    if isinstance(feature, list):
        yield from _class_labels_in(feature[0], path)
    elif feature.get("_type") == "ClassLabel":
        yield folded(path), [str(name) for name in feature["names"]]
    elif feature.get("_type") in ("List", "LargeList", "Sequence"):
        yield from _class_labels_in(feature["feature"], path)
    elif "_type" not in feature:
        for name, inner in feature.items():
            yield from _class_labels_in(inner, f"{path}.{name}" if path else name)
