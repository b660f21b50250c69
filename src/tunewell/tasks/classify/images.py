"""`classify`, for rows whose input is an image."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data.columns import Roles
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding
from tunewell.data.examples import Example
from tunewell.data.labels import label_cells
from tunewell.data.media.base import MediaFile
from tunewell.data.media.images import references
from tunewell.data.media.images.kind import IMAGES
from tunewell.data.rows import BadRow, Chunk
from tunewell.errors import Refused
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.models.heads import IMAGE_CLASSIFIER
from tunewell.models.loading import timm_models
from tunewell.tasks.classify.task import Classify

if TYPE_CHECKING:
    from tunewell.models.spec import ModelSpec

LORA_RATE = CONVOLUTIONS_RATE = 1e-4


class ClassifyImages(Classify):
    head = IMAGE_CLASSIFIER
    runs_on_xla = False

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        super().configure(job, spec, roles)
        if job.data.added_tokens:
            raise useless("data.added_tokens", "the model reads images")
        if len(timm_models.head_names(spec.meta_model)) > 1:
            raise Refused(
                f"model: {spec.source.name} was distilled and has two heads, which tunewell can't "
                "give new labels. Choose its variant without distillation."
            )

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {200: 10, 20_000: 3}, 2)

    def default_learning_rate(self, rows: int) -> float:
        if self.job.lora:
            return LORA_RATE
        attends = any("Attention" in type(m).__name__ for m in self.spec.meta_model.modules())
        if not attends:
            return CONVOLUTIONS_RATE
        # On few images, a higher rate spoils the features of a model such as DINOv2.
        return 2e-6 if rows < 5000 else 1e-5

    def cache_key(self) -> dict[str, Any]:
        return super().cache_key() | {"tokens": self._length}

    @cached_property
    def _length(self) -> int:
        assert self.spec.media is not None
        return self.spec.media.positions()

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        zeros = np.zeros(self._length, np.uint8)
        segments = [Encoding(zeros, {"token_type_ids": zeros})]
        with ThreadPoolExecutor() as threads:
            results = list(threads.map(partial(self._check, chunk), chunk.rows(self.roles)))
        faults = {n: each for n, each in enumerate(results) if isinstance(each, BadRow)}
        good = {n: each for n, each in enumerate(results) if not isinstance(each, BadRow)}
        faults |= self._empty_labels({n: label for n, (_, label) in good.items()}) | chunk.faults
        rows = [
            EncodedRow(position, segments, picture.digest, label=label, media=[picture])
            for position, (picture, label) in good.items()
            if position not in faults
        ]
        return EncodedChunk.of(rows, faults, self.field_types)

    def _check(self, chunk: Chunk, cells: Cells) -> tuple[MediaFile, str] | BadRow:
        images = references.listed_in(cells["image"])
        if not images:
            return BadRow("the row has no image", "Fill it in")
        if len(images) > 1:
            return BadRow(f"the row has {len(images)} images", "Give a classifier one")
        try:
            return IMAGES.check(images[0], chunk)[0], label_cells.of_row(cells, self.roles)
        except BadRow as fault:
            return fault

    def describe(self, example: Example) -> dict[str, Any]:
        source = example.media[0].source
        text = references.title_of(source if isinstance(source, str) else None)
        supervised = self.targets.text_of(example.label)
        return {"text": text, "supervised": supervised, "pieces": [(text, False)]}
