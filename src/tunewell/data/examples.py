"""Defines `Example`, one tokenized training example, and `Examples`, a split of them."""

import copy
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tunewell.data.cache import Cache
from tunewell.data.encoding import EncodedChunk
from tunewell.data.labels.targets import OUT_OF_SCOPE
from tunewell.data.media.base import MediaFile


@dataclass(frozen=True)
class Example:
    """One tokenized example. It may have several segments, which the model reads separately.

    The chosen and the rejected answer of a preference pair, for instance, are two segments.
    """

    id: int  # its position in the cache
    tokens: np.ndarray
    fields: dict[str, np.ndarray] = field(default_factory=dict)  # each as long as `tokens`
    label: Any = 0  # a class, a flag for each class, a number, or a reference model's scores
    num_targets: float = 1  # what it adds to the denominator of a step's loss
    sizes: tuple[int, ...] = ()  # the segments' lengths, if there are several
    hashes: tuple[int, ...] = ()  # a hash of each segment's text, where a task needs them
    segment: int = 0  # this segment's index, if it was taken from an example with several
    has_label: bool = True  # An example without a label is only used for distillation.
    soft_label: np.ndarray | None = None  # a probability for each class, if the file gives them
    teacher: np.ndarray | None = None  # [targets, width]: a teacher's outputs
    media: tuple[MediaFile, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_media_only(self) -> bool:
        """Whether the example has media and no text. Its tokens then only set its size."""
        return bool(self.media) and not self.media[0].end

    def select(self, positions: slice | np.ndarray) -> "Example":
        """Return some of the tokens, with their fields, as a single segment without media."""
        fields = {name: values[positions] for name, values in self.fields.items()}
        return Example(self.id, self.tokens[positions], fields, self.label, segment=self.segment)

    def first(self, count: int) -> "Example":
        """Return the first `count` tokens, with the files of media that lie wholly among them."""
        media = tuple(file for file in self.media if file.end <= count)
        return replace(self.select(slice(count)), media=media)

    def with_segments(self, more: list["Example"]) -> "Example":
        """Return this example with further segments appended."""
        parts = [*self.segments(), *more]
        return replace(
            self,
            tokens=np.concatenate([part.tokens for part in parts]),
            fields={n: np.concatenate([part.fields[n] for part in parts]) for n in self.fields},
            sizes=tuple(map(len, parts)),
        )

    def segments(self) -> list["Example"]:
        """Return each segment as an example of its own."""
        if not self.sizes:
            return [self]
        spans = itertools.pairwise([0, *itertools.accumulate(self.sizes)])
        return [
            replace(self.select(slice(start, end)), segment=index)
            for index, (start, end) in enumerate(spans)
        ]


def segments_of(examples: Iterable[Example]) -> list[Example]:
    """Return the segments of all the examples, in order."""
    return [segment for example in examples for segment in example.segments()]


def examples_in(encoded: EncodedChunk) -> list[Example]:
    """Build a chunk's examples without labels, for rows that don't go through the cache."""
    spans = itertools.pairwise([0, *np.cumsum(encoded.lengths).tolist()])
    return [
        Example(
            index,
            encoded.tokens[start:end],
            {name: values[start:end] for name, values in encoded.fields.items()},
            sizes=tuple(encoded.sizes[index]) if encoded.sizes else (),
            media=tuple(encoded.media[index]) if encoded.media else (),
        )
        for index, (start, end) in enumerate(spans)
    ]


class Examples:
    """A split: some of a cache's examples, with their labels.

    A position counts within the split, and an id within the cache.
    """

    def __init__(self, cache: Cache, ids: np.ndarray, meanings: np.ndarray) -> None:
        """Select the cache's examples with these `ids`.

        `meanings` holds the parsed label for each entry of `cache.label_cells`.
        """
        self.cache = cache
        self.ids = ids
        self.lengths = self.column("lengths")
        self.num_targets = self.column("num_targets")
        self.labels = meanings[self.column("labels")]
        self.soft_meanings: np.ndarray | None = None  # like `meanings`, as probabilities
        self.unlabelled_ids: np.ndarray = np.zeros(len(cache), bool)  # a flag for each id
        self.teacher_outputs: Callable[[int], np.ndarray | None] | None = None  # by an example's id
        self.mined_negatives: np.ndarray | None = None  # See `tasks.protocols.MinesNegatives`.

    def __len__(self) -> int:
        return len(self.ids)

    def column(self, name: str) -> np.ndarray:
        """Return this split's values in one of the cache's columns that has one per example."""
        return self.cache.columns[name][self.ids]

    def hashes_of_segment(self, segment: int) -> np.ndarray:
        """Return for each example the hash of the text of its segment with this index."""
        return self.cache.columns["hashes"][self.cache.starts["hashes"][self.ids] + segment]

    def reference(self, position: int) -> str:
        """Return an example's true answer as its file has it, or "" if the task keeps none."""
        return self.cache.values("references", self.ids[position]).tobytes().decode()

    def by_source(self) -> dict[str, "Examples"]:
        """Divide the examples by their source in a mixture, under each source's short name."""
        stems = [re.sub(r"\W+", "_", rows.stem) for rows in self.cache.sources]
        sources = self.column("sources")
        parts = {}
        for index, stem in enumerate(stems):
            name = stem if stems.count(stem) == 1 else f"{stem}_{index + 1}"
            if index in sources:
                parts[name] = self.subset(sources == index)
        return parts

    def subset(self, chosen: np.ndarray) -> "Examples":
        """Return the examples that a boolean mask or an array of positions selects."""
        part = copy.copy(self)
        for name in ("ids", "lengths", "num_targets", "labels"):
            setattr(part, name, getattr(self, name)[chosen])
        return part

    @property
    def has_label(self) -> np.ndarray:
        """Whether each example has a label. The others are only used for distillation."""
        return ~self.unlabelled_ids[self.ids]

    def labelled(self) -> "Examples":
        """Return the examples that have a label."""
        return self if self.has_label.all() else self.subset(self.has_label)

    @property
    def is_out_of_scope(self) -> np.ndarray:
        """Whether each example has the label of `data.out_of_scope`. No training example has."""
        are_classes = self.labels.ndim == 1 and self.labels.dtype.kind == "i"
        return self.labels == OUT_OF_SCOPE if are_classes else np.zeros(len(self), bool)

    def in_scope(self) -> "Examples":
        """Return the examples that are not out of scope."""
        return self.subset(~self.is_out_of_scope) if self.is_out_of_scope.any() else self

    def joined(self, other: "Examples") -> "Examples":
        """Return these examples together with others of the same cache, in the cache's order."""
        both = copy.copy(self)
        for name in ("ids", "lengths", "num_targets", "labels"):
            setattr(both, name, np.concatenate([getattr(self, name), getattr(other, name)]))
        return both.subset(np.argsort(both.ids))

    def take(self, positions: Iterable[int]) -> list[Example]:
        """Read the examples at these positions from the cache."""
        return [self._example(position) for position in positions]

    def all(self) -> list[Example]:
        """Read all of the split's examples from the cache."""
        return self.take(range(len(self)))

    def _example(self, position: int) -> Example:
        cache = self.cache
        index = int(self.ids[position])
        span = cache.span("tokens", index)
        soft_label = None
        if self.soft_meanings is not None:
            soft_label = self.soft_meanings[cache.columns["labels"][index]]
        return Example(
            index,
            cache.columns["tokens"][span],
            {name: values[span] for name, values in cache.fields.items()},
            self.labels[position],
            self.num_targets[position].item(),
            sizes=tuple(cache.values("sizes", index).tolist()),
            hashes=tuple(cache.values("hashes", index).tolist()),
            has_label=not self.unlabelled_ids[index],
            soft_label=soft_label,
            teacher=self.teacher_outputs(index) if self.teacher_outputs else None,
            media=cache.media(index),
        )
