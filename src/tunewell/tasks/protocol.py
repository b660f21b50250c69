"""What the loop and the commands need from a task."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import Tensor

from tunewell.data.cache import Encoded
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk
from tunewell.models.batch import Batch
from tunewell.models.network import Network

Parsed = TypeVar("Parsed")


class Task(Protocol):
    metrics: dict[str, bool]  # whether higher is better; the first is the default
    wanted: list[str]  # the columns that `encode` reads
    stop_ids: list[int]  # the tokens that end an answer

    def encode(self, chunk: Chunk) -> Encoded: ...

    def loss(self, network: Network, batch: Batch) -> Tensor:
        """Summed over the batch's targets."""

    def tally(self, network: Network, batch: Batch) -> np.ndarray:
        """Figures that add up over batches, however the rows are split."""

    def scores(self, tally: np.ndarray) -> dict[str, float]: ...

    def describe(self, example: Example) -> dict[str, Any]:
        """`text`, what of it is `supervised`, and both as `pieces` of (text, is supervised)."""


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
