"""The FSDP2 engine: weights, gradients and optimizer state are sharded by rows.

A layer's weights are gathered while it runs.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tunewell.data.examples import Example
from tunewell.engines import optimizers
from tunewell.engines.base import Engine, NamedTensors
from tunewell.engines.native import assign_ranks
from tunewell.engines.world import World
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job.schema import Job
from tunewell.models.network import Network, Objective
from tunewell.models.weights import lazy, pieces


class Fsdp2(Engine):
    """Trains with FSDP2, which gives each worker some rows of every weight.

    The optimizer works on plain views of this worker's rows, not on DTensors. With several
    `replicas` (hybrid sharding), each node shards a copy of the model, and the nodes sum their
    gradients once a step.
    """

    def __init__(self, network: Network, compute_plan: ComputePlan, job: Job, world: World) -> None:
        super().__init__(network, compute_plan, job, world)
        self._num_shards = world.size // compute_plan.replicas
        self._replica_rank, self._shard_rank = divmod(world.rank, self._num_shards)
        mesh = _make_mesh(compute_plan, self._num_shards)
        self._shard_group = mesh.get_group("shard")
        # Each layer is sharded before the next is read, so the model is never whole in memory.
        for module in (*lazy.layers_of(network.model).values(), network):
            lazy.materialize(module.parameters())
            fully_shard(module, mesh=mesh, mp_policy=_precision_policy(compute_plan))
        self.root = network
        network.lockstep = True
        self._sharded: dict[str, DTensor] = network.trained()  # type: ignore[assignment]
        self._local = {name: weight.to_local().detach() for name, weight in self._sharded.items()}
        self._optimizer = optimizers.build(self._local.values(), self.settings)
        # Adafactor's statistics span all rows of a weight, so it can't update a shard alone.
        self._updates_full_weights = job.train.optimizer == "adafactor"

    def _backward(self, loss: Tensor) -> None:
        assert isinstance(self.network, FSDPModule)
        self.network.set_requires_all_reduce(self._is_last_micro_batch)
        loss.backward()

    def infer(self, objective: Objective, examples: list[Example]) -> Tensor:
        result = super().infer(objective, examples)
        assert isinstance(self.network, FSDPModule)
        # Otherwise the root module keeps gathered weights, which `restore` would not overwrite.
        self.network.reshard()
        return result

    @torch.no_grad()
    def update(self, learning_rate: float, scale: float = 1.0) -> Tensor | float:
        for name, weight in self._sharded.items():
            local = self._local[name]
            local.data = weight.to_local()
            local.grad = None if weight.grad is None else weight.grad.to_local()  # type: ignore[attr-defined]
            weight.grad = None
        norm = self._gradient_norm() / scale
        if self._updates_full_weights:
            self._update_full_weights(learning_rate, norm, scale)
        else:
            optimizers.step(self._optimizer, learning_rate, norm, self.settings.clip, scale)
        return norm

    def _gradient_norm(self) -> Tensor | float:
        squared = optimizers.squared_grad_norm(self._local.values())
        dist.all_reduce(squared, group=self._shard_group)
        norm = squared.sqrt()
        return norm if self.reads_late else norm.item()

    def _update_full_weights(
        self, learning_rate: float, norm: Tensor | float, scale: float
    ) -> None:
        """Gathers and updates one weight at a time, and keeps this worker's rows of the result."""
        grads = {name: local.grad for name, local in self._local.items() if local.grad is not None}
        self._optimizer.zero_grad()
        for name, grad in grads.items():
            weight = self._local[name]
            rows = weight.data
            weight.data = self._all_gather(name, rows)
            weight.grad = self._all_gather(name, grad)
            optimizers.step(self._optimizer, learning_rate, norm, self.settings.clip, scale)
            rows.copy_(weight.data.flatten()[self._span(name)].view_as(rows))
            weight.data = rows

    def _all_gather(self, name: str, rows: Tensor) -> Tensor:
        like = self._sharded[name]
        return DTensor.from_local(
            rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        ).full_tensor()

    def _span(self, name: str) -> slice:
        """Returns where this worker's rows lie among a weight's flattened values."""
        weight = self._sharded[name]
        rows_per_shard = math.ceil(weight.shape[0] / self._num_shards)
        start = self._shard_rank * rows_per_shard * math.prod(weight.shape[1:])
        return slice(start, start + weight.to_local().numel())

    def _weights_to_save(self) -> dict[str, Tensor]:
        """Return the weight shards that this worker saves. Replicas divide the weights up."""
        replicas = assign_ranks(self._sharded, self.compute_plan.replicas)
        return {name: w for name, w in self._local.items() if replicas[name] == self._replica_rank}

    def weights(self) -> NamedTensors:
        for name in self._weights_to_save():
            weight = self._sharded[name]
            yield from pieces.piece(name, weight.to_local(), self._span(name).start, weight.shape)

    def optimizer_state(self) -> NamedTensors:
        for key, value in optimizers.optimizer_state(self._optimizer, self._weights_to_save()):
            if self._is_sharded_slot(value.shape):
                name = optimizers.weight_name(key)
                shape = self._sharded[name].shape
                yield from pieces.piece(key, value, self._span(name).start, shape)
            elif self._shard_rank == 0:  # every shard has the same value
                yield key, value

    def _is_sharded_slot(self, shape: tuple[int, ...]) -> bool:
        """Return whether optimizer state of this shape is sharded like its weight."""
        return len(shape) > 0 and not self._updates_full_weights

    @torch.no_grad()
    def restore(self, weights: pieces.Joined, optimizer_state: pieces.Joined) -> None:
        for name, weight in self._sharded.items():
            weight.to_local().copy_(self._read_rows(weights, name, name))
        optimizers.restore(
            self._optimizer, self._local, self._read_optimizer_state(optimizer_state)
        )

    def _read_optimizer_state(self, optimizer_state: pieces.Joined) -> NamedTensors:
        for key, shape in optimizer_state.shapes.items():
            if self._is_sharded_slot(shape):
                yield key, self._read_rows(optimizer_state, key, optimizers.weight_name(key))
            else:
                yield key, optimizer_state[key]

    def _read_rows(self, stored: pieces.Joined, key: str, name: str) -> Tensor:
        """Reads this worker's rows of `stored[key]`, which is sharded like the weight `name`."""
        span = self._span(name)
        return stored.stretch(key, span.start, span.stop).view_as(self._local[name])


def _make_mesh(compute_plan: ComputePlan, num_shards: int) -> DeviceMesh:
    if compute_plan.replicas == 1:
        return init_device_mesh(compute_plan.device, (num_shards,), mesh_dim_names=("shard",))
    shape = (compute_plan.replicas, num_shards)
    return init_device_mesh(compute_plan.device, shape, mesh_dim_names=("replica", "shard"))


def _precision_policy(compute_plan: ComputePlan) -> MixedPrecisionPolicy:
    """Build FSDP2's mixed-precision policy.

    Weights are gathered and used in the low precision, while the shards and their gradients stay in
    fp32.
    """
    if compute_plan.precision == "fp32":
        return MixedPrecisionPolicy()
    # A sum in fp16 could overflow. Replicas accumulate a whole step in the reduce type, so they
    # use fp32 too. It costs them little, since gradients cross between nodes only once a step.
    reduce_dtype = torch.float32
    if compute_plan.precision == "bf16" and compute_plan.replicas == 1:
        reduce_dtype = torch.bfloat16
    return MixedPrecisionPolicy(compute_plan.dtype, reduce_dtype, cast_forward_inputs=False)
