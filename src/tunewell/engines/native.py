"""The native engine: every worker holds the whole model, and DDP sums gradients once a step."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tunewell.data.examples import Example
from tunewell.engines import optimizers
from tunewell.engines.base import Engine, NamedTensors
from tunewell.engines.world import World
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job.schema import Job
from tunewell.models.fast import tables
from tunewell.models.network import Network, Objective
from tunewell.models.weights.pieces import Joined


class Native(Engine):
    """Trains with a whole copy of the model on each worker, under DDP if there are several."""

    def __init__(self, network: Network, compute_plan: ComputePlan, job: Job, world: World) -> None:
        super().__init__(network, compute_plan, job, world)
        self.root = network
        self._trainable = network.trained()
        # This worker updates these weights. In `Pooled` they are a subset.
        self._owned = self._trainable
        self._sparse_tables: list[nn.Parameter] = []
        if compute_plan.device == "cpu":
            self._sparse_tables = tables.use_sparse_gradients(network)
        self._ddp: DistributedDataParallel | None = None
        # Once another worker or the optimizer has seen a part of a step, it can't be repeated.
        self._step_is_committed = False
        if world.size > 1 and self._trainable:
            self._connect_workers()

    def _connect_workers(self) -> None:
        """Wrap the network in DDP, and have gradients accumulate directly in DDP's buckets."""
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
        # DDP moves each gradient that it finds into its bucket, which shows us the place there.
        for weight in self._trainable.values():
            weight.grad = weight.new_zeros(()).expand_as(weight)
        self._ddp = DistributedDataParallel(
            self.network,
            init_sync=False,  # every worker has loaded the same weights
            broadcast_buffers=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        for weight in self._trainable.values():
            weight.register_hook(partial(_accumulate_in_bucket, weakref.ref(weight), weight.grad))
            weight.grad = None

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        return optimizers.build(self._owned.values(), self.settings)

    def choose_kept_graphs(self, tokens: list[int]) -> list[bool]:
        """Keep the autograd graphs of as many of the last micro-batches as fit in memory."""
        self._step_is_committed = self.world.size > 1  # the caller is about to gather the outputs
        tokens_to_end = list(itertools.accumulate(reversed(tokens)))[::-1]
        keep = [total <= self.compute_plan.kept_tokens for total in tokens_to_end]
        # DDP arms its all-reduce in the step's last forward pass, so it needs one to be replayed.
        keep[-1] = self._ddp is None
        return keep

    def forward(
        self, objective: Objective, examples: list[Example], key: tuple[int, int], last: bool
    ) -> Tensor:
        self.root = self._ddp or self.network
        if self._ddp and not last:
            with self._ddp.no_sync():
                return super().forward(objective, examples, key, last)
        return super().forward(objective, examples, key, last)

    def infer(self, objective: Objective, examples: list[Example]) -> Tensor:
        self.root = self.network
        return super().infer(objective, examples)

    def _backward(self, loss: Tensor) -> None:
        if self._is_last_micro_batch and self.world.size > 1:
            self._step_is_committed = True
        loss.backward()

    def start_over(self, compute_plan: ComputePlan) -> bool:
        if self._step_is_committed:
            return False
        if compute_plan.recompute and not self.compute_plan.recompute:
            self.network.recompute_activations()
        self.compute_plan = compute_plan
        self.network.zero_grad()
        return True

    def gradient_norm(self) -> Tensor | float:
        """Return the global gradient norm. With `reads_late`, it stays a tensor on the device."""
        norm = optimizers.squared_grad_norm(self._trainable.values()).sqrt()
        return norm if self.reads_late else norm.item()

    def update(self, learning_rate: float, scale: float = 1.0) -> Tensor | float:
        norm = self.gradient_norm() / scale
        self._step_is_committed = True
        table_grads = [
            (table, table.grad) for table in self._sparse_tables if table.grad is not None
        ]
        optimizers.step(self._optimizer, learning_rate, norm, self.settings.clip, scale)
        for weight in self._trainable.values():
            weight.grad = None
        # An embedding table keeps its dense gradient, for the next step to add rows to.
        for table, grad in table_grads:
            table.grad = grad.zero_()
        self._step_is_committed = False
        return norm

    @cached_property
    def _weights_to_save(self) -> dict[str, nn.Parameter]:
        """The weights that this worker writes into a checkpoint."""
        ranks = assign_ranks(self._trainable, self.world.size)
        return {name: w for name, w in self._trainable.items() if ranks[name] == self.world.rank}

    def weights(self) -> NamedTensors:
        return ((name, weight.detach()) for name, weight in self._weights_to_save.items())

    def optimizer_state(self) -> NamedTensors:
        return optimizers.optimizer_state(self._optimizer, self._weights_to_save)

    @torch.no_grad()
    def restore(self, weights: Joined, optimizer_state: Joined) -> None:
        for name, weight in self._owned.items():
            weight.copy_(weights[name])
        keys = [key for key in optimizer_state if optimizers.weight_name(key) in self._owned]
        optimizers.restore(
            self._optimizer, self._owned, ((key, optimizer_state[key]) for key in keys)
        )


def _accumulate_in_bucket(weight_ref: Callable[[], Any], bucket_view: Any, _: Tensor) -> None:
    """A gradient hook that has autograd accumulate in DDP's bucket, and not in a second copy.

    A weight that a step doesn't reach still gets no gradient, so the optimizer leaves it alone.
    """
    weight = weight_ref()
    if weight.grad is None:
        weight.grad = bucket_view.zero_()


def assign_ranks(weights: Mapping[str, Tensor], world_size: int) -> dict[str, int]:
    """Spreads weights evenly over ranks: the largest first, each to the rank that has least."""
    loads = [0] * world_size
    ranks = {}
    for name in sorted(weights, key=lambda name: -weights[name].numel()):
        rank = loads.index(min(loads))
        ranks[name] = rank
        loads[rank] += weights[name].numel()
    return ranks
