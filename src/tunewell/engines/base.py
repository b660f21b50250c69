"""The interface of an engine, and the parts that all engines share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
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

NamedTensors = Iterator[tuple[str, Tensor]]


class Engine(ABC):
    """Runs a network's micro-batches and optimizer updates on one worker.

    Every worker must call the same methods in the same order. A step is `forward` and `backward`
    for each micro-batch that `schedule` gives, then one `update`.
    """

    root: Callable[..., Any]  # the network, inside the engine's wrapper if it has one
    compiles = False  # An engine that compiles takes far longer for its first steps.
    _is_last_micro_batch = False

    def __init__(self, network: Network, compute_plan: ComputePlan, job: Job, world: World) -> None:
        self.network = network
        self.compute_plan = compute_plan
        self.settings = job.train
        self.world = world

    @property
    def reads_late(self) -> bool:
        """Whether a step's loss and gradient norm are read only once the next step is queued.

        That keeps an accelerator busy. fp16 can't wait so long: it must see each overflow at once.
        """
        return self.compute_plan.device != "cpu" and self.compute_plan.precision != "fp16"

    def schedule(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Split examples of these lengths into micro-batches, and return this worker's.

        Each is an array of indices into `lengths`. An empty one lets this worker take part in the
        others' collectives: the caller runs some example in its place, with a loss weight of zero.
        """
        by_rank = schedule(
            lengths,
            self.compute_plan.micro_batch_tokens,
            self.world.size,
            padded=not self.network.packed,
        )
        micro_batches = list(by_rank[self.world.rank])
        needed = max(map(len, by_rank)) if self.network.lockstep else 1
        while len(micro_batches) < needed:
            micro_batches.append(np.empty(0, np.int64))
        return micro_batches

    def choose_kept_graphs(self, tokens: list[int]) -> list[bool]:
        """Choose the micro-batches that keep their autograd graphs under gradient caching.

        Those need no second forward pass. `tokens` has the size of each micro-batch in the step,
        and the result has a flag for each.
        """
        return [False] * len(tokens)

    def forward(
        self, objective: Objective, examples: list[Example], key: tuple[int, int], last: bool
    ) -> Tensor:
        """Runs one micro-batch in training mode, and returns what `objective` gives.

        Args:
            objective: Computes a tensor, usually a loss, from the network and the batch.
            examples: The micro-batch.
            key: The run's seed and the step's number, which fix the dropout masks.
            last: Whether this micro-batch's backward pass will be the step's last.
        """
        if not self.network.training:
            self.network.train()
        self._is_last_micro_batch = last
        self._seed(seed_of(*key, examples[0].id))
        return self._call(objective, self._make_batch(examples, key))

    def backward(self, loss: Tensor) -> None:
        """Adds this loss's gradients to the step's, which end up summed over all workers."""
        if self.network.lockstep or self._is_last_micro_batch:
            self.world.collectives += 1
        # torch's wrappers average the gradients over the workers, and we want their sum.
        self._backward(loss * self.world.size)

    def infer(self, objective: Objective, examples: list[Example]) -> Tensor:
        """Runs one micro-batch in evaluation mode, without gradients."""
        if self.network.training:
            self.network.eval()
        with torch.no_grad():
            return self._call(objective, self._make_batch(examples, (0, 0)))

    def scalar(self, value: float) -> Tensor | float:
        """Return a number in a form that can vary between steps without causing a recompilation."""
        return value

    def read_later(self, *values: Tensor | float) -> Callable[[], list[float]]:
        """Starts copying scalars to the host, and returns a function that gives them.

        That function waits for the copies, but not for any work that was queued after them.
        """
        if self.compute_plan.device != "cuda":
            return lambda: [float(value) for value in values]
        copies = [v.to("cpu", non_blocking=True) if isinstance(v, Tensor) else v for v in values]
        copied = torch.cuda.Event()
        copied.record()

        def read() -> list[float]:
            copied.synchronize()
            return [float(copy) for copy in copies]

        return read

    def start_over(self, compute_plan: ComputePlan) -> bool:
        """Discard a failed step to repeat it under a new plan. Return False if unsupported."""
        return False

    @abstractmethod
    def update(self, learning_rate: float, scale: float = 1.0) -> Tensor | float:
        """Divides the gradients by `scale`, clips them, steps the optimizer and clears them.

        Returns their norm before clipping.
        """

    @abstractmethod
    def weights(self) -> NamedTensors:
        """Yield the names and fp32 values of the trainable weights that this worker saves.

        A sharded engine yields only its own shards, in the format of `pieces.piece`.
        """

    @abstractmethod
    def optimizer_state(self) -> NamedTensors:
        """Yields the optimizer state that this worker saves, with keys such as `NAME/exp_avg`."""

    @abstractmethod
    def restore(self, weights: Joined, optimizer_state: Joined) -> None:
        """Loads a checkpoint, whichever engine and number of workers wrote it."""

    def _seed(self, seed: int) -> None:
        """Seed the random draws that don't have a seed for each example, as in a fused kernel."""
        torch.manual_seed(seed)

    def _make_batch(self, examples: list[Example], key: tuple[int, int]) -> Batch:
        return Batch(examples, self.compute_plan.device, key)

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def _call(self, objective: Objective, batch: Batch) -> Tensor:
        """Compute `objective` on a batch through the engine's wrapper, in the plan's precision."""
        plan = self.compute_plan

        # Autocast begins inside the wrapper's forward, since DeepSpeed's would switch it off.
        def with_autocast(network: Network, batch: Batch) -> Tensor:
            if plan.precision == "fp32":
                return objective(network, batch)
            with torch.autocast(plan.device, plan.dtype):
                return objective(network, batch)

        self.world.activity += 1
        if self.network.lockstep:
            self.world.collectives += 1
        result: Tensor = self.root(with_autocast, batch)
        if plan.device == "mps":
            mps.bound_graph_cache()
        return result
