"""One pass's examples, as tensors in either layout."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example, segments_of


@dataclass
class Batch:
    examples: list[Example]
    device: str = "cpu"
    key: tuple[int, int] = (0, 0)  # the seed and the step, which fix the dropout masks

    @cached_property
    def segments(self) -> list[Example]:
        """What the model reads apart. Every tensor below but `labels` is laid out by these."""
        return segments_of(self.examples)

    @cached_property
    def lengths(self) -> list[int]:
        return [len(segment) for segment in self.segments]

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """(length, count) for each run of neighbours of one length, which attend together."""
        return [(length, len(list(same))) for length, same in itertools.groupby(self.lengths)]

    @cached_property
    def tokens(self) -> Tensor:
        """[tokens]: the examples end to end."""
        return self._tensor(np.concatenate([example.tokens for example in self.examples]))

    @cached_property
    def marks(self) -> Tensor:
        return self._tensor(np.concatenate([example.marks for example in self.examples]))

    @cached_property
    def positions(self) -> Tensor:
        return self._tensor(np.concatenate([np.arange(length) for length in self.lengths]))

    @cached_property
    def starts(self) -> Tensor:
        return self._tensor(np.cumsum([0, *self.lengths[:-1]]))

    @cached_property
    def owners(self) -> Tensor:
        """[tokens]: the segment that each belongs to."""
        return self._tensor(np.repeat(np.arange(len(self.lengths)), self.lengths))

    @cached_property
    def labels(self) -> Tensor:
        values = np.array([example.label for example in self.examples])
        kind = np.int64 if values.dtype.kind == "i" else np.float32
        return torch.from_numpy(values.astype(kind)).to(self.device)

    @cached_property
    def real(self) -> Tensor:
        """[segments, longest]: true where the padded layout holds a token."""
        lengths = self._tensor(np.array(self.lengths))
        return torch.arange(max(self.lengths), device=self.device) < lengths[:, None]

    def padded(self, packed: Tensor, filler: int = 0) -> Tensor:
        """[tokens, ...] to [segments, longest, ...]."""
        spread = packed.new_full((*self.real.shape, *packed.shape[1:]), filler)
        return spread.index_put((self.real,), packed)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self.device)
