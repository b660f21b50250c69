"""What the loop may ask of an engine, and what all engines do alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.data.order import seed_of
from tunewell.data.steps import schedule
from tunewell.engines.world import World
from tunewell.hardware import mps
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job.schema import Job
from tunewell.models.batch import Batch
from tunewell.models.network import Network, Objective
from tunewell.models.weights.pieces import Joined

Named = Iterator[tuple[str, Tensor]]


class Engine(ABC):
    """Every worker calls every method, in the same order."""

    root: Callable[..., Any]  # the network, in whatever wraps it
    _last = False
    compiles = False  # its first steps take far longer than the others

    @property
    def reads_late(self) -> bool:
        """Whether a step's figures are read only after the next has been set off."""
        return self.compute_plan.device != "cpu" and self.compute_plan.precision != "fp16"

    def __init__(self, network: Network, compute_plan: ComputePlan, job: Job, world: World) -> None:
        self.network, self.compute_plan, self.settings, self.world = (
            network,
            compute_plan,
            job.train,
            world,
        )

    def passes(self, lengths: np.ndarray) -> list[np.ndarray]:
        """This worker's part of a set of examples: the positions that go through together.

        An empty pass keeps the worker in step with the others. It runs some example at no weight.
        """
        budget, padded = self.compute_plan.micro_batch_tokens, not self.network.packed
        every = schedule(lengths, budget, self.world.size, padded=padded)
        own = every[self.world.rank]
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
        self._seed(seed_of(*key, examples[0].id))
        return self._call(work, self._batch(examples, key))

    def _seed(self, seed: int) -> None:
        """For the draws that are not keyed by example: those inside a fused kernel."""
        torch.manual_seed(seed)

    def _batch(self, examples: list[Example], key: tuple[int, int]) -> Batch:
        return Batch(examples, self.compute_plan.device, key)

    def scalar(self, value: float) -> Tensor | float:
        """A number that varies from step to step, to compute with."""
        return value

    def later(self, *values: Tensor | float) -> Callable[[], list[float]]:
        """Sets off their way to the host. The call waits for them, and for no later work."""
        if self.compute_plan.device != "cuda":
            return lambda: [float(value) for value in values]
        copies = [v.to("cpu", non_blocking=True) if isinstance(v, Tensor) else v for v in values]
        arrival = torch.cuda.Event()
        arrival.record()

        def read() -> list[float]:
            arrival.synchronize()
            return [float(copy) for copy in copies]

        return read

    def start_over(self, compute_plan: ComputePlan) -> bool:
        """Forgets a step that broke off, to repeat it under other choices. False if it can't."""
        return False

    def backward(self, loss: Tensor) -> None:
        """Adds this worker's part to the gradients, which torch's wrappers average."""
        self.world.meetings += self.network.in_step or self._last
        self._backward(loss * self.world.size)

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def infer(self, work: Objective, examples: list[Example]) -> Tensor:
        if self.network.training:
            self.network.eval()
        with torch.no_grad():
            return self._call(work, self._batch(examples, (0, 0)))

    def _call(self, work: Objective, batch: Batch) -> Tensor:
        def precisely(network: Network, batch: Batch) -> Tensor:
            low, device = self.compute_plan.precision != "fp32", self.compute_plan.device
            with torch.autocast(device, self.compute_plan.dtype) if low else nullcontext():
                return work(network, batch)

        self.world.activity += 1
        self.world.meetings += self.network.in_step
        result: Tensor = self.root(precisely, batch)
        if self.compute_plan.device == "mps":
            mps.bound_graph_cache()
        return result

    @abstractmethod
    def update(self, learning_rate: float, scale: float = 1.0) -> Tensor | float:
        """One clipped step on the gradients over `scale`, which clears them. Returns their norm."""

    @abstractmethod
    def weights(self) -> Named:
        """This worker's share of the trainable weights, in fp32: whole ones, or `pieces`."""

    @abstractmethod
    def slots(self) -> Named:
        """The optimizer's state by `parameter name/slot`, likewise."""

    @abstractmethod
    def restore(self, weights: Joined, slots: Joined) -> None: ...
