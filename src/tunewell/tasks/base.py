"""What the loop and the commands need from a task."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np
from torch import Tensor

from tunewell.data.cache import Encoded
from tunewell.data.examples import Example, Examples
from tunewell.data.rows import BadRow, Chunk
from tunewell.models.batch import Batch
from tunewell.models.network import Network, Objective

Parsed = TypeVar("Parsed")
# Runs the model on examples without learning. The work gives a row for each example of a batch,
# and the sweep gives each example's row once, in order.
PredictBatches = Callable[[Objective, list[Example]], np.ndarray]


@dataclass
class Evaluation:
    scores: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)  # for a person: classes, samples


class Task(Protocol):
    wanted: list[str]  # the columns that `encode` reads
    stop_ids: list[int]  # the tokens that end an answer

    @property
    def metrics(self) -> dict[str, bool]:
        """Whether higher is better. The first is the default."""

    def encode(self, chunk: Chunk) -> Encoded: ...

    def loss(self, network: Network, batch: Batch) -> Tensor:
        """Summed over the batch's targets."""

    def probe(self, network: Network, batch: Batch) -> Tensor:
        """A number that depends on all the model's outputs and on no label, for the self-check."""

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation: ...

    def describe(self, example: Example) -> dict[str, Any]:
        """`text`, what of it is `supervised`, and both as `pieces` of (text, is supervised)."""


@runtime_checkable
class Coupled(Protocol):
    """A task whose loss needs the outputs of a whole step at once."""

    def outputs(self, network: Network, batch: Batch) -> Tensor:
        """A row for each segment."""

    def coupled_loss(self, outputs: Tensor, examples: list[Example]) -> Tensor: ...


def parse_rows(
    chunk: Chunk, roles: dict[str, list[str]], parse: Callable[[dict[str, list[Any]]], Parsed]
) -> tuple[dict[int, Parsed], dict[int, BadRow]]:
    """Each row's result or its fault, by position."""
    parsed, faults = {}, dict(chunk.faults)
    for position, row in enumerate(chunk.rows(roles)):
        if position not in faults:
            try:
                parsed[position] = parse(row)
            except BadRow as fault:
                faults[position] = fault
    return parsed, faults
