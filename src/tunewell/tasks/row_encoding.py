"""Calls a task's `encode` on each row, checks what it gives, and applies the job's length limit."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np

from tunewell.data.encoding import (
    Cells,
    EncodedChunk,
    EncodedRow,
    Encoding,
    Row,
    parse_rows,
    text_hash,
)
from tunewell.data.labels import label_cells
from tunewell.data.rows import BadRow, Chunk, TooLong
from tunewell.errors import Refused
from tunewell.job import code

if TYPE_CHECKING:
    from tunewell.data.columns import Roles
    from tunewell.models.heads import Head
    from tunewell.models.spec import ModelSpec


class RowEncoder(Protocol):
    """The parts of a task that this module uses."""

    head: ClassVar[Head]
    spec: ModelSpec
    roles: Roles
    max_length: int
    truncates: bool
    field_types: dict[str, type]

    def encode(self, row: Row) -> Encoding | list[Encoding]: ...


class TaskBug(BadRow):
    """An error in the task's own code. Unlike a bad row, it is never skipped."""


def encode(task: RowEncoder, chunk: Chunk) -> EncodedChunk:
    """Encode a chunk by calling the task's `encode` on each of its rows."""
    suffix = 0 if task.head.is_generative else len(task.spec.vocabulary.suffix_ids)
    rows, faults = parse_rows(chunk, task.roles, partial(_encode_row, task, suffix))
    bugs = sorted(position for position, fault in faults.items() if isinstance(fault, TaskBug))
    if bugs:
        raise Refused(f"{chunk.where(bugs[0])}: {faults[bugs[0]].cause}. Correct the task.")
    if len({len(row.segments) for row in rows.values()}) > 1:
        name = type(task).__name__
        raise Refused(f"task: {name}.encode must give every row equally many texts. Correct it.")
    for position, row in rows.items():
        row.position = position
    return EncodedChunk.of(list(rows.values()), faults, task.field_types)


def segments_of_row(task: RowEncoder, cells: Cells) -> list[Encoding]:
    """Call the task's `encode` on one row, and return its checked segments as arrays."""
    try:
        result = task.encode(Row(cells))
        segments = result if isinstance(result, list) else [result]
        if not segments or not all(isinstance(segment, Encoding) for segment in segments):
            raise TypeError("it must return an Encoding, or a list of them")
        return [_complete(task, segment) for segment in segments]
    except BadRow:
        raise
    except Exception as error:
        cause = f"{type(task).__name__}.encode failed ({code.describe_error(error)})"
        raise TaskBug(cause, "Correct the task") from error


def _complete(task: RowEncoder, segment: Encoding) -> Encoding:
    """Check one segment's tokens and fields, and fill in the head's field if it is missing."""
    tokens = np.array(segment.tokens, np.int32)
    if tokens.ndim != 1 or ((tokens < 0) | (tokens >= task.spec.needed_rows)).any():
        raise ValueError("the tokens must be a flat list of ids from the model's vocabulary")
    if not len(tokens):
        raise BadRow("the text gives no tokens", "Fill it in")
    usual = task.head.token_field_default
    given = {task.head.token_field: np.full(len(tokens), usual), **segment.fields}
    if given.keys() != task.field_types.keys():
        raise ValueError(f"the fields must be {', '.join(task.field_types)}; see `token_fields`")
    fields: dict[str, np.ndarray] = {
        name: np.array(given[name], kind) for name, kind in task.field_types.items()
    }
    if any(values.shape != tokens.shape for values in fields.values()):
        raise ValueError("each field must have one value for each token")
    if task.head.is_generative:
        fields["loss_mask"][0] = 0  # No token comes before the first to predict it.
    return Encoding(tokens, fields)


def _encode_row(task: RowEncoder, suffix: int, cells: Cells) -> EncodedRow:
    """Encode one row, truncate it to the job's length limit, and count its targets."""
    segments = segments_of_row(task, cells)
    limit = task.max_length
    input_hash = text_hash(b"".join(np.asarray(segment.tokens).tobytes() for segment in segments))
    lost_tokens = sum(max(0, len(segment.tokens) - limit) for segment in segments)
    if lost_tokens and not task.truncates:
        raise TooLong(f"the row has more than {limit:,} tokens")
    segments = [_truncate(segment, limit, suffix) for segment in segments]
    num_targets = 1
    if task.head.is_generative:
        counts = [int(np.count_nonzero(segment.fields["loss_mask"])) for segment in segments]
        if lost_tokens and not all(counts):
            raise TooLong(f"the prompt alone fills data.max_length ({limit:,} tokens)")
        if not all(counts):
            raise BadRow("the row has no token to learn", "Add a reply")
        num_targets = sum(counts)
    label = label_cells.of_row(cells, task.roles)
    return EncodedRow(0, segments, input_hash, lost_tokens, num_targets, label)


def _truncate(segment: Encoding, limit: int, suffix: int) -> Encoding:
    """Shorten a segment to `limit` tokens, keeping its closing `suffix` tokens such as [SEP]."""
    length = len(segment.tokens)
    if length <= limit:
        return segment
    kept = np.r_[: limit - suffix, length - suffix : length]
    fields = {name: np.asarray(values)[kept] for name, values in segment.fields.items()}
    return Encoding(np.asarray(segment.tokens)[kept], fields)
