"""An engine runs passes and updates on a network. It knows nothing of tasks."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.models.batch import Batch
from tunewell.models.network import Network, Objective

Result = TypeVar("Result")


class Engine(Protocol):
    def passes(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Schedules a set of examples: the positions in `lengths` that go through together."""

    def backward(
        self, objective: Objective, examples: list[Example], share: float, key: tuple[int, int]
    ) -> Tensor:
        """Adds the gradient of `share` times the objective, and returns that value."""

    def gradient_norm(self) -> float: ...

    def update(self, learning_rate: float, gradient_scale: float) -> None:
        """One optimizer step on the scaled gradients, which are then cleared."""

    def infer(
        self, work: Callable[[Network, Batch], Result], examples: list[Example]
    ) -> Result: ...

    def weights(self) -> dict[str, Tensor]:
        """The trainable weights in fp32, by parameter name."""

    def slots(self) -> dict[str, Tensor]:
        """The optimizer's state, by `parameter name/slot`."""

    def restore(self, weights: dict[str, Tensor], slots: dict[str, Tensor]) -> None: ...
