"""The native engine: every worker holds the whole model, and DDP adds gradients once a step."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tunewell.data.examples import Example
from tunewell.engines import optimizers
from tunewell.engines.base import Engine, Named
from tunewell.engines.world import World
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job.schema import Job
from tunewell.models.fast import tables
from tunewell.models.network import Network, Objective
from tunewell.models.weights.pieces import Joined


class Native(Engine):
    def __init__(self, network: Network, compute_plan: ComputePlan, job: Job, world: World) -> None:
        super().__init__(network, compute_plan, job, world)
        self._trained = self._own = network.trained()  # it updates those that it owns
        self.root = network
        self._tables = tables.by_rows(network) if compute_plan.device == "cpu" else []
        self._ddp: DistributedDataParallel | None = None
        self._entangled = False  # others have seen a part of this step, or the weights have
        if world.size > 1:
            self._join()

    def _join(self) -> None:
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
        for weight in self._trained.values():  # DDP moves a gradient that it finds into its bucket
            weight.grad = weight.new_zeros(()).expand_as(weight)
        # Every worker has loaded the same weights, so none need be sent.
        self._ddp = DistributedDataParallel(
            self.network,
            init_sync=False,
            broadcast_buffers=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        for weight in self._trained.values():
            weight.register_hook(partial(_accumulate_in_bucket, weakref.ref(weight), weight.grad))
            weight.grad = None

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        return optimizers.build(self._own.values(), self.settings)

    def kept(self, tokens: list[int]) -> list[bool]:
        """The last passes that fit. DDP starts adding up at the forward of a step's last pass."""
        self._entangled = self.world.size > 1  # by the gathering of the outputs
        held = list(itertools.accumulate(reversed(tokens)))[::-1]
        fits = [total <= self.compute_plan.kept_tokens for total in held]
        return [*fits[:-1], self._ddp is None]

    def forward(
        self, work: Objective, examples: list[Example], key: tuple[int, int], last: bool
    ) -> Tensor:
        self.root = self._ddp or self.network
        with self._ddp.no_sync() if self._ddp and not last else nullcontext():
            return super().forward(work, examples, key, last)

    def infer(self, work: Objective, examples: list[Example]) -> Tensor:
        self.root = self.network
        return super().infer(work, examples)

    def _backward(self, loss: Tensor) -> None:
        self._entangled |= self._last and self.world.size > 1
        loss.backward()

    def start_over(self, compute_plan: ComputePlan) -> bool:
        if self._entangled:
            return False
        if compute_plan.recompute and not self.compute_plan.recompute:
            self.network.recompute_activations()
        self.compute_plan = compute_plan
        self.network.zero_grad()
        return True

    def gradient_norm(self) -> Tensor | float:
        norm = optimizers.squared_norm(self._trained.values()).sqrt()
        return norm if self.reads_late else norm.item()

    def update(self, learning_rate: float, scale: float = 1.0) -> Tensor | float:
        self._entangled, norm = True, self.gradient_norm() / scale
        kept = [(table, table.grad) for table in self._tables if table.grad is not None]
        optimizers.step(self._optimizer, learning_rate, norm, self.settings.clip, scale)
        for weight in self._trained.values():
            weight.grad = None
        for table, grad in kept:
            table.grad = grad.zero_()
        self._entangled = False
        return norm

    @cached_property
    def _saved(self) -> dict[str, nn.Parameter]:
        """The weights that this worker writes into a checkpoint."""
        owners = divide(self._trained, self.world.size)
        return {name: w for name, w in self._trained.items() if owners[name] == self.world.rank}

    def weights(self) -> Named:
        return ((name, weight.detach()) for name, weight in self._saved.items())

    def slots(self) -> Named:
        return optimizers.slots(self._optimizer, self._saved)

    @torch.no_grad()
    def restore(self, weights: Joined, slots: Joined) -> None:
        for name, weight in self._own.items():
            weight.copy_(weights[name])
        own = ((key, slots[key]) for key in slots if key.rpartition("/")[0] in self._own)
        optimizers.restore(self._optimizer, self._own, own)


def _accumulate_in_bucket(weight: Callable[[], Any], place: Any, _: Tensor) -> None:
    """Before a step's first gradient for a weight, which autograd would keep beside the bucket.

    A weight that a step doesn't reach still has none, so the optimizer leaves it alone.
    """
    if weight().grad is None:
        weight().grad = place.zero_()


def divide(weights: Mapping[str, Tensor], workers: int) -> dict[str, int]:
    """An owner for each weight: the largest first, each to the worker that has least."""
    loads, owners = [0] * workers, {}
    for name in sorted(weights, key=lambda name: -weights[name].numel()):
        owners[name] = rank = loads.index(min(loads))
        loads[rank] += weights[name].numel()
    return owners
