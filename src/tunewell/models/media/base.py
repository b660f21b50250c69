"""`MediaProcessor`, the base class that turns one kind of media into a model's input tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from tunewell.data.cache import Cache
from tunewell.data.examples import Example
from tunewell.data.media.base import Dimensions, Media
from tunewell.hardware.memory import Size
from tunewell.job.schema import Job
from tunewell.models.loading.source import ModelSource

Inputs = dict[str, Tensor]  # arguments of the model's `forward`, such as `pixel_values`
Key = tuple[int, int]  # the run's seed and the step. Outside training the step is 0.


class ModelFacts(Protocol):
    """What a processor needs to know of its model. A `ModelSpec` has all of it."""

    source: ModelSource
    config: Any
    meta_model: Any
    tokenizer: Any  # None if the model reads no text
    trust_remote_code: bool

    def refusing(self, verb: str, fix: str = ...) -> AbstractContextManager[None]: ...


class MediaProcessor(ABC):
    """Turns the files of examples into one model's inputs, in threads that run ahead of the step.

    A subclass names its `kind` and implements the abstract members. It is also built for a
    multimodal model that trains on text alone, so it loads nothing until a file is processed.
    """

    kind: ClassVar[Media]

    def __init__(self, model: ModelFacts) -> None:
        self.model = model
        self._started: dict[tuple[int, ...], Future[Inputs]] = {}

    @abstractmethod
    def process(self, example: Example, key: Key) -> Inputs:
        """Decode one example's files, and return the model's inputs for a batch of that example.

        It runs in several threads at once. Any augmentation must depend only on the `key` and the
        example's id, so that a step is the same however it is divided.
        """

    @property
    @abstractmethod
    def stand_in(self) -> Example:
        """An example with a made-up file, for checks and measurements that have no data."""

    @abstractmethod
    def positions(self, dimensions: Dimensions | None = None) -> int:
        """Count the encoder's positions for a file of these dimensions, or for a dummy file.

        They count as the file's tokens when micro-batches are filled and memory is estimated.
        """

    # Optional methods that a subclass may override

    @classmethod
    def is_taken_by(cls, model: ModelFacts) -> bool:
        """Return whether a model that reads text also accepts this kind of media."""
        return False

    @property
    def placeholder(self) -> str | None:
        """The token whose embedding a file's features replace, in a model that reads text."""
        return None

    @property
    def trains_tower(self) -> bool:
        """Whether a language model's encoder for this media, such as its vision tower, trains."""
        return False

    def token_types(self, input_ids: Tensor) -> Inputs:
        """Return any inputs that tell a language model which of its tokens stand for media."""
        return {}

    def with_tower(self, size: Size) -> Size:
        """Return `size` with the activations of the media encoder added, for the memory estimate.

        This default adds nothing. A subclass counts its encoder, such as a vision tower.
        """
        return size

    def configure(self, job: Job) -> None:  # noqa: B027
        """Read this processor's settings, such as the image size, from the job."""

    def fit(self, job: Job, train: Cache) -> None:  # noqa: B027
        """Work out the settings that depend on the training files, and record them in the job."""

    def save(self, folder: Path) -> None:  # noqa: B027
        """Write the settings into a model's folder, which has the base model's processor files."""

    def load(self) -> None:  # noqa: B027
        """Load what `process` needs unless that has been done, or refuse the model.

        It is called before files are handed to the threads.
        """

    # Batches

    def read_ahead(self, examples: list[Example], key: Key = (0, 0)) -> None:
        """Start processing the files of examples that `inputs` will soon be asked for."""
        self.load()
        _, step = key
        for name in list(self._started):
            if name[0] < step - 1:  # Its step has passed without asking for it.
                self._started.pop(name).cancel()
        for example in examples:
            name = _name(example, step)
            if example.media and name not in self._started:
                self._started[name] = self._threads.submit(self.process, example, key)

    def inputs(self, examples: list[Example], key: Key = (0, 0)) -> Inputs:
        """Return the model's inputs for all files of the examples, as one batch on the CPU."""
        self.read_ahead(examples, key)
        _, step = key
        names = [_name(example, step) for example in examples if example.media]
        if not names:
            return {}
        results = {name: self._started.pop(name).result() for name in dict.fromkeys(names)}
        rows = [results[name] for name in names]
        return {name: _join([row[name] for row in rows]) for name in rows[0]}

    @cached_property
    def stand_in_inputs(self) -> Inputs:
        """The model's inputs for a batch of one dummy example, the `stand_in`."""
        return self.inputs([self.stand_in])

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(max(2, min(8, torch.get_num_threads())), "media")


def _name(example: Example, step: int) -> tuple[int, ...]:
    """Return the key under which an example's prefetched inputs are kept: the step comes first."""
    return step, example.id, *(file.digest for file in example.media)


def _join(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors along their first axis, and pad the other axes with zeros.

    One example may have more tiles or frames than another. Processors pad those with zeros too.
    """
    shape = np.max([part.shape for part in parts], 0)
    joined = parts[0].new_zeros(sum(map(len, parts)), *shape[1:])
    start = 0
    for part in parts:
        joined[start:][tuple(map(slice, part.shape))] = part
        start += len(part)
    return joined
