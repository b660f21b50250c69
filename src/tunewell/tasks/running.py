"""The interfaces through which a task runs the model, whatever the engine and the workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    import numpy as np

    from tunewell.data.examples import Example
    from tunewell.models.network import Objective

    # Runs the model on examples without gradients, on all workers. The objective returns a row
    # for each example of a batch, and the result has each example's row once, in order.
    PredictBatches = Callable[[Objective, list[Example]], np.ndarray]

Value = TypeVar("Value")


class Runner(Protocol):
    """Runs the model without gradients on all workers, for evaluation and for rollouts."""

    device: str
    steps: int  # The number of steps in the whole run.
    is_dry_run: bool  # True if the step is only being timed, so no user's code may be called.

    def __call__(self, objective: Objective, examples: list[Example]) -> np.ndarray:
        """Return the objective's row for each example, in order."""

    def untuned(self, objective: Objective, examples: list[Example]) -> np.ndarray:
        """Return the objective's row for each example, from the model that the run started with."""

    def from_main(self, decide: Callable[[], Value]) -> Value:
        """Call a function on the main worker, and return its result on all workers."""
