"""The `classify` task for rows whose input is one file of media in place of a text."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tunewell.data.columns import Roles
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding
from tunewell.data.examples import Example
from tunewell.data.labels import label_cells
from tunewell.data.media import references
from tunewell.data.media.base import Dimensions, MediaFile
from tunewell.data.rows import BadRow, Chunk
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.tasks.classify import encoding
from tunewell.tasks.classify.task import Classify

if TYPE_CHECKING:
    from tunewell.models.media.base import MediaProcessor
    from tunewell.models.spec import ModelSpec


class _CheckedRow(NamedTuple):
    file: MediaFile
    dimensions: Dimensions
    label: str


class ClassifyMedia(Classify):
    """Classifies one kind of media. A subclass sets `head` to the classifier for that kind.

    An example's tokens are all zero. There is one for each of the file's positions in the model,
    so that micro-batches are filled and memory is estimated as they are for text.
    """

    runs_on_xla = False

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        super().configure(job, spec, roles)
        if job.data.added_tokens and spec.media:
            raise useless("data.added_tokens", f"the model reads {spec.media.kind.plural}")

    @property
    def _processor(self) -> MediaProcessor:
        assert self.spec.media is not None
        return self.spec.media

    def cache_key(self) -> dict[str, Any]:
        return super().cache_key() | {"tokens": self._processor.positions()}

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        """Check the chunk's files in several threads, and make an example of each good row."""
        self._processor.load()  # It refuses a job whose decoding library is missing.
        with ThreadPoolExecutor() as threads:
            results = list(threads.map(partial(self._check, chunk), chunk.rows(self.roles)))
        good = {}
        faults = {}
        for position, result in enumerate(results):
            if isinstance(result, BadRow):
                faults[position] = result
            else:
                good[position] = result
        labels = {position: row.label for position, row in good.items()}
        faults |= encoding.empty_labels(self, labels)
        faults |= chunk.faults
        rows = [
            self._encode_row(position, row)
            for position, row in good.items()
            if position not in faults
        ]
        return EncodedChunk.of(rows, faults, self.field_types)

    def _check(self, chunk: Chunk, cells: Cells) -> _CheckedRow | BadRow:
        """Check one row's file and read its label. A fault is returned, and not raised."""
        kind = self._processor.kind
        listed = references.listed_in(cells[kind.role])
        if not listed:
            return BadRow(f"the row has no {kind.noun}", "Fill it in")
        if len(listed) > 1:
            return BadRow(f"the row has {len(listed)} {kind.plural}", "Give a classifier one")
        try:
            file, dimensions = kind.check(listed[0], chunk)
            return _CheckedRow(file, dimensions, label_cells.of_row(cells, self.roles))
        except BadRow as fault:
            return fault

    def _encode_row(self, position: int, row: _CheckedRow) -> EncodedRow:
        zeros = np.zeros(self._processor.positions(row.dimensions), np.uint8)
        segments = [Encoding(zeros, {"token_type_ids": zeros})]
        return EncodedRow(position, segments, row.file.digest, label=row.label, media=[row.file])

    def describe(self, example: Example) -> dict[str, Any]:
        title = example.media[0].title
        supervised = self.targets.text_of(example.label)
        return {"text": title, "supervised": supervised, "pieces": [(title, False)]}
