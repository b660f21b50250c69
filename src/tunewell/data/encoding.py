"""Defines the rows that a task is given to tokenize, and the token arrays that it returns."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import xxhash

from tunewell.data.media.base import MediaFile
from tunewell.data.rows import BadRow, Chunk, joined

Parsed = TypeVar("Parsed")
Cells = dict[str, list[Any]]  # one row: for each role, the cells of its columns


class Row:
    """One row of data, by role. When predicting it lacks the answer's role, such as `label`.

    Example:
        >>> row["text"]  # the role's columns as one text; an empty one makes the row a bad row
        >>> "text_pair" in row  # whether the job has this role
        >>> row.cells("messages")  # the cells as the file has them, one for each column
    """

    def __init__(self, cells: Cells) -> None:
        self._cells = cells

    def __contains__(self, role: str) -> bool:
        return role in self._cells

    def __getitem__(self, role: str) -> str:
        return joined(self._cells[role], role)

    def cells(self, role: str) -> list[Any]:
        return self._cells[role]


@dataclass
class Encoding:
    """What a task makes of one text.

    Args:
        tokens: The token ids.
        fields: Further values, one for each token, by name. A language model reads `loss_mask`,
            a classifier `token_type_ids`, and an embedder `pooling_mask`. Where one is left out,
            every token is learned or pooled, and has type 0.
    """

    tokens: Sequence[int] | np.ndarray
    fields: Mapping[str, Sequence[int] | Sequence[float] | np.ndarray] = field(default_factory=dict)


@dataclass
class EncodedRow:
    """One example that a task has made of a row. A row may give several."""

    position: int  # the index of its row in the chunk
    segments: list[Encoding]
    input_hash: int
    lost_tokens: int = 0  # the number of tokens that were truncated
    num_targets: int = 1
    label: str = ""
    segment_hashes: list[int] = field(default_factory=list)
    reference: str = ""  # the true answer, where the model's own is to be compared with it
    media: Sequence[MediaFile] = ()


@dataclass
class EncodedChunk:
    """The tokenized examples of a chunk of rows, concatenated into flat arrays.

    Each row has become one or more examples, or else has an error in `faults`.
    """

    tokens: np.ndarray  # [tokens]
    fields: dict[str, np.ndarray]  # [tokens] each
    lengths: np.ndarray  # [examples], like the next four
    positions: np.ndarray  # the index of each example's row in the chunk
    num_targets: np.ndarray
    texts: list[int]  # a hash of the input, by which copies are found
    lost_tokens: np.ndarray
    labels: list[str] = field(default_factory=list)  # as written
    faults: dict[int, BadRow] = field(default_factory=dict)  # by position in the chunk
    sizes: list[list[int]] = field(default_factory=list)  # segment lengths, if there are several
    hashes: list[list[int]] = field(default_factory=list)  # a hash of each segment's text
    references: list[str] = field(default_factory=list)
    media: list[Sequence[MediaFile]] = field(default_factory=list)

    @classmethod
    def of(
        cls, rows: list[EncodedRow], faults: dict[int, BadRow], field_types: Mapping[str, type]
    ) -> "EncodedChunk":
        """Concatenate tokenized rows into flat arrays. `field_types` has each field's dtype."""
        segments = [segment for row in rows for segment in row.segments]
        sizes = [[len(segment.tokens) for segment in row.segments] for row in rows]
        return cls(
            tokens=concatenate([segment.tokens for segment in segments], np.int32),
            fields={
                name: concatenate([segment.fields[name] for segment in segments], kind)
                for name, kind in field_types.items()
            },
            lengths=np.array([sum(row) for row in sizes], dtype=np.int32),
            positions=np.array([row.position for row in rows], dtype=np.int64),
            num_targets=np.array([row.num_targets for row in rows], dtype=np.int32),
            texts=[row.input_hash for row in rows],
            lost_tokens=np.array([row.lost_tokens for row in rows], dtype=np.int32),
            labels=[row.label for row in rows],
            faults=faults,
            sizes=sizes if len(segments) > len(rows) else [],
            hashes=[row.segment_hashes for row in rows],
            references=[row.reference for row in rows],
            media=[row.media for row in rows],
        )


def concatenate(parts: Sequence[Any], kind: type) -> np.ndarray:
    """Join lists or arrays end to end, as one array of the given type."""
    if parts and isinstance(parts[0], np.ndarray):
        return np.concatenate(parts).astype(kind, copy=False)
    return np.fromiter(itertools.chain.from_iterable(parts), kind, sum(map(len, parts)))


def text_hash(content: str | bytes | memoryview) -> int:
    """Hash a text or some bytes to 64 bits, in the same way on every machine."""
    if isinstance(content, str):
        content = content.encode(errors="surrogatepass")
    return xxhash.xxh3_64_intdigest(content)


def parse_rows(
    chunk: Chunk, roles: dict[str, list[str]], parse: Callable[[Cells], Parsed]
) -> tuple[dict[int, Parsed], dict[int, BadRow]]:
    """Call `parse` on each row, and return the results and the `BadRow` errors by position."""
    parsed = {}
    faults = dict(chunk.faults)
    for position, cells in enumerate(chunk.rows(roles)):
        if position not in faults:
            try:
                parsed[position] = parse(cells)
            except BadRow as fault:
                faults[position] = fault
    return parsed, faults
