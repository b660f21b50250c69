"""Parquet and Arrow files. Only the columns in use are read, and they stay Arrow arrays."""

import json
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet

from tunewell.data.formats import SourceFile
from tunewell.data.rows import CHARACTERS_PER_CHUNK, ROWS_PER_CHUNK, Chunk, folded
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
    names = [
        name
        for name in schema.names
        if source_file.every_column or folded(name) in source_file.wanted
    ]
    for name in source_file.wanted:
        if sum(folded(other) == name for other in names) > 1:
            raise Refused(f"{source_file.title}: two columns read as {quoted(name)}. Rename one.")
    return names


def _chunks(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, source_file: SourceFile
) -> Iterator[Chunk]:
    names = _columns_to_read(schema, source_file)
    class_names = _class_names(schema)
    done = 0
    for batch in batches:
        fitting = CHARACTERS_PER_CHUNK * batch.num_rows // max(1, batch.nbytes)
        size = max(1, min(ROWS_PER_CHUNK, fitting))
        for start in range(0, batch.num_rows, size):
            part = batch.slice(start, size)
            columns = {folded(name): part.column(part.schema.names.index(name)) for name in names}
            numbers = list(range(done + 1, done + 1 + part.num_rows))
            done += part.num_rows
            yield Chunk(source_file.title, "row", numbers, columns, class_names=class_names)


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The `datasets` library keeps a ClassLabel's names in the schema's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            folded(name): [str(label) for label in feature["names"]]
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
