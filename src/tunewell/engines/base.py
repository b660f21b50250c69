"""What the loop may ask of an engine, and what all engines do alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.data.order import seed_of
from tunewell.data.steps import schedule
from tunewell.engines.team import Team
from tunewell.hardware.choices import Choices
from tunewell.job.schema import Job
from tunewell.models.batch import Batch
from tunewell.models.network import Network, Objective

Named = Iterator[tuple[str, Tensor]]


class Engine(ABC):
    """Every worker calls every method, in the same order."""

    root: Callable[..., Any]  # the network, in whatever wraps it
    _last = False

    def __init__(self, network: Network, choices: Choices, job: Job, team: Team) -> None:
        self.network, self.choices, self.settings, self.team = network, choices, job.train, team

    def passes(self, lengths: np.ndarray) -> list[np.ndarray]:
        """This worker's part of a set of examples: the positions that go through together.

        An empty pass keeps the worker in step with the others. It runs some example at no weight.
        """
        budget, padded = self.choices.micro_batch_tokens, not self.network.packed
        every = schedule(lengths, budget, self.team.size, padded=padded)
        own = every[self.team.rank]
        needed = max(map(len, every)) if self.network.in_step else 1
        return own + [np.empty(0, np.int64)] * (needed - len(own))

    def kept(self, tokens: list[int]) -> list[bool]:
        """Which of a step's passes may keep their graphs while the others run."""
        return [False] * len(tokens)

    def forward(
        self, work: Objective, examples: list[Example], key: tuple[int, int], last: bool
    ) -> Tensor:
        """A training pass. `last`: its backward pass will be the step's last."""
        if not self.network.training:
            self.network.train()
        self._last = last
        # For the draws that are not keyed by example: those inside a fused kernel.
        torch.manual_seed(seed_of(*key, examples[0].id))
        return self._call(work, Batch(examples, self.choices.device, key))

    def backward(self, loss: Tensor) -> None:
        """Adds this worker's part to the gradients, which torch's wrappers average."""
        self.team.meetings += self.network.in_step or self._last
        self._backward(loss * self.team.size)

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def infer(self, work: Objective, examples: list[Example]) -> Tensor:
        if self.network.training:
            self.network.eval()
        with torch.no_grad():
            return self._call(work, Batch(examples, self.choices.device))

    def _call(self, work: Objective, batch: Batch) -> Tensor:
        def precisely(network: Network, batch: Batch) -> Tensor:
            low = self.choices.precision != "fp32"
            with torch.autocast(self.choices.device, torch.bfloat16, enabled=low):
                return work(network, batch)

        self.team.activity += 1
        self.team.meetings += self.network.in_step
        result: Tensor = self.root(precisely, batch)
        return result

    @abstractmethod
    def update(self, learning_rate: float) -> float:
        """One clipped optimizer step, which clears the gradients. Returns their norm."""

    @abstractmethod
    def weights(self) -> Named:
        """The trainable weights by name, whole and in fp32, one at a time."""

    @abstractmethod
    def slots(self) -> Named:
        """The optimizer's state by `parameter name/slot`, likewise."""

    @abstractmethod
    def restore(self, weights: Mapping[str, Tensor], slots: Mapping[str, Tensor]) -> None: ...
