"""One micro-batch's examples as tensors, packed end to end or padded.

Every index is worked out on the host, since a mask on a GPU would have to be waited for.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example, segments_of


@dataclass
class Batch:
    """A micro-batch, as a task's `loss` and `outputs` get it. Tensors are made on first use.

    A segment is one sequence that the model reads on its own. An example may have several, such as
    a query and a passage.
    """

    examples: list[Example]
    device: str = "cpu"
    key: tuple[int, int] = (0, 0)  # the seed and the step, which fix the dropout masks
    source: "Batch | None" = None  # what an encoder has read, if these are a decoder's tokens
    present = None  # In `blocks.Blocks` this masks out filler rows. A `Batch` has none.

    @classmethod
    def of_lengths(cls, lengths: list[int], device: str) -> "Batch":
        """Build a batch of placeholder examples that have these lengths."""
        return cls([Example(0, np.zeros(length)) for length in lengths], device)

    @cached_property
    def segments(self) -> list[Example]:
        """The sequences that the model reads separately, such as a query and a passage.

        All tensors except `labels` are laid out by segment, in this order.
        """
        return segments_of(self.examples)

    @cached_property
    def sides(self) -> tuple["Batch", "Batch"]:
        """The encoder's batch and the decoder's batch, for an encoder-decoder.

        The decoder gets the tokens that `loss_mask` selects, and the encoder gets the others.
        """
        sources = [s.select(s.fields["loss_mask"] == 0) for s in self.segments]
        targets = [s.select(s.fields["loss_mask"] != 0) for s in self.segments]
        source = Batch(sources, self.device, self.key)
        return source, Batch(targets, self.device, self.key, source)

    @cached_property
    def lengths(self) -> list[int]:
        return [len(segment) for segment in self.segments]

    @cached_property
    def identities(self) -> np.ndarray:
        """A number that identifies each segment, and is the same in whichever batch it lies."""
        return np.array([s.id + (s.segment << 40) for s in self.segments]).astype(np.uint64)

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The (length, count) of each run of consecutive segments of equal length.

        Attention can handle such a run in one call.
        """
        return [(length, len(list(same))) for length, same in itertools.groupby(self.lengths)]

    @cached_property
    def tokens(self) -> Tensor:
        """The token ids of all the examples end to end, [tokens]."""
        return self.to_tensor(np.concatenate([example.tokens for example in self.examples]))

    def field(self, name: str) -> Tensor:
        """Return one of the examples' fields, such as `loss_mask`, end to end, [tokens]."""
        if name not in self._fields:
            values = self._field_on_host(name)
            kind = np.float32 if values.dtype.kind == "f" else np.int64
            self._fields[name] = self.to_tensor(values, kind)
        return self._fields[name]

    @cached_property
    def _fields(self) -> dict[str, Tensor]:
        return {}

    def _field_on_host(self, name: str) -> np.ndarray:
        return np.concatenate([example.fields[name] for example in self.examples])

    @cached_property
    def positions(self) -> Tensor:
        """Each token's position within its segment, [tokens]."""
        return self.to_tensor(np.concatenate([np.arange(length) for length in self.lengths]))

    @cached_property
    def starts(self) -> Tensor:
        """The index in `tokens` of each segment's first token, [segments]."""
        return self.to_tensor(np.cumsum([0, *self.lengths[:-1]]))

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """The cumulative lengths that variable-length attention takes, [segments + 1]."""
        return self.to_tensor(np.cumsum([0, *self.lengths]), np.int32)

    @cached_property
    def supervised(self) -> Tensor:
        """The indices in `tokens` of the tokens that the `loss_mask` selects."""
        return self.to_tensor(np.flatnonzero(self._field_on_host("loss_mask")))

    @cached_property
    def places(self) -> Tensor:
        """Each token's index in the padded layout once that is flattened, [tokens]."""
        return self.segment_ids * max(self.lengths) + self.positions

    @cached_property
    def segment_ids(self) -> Tensor:
        """The index of the segment that each token belongs to, [tokens]."""
        return self.to_tensor(np.repeat(np.arange(len(self.lengths)), self.lengths))

    @cached_property
    def labels(self) -> Tensor:
        """The labels: [examples] of classes or numbers, or [examples, classes] for multi-label."""
        values = np.array([example.label for example in self.examples])
        return self.to_tensor(values, np.int64 if values.dtype.kind == "i" else np.float32)

    @cached_property
    def attention_mask(self) -> Tensor:
        """A mask that is true where the padded layout holds a token, [segments, longest]."""
        lengths = self.to_tensor(np.array(self.lengths))
        return torch.arange(max(self.lengths), device=self.device) < lengths[:, None]

    def padded(self, packed: Tensor, filler: int = 0) -> Tensor:
        """Spread a tensor of shape [tokens, ...] out to [segments, longest, ...]."""
        rows = len(self.lengths)
        longest = max(self.lengths)
        spread = packed.new_full((rows * longest, *packed.shape[1:]), filler)
        return spread.index_copy(0, self.places, packed).unflatten(0, (rows, longest))

    def unpadded(self, padded: Tensor) -> Tensor:
        """Drop the padding from a tensor [segments, longest, ...], giving [tokens, ...]."""
        return padded.flatten(0, 1).index_select(0, self.places)

    def to_tensor(self, values: np.ndarray, kind: type = np.int64) -> Tensor:
        """Convert an array to `kind`, and put it on the batch's device."""
        return to_device(values.astype(kind), self.device)


def to_device(values: np.ndarray | Tensor, device: str | torch.device) -> Tensor:
    """Copy values to a device, without making the host wait for a GPU that is still busy."""
    tensor = torch.as_tensor(values)
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
