"""Divides a set of examples into this worker's micro-batches, and puts their outputs together."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from tunewell.console import Bar
from tunewell.data.examples import Example, segments_of
from tunewell.engines import Engine
from tunewell.models.batch import Batch
from tunewell.models.network import Network, Objective
from tunewell.tasks.base import CoupledTask, Task, split_loss


@dataclass(frozen=True)
class MicroBatch:
    """The examples that this worker gives the model in one forward pass."""

    positions: np.ndarray  # of its examples, within the whole set
    examples: list[Example]
    is_last: bool

    @property
    def is_filler(self) -> bool:
        """Whether this is a dummy micro-batch, run only to join the workers' collectives."""
        return len(self.positions) == 0


def split(engine: Engine, examples: list[Example]) -> list[MicroBatch]:
    """Return this worker's micro-batches of a set of examples, as the engine schedules them."""
    lengths = np.array([len(example) for example in examples])
    shortest = examples[lengths.argmin()]
    schedule = engine.schedule(lengths)
    return [
        MicroBatch(
            positions,
            [examples[position] for position in positions] or [shortest],
            is_last=number == len(schedule),
        )
        for number, positions in enumerate(schedule, 1)
    ]


def reading_ahead(
    engine: Engine, micro_batches: list[MicroBatch], key: tuple[int, int] = (0, 0)
) -> Iterator[MicroBatch]:
    """Yield each micro-batch while the media of the next one are being decoded."""
    media = engine.network.media
    for index, micro_batch in enumerate(micro_batches):
        if media:
            for wanted in micro_batches[index : index + 2]:
                media.read_ahead(wanted.examples, key)
        yield micro_batch


def longest(task: Task, examples: list[Example]) -> int:
    """Return the fewest tokens that a micro-batch must be able to hold for these examples."""
    scheduled = segments_of(examples) if isinstance(task, CoupledTask) else examples
    return max(map(len, scheduled))


class LossSums:
    """Adds up the task's loss and any further terms over a step's micro-batches."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self._task = task
        self._zero = engine.scalar(0.0)
        self._latest: dict[str, Tensor] = {}
        self.totals: dict[str, Any] = {}

    def loss(self, network: Network, batch: Batch) -> Tensor:
        """Return a batch's summed loss, and keep it and the task's further terms for `add`.

        The terms are kept here because an engine's wrapper may return nothing but the loss.
        """
        loss, others = split_loss(self._task.loss(network, batch))
        self._latest = {name: value.detach() for name, value in (others | {"loss": loss}).items()}
        return loss

    def add(self, weight: Tensor | float) -> None:
        """Add the latest micro-batch's sums to the totals, multiplied by a weight."""
        for name, value in self._latest.items():
            self.totals[name] = self.totals.get(name, self._zero) + value * weight


def gather_rows(engine: Engine, micro_batches: list[MicroBatch], rows: list[Tensor]) -> np.ndarray:
    """Collect all workers' output rows in the examples' order, without those of fillers."""
    local = [
        (micro_batch.positions, part.numpy())
        for micro_batch, part in zip(micro_batches, rows, strict=True)
        if not micro_batch.is_filler
    ]
    gathered = [pair for worker in engine.world.gather(local) for pair in worker]
    positions, parts = zip(*gathered, strict=True)
    # Outputs with a row for each token are padded with zeros to the longest micro-batch's.
    row_shape = np.max([part.shape[1:] for part in parts], axis=0).astype(int)
    ordered = np.zeros((sum(map(len, parts)), *row_shape), parts[0].dtype)
    for own, part in zip(positions, parts, strict=True):
        ordered[(own, *map(slice, part.shape[1:]))] = part
    return ordered


def predict_batches(
    engine: Engine, objective: Objective, examples: list[Example], title: str | None = "Evaluating"
) -> np.ndarray:
    """Run the model without gradients, and return a row of outputs for each example.

    `objective` computes those rows from the network and a batch. The workers share the work, and
    each gets all rows. With a `title`, a progress bar is shown.
    """
    micro_batches = split(engine, examples)
    rows = []
    with Bar(title, len(micro_batches)) if title else nullcontext() as bar:
        for done, micro_batch in enumerate(reading_ahead(engine, micro_batches), 1):
            rows.append(engine.infer(objective, micro_batch.examples).cpu())
            if bar:
                bar.show(done, f"{done / len(micro_batches):.0%}")
    return gather_rows(engine, micro_batches, rows)
