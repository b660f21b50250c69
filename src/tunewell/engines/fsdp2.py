"""FSDP2: weights, gradients and optimizer state are sharded, and a layer is gathered as it runs."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tunewell.data.examples import Example
from tunewell.engines import optimizers
from tunewell.engines.base import Engine, Named
from tunewell.engines.native import divide
from tunewell.engines.world import World
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job.schema import Job
from tunewell.models.network import Network, Objective
from tunewell.models.weights import lazy, pieces


class Fsdp2(Engine):
    """The optimizer works on plain views of this worker's rows of each weight.

    With several `replicas`, each node shards a copy, and the nodes add gradients once a step.
    """

    def __init__(self, network: Network, compute_plan: ComputePlan, job: Job, world: World) -> None:
        super().__init__(network, compute_plan, job, world)
        self._shards = world.size // compute_plan.replicas
        self._replica, self._shard = divmod(world.rank, self._shards)
        if compute_plan.replicas > 1:
            shape, names = (compute_plan.replicas, self._shards), ("replica", "shard")
            mesh = init_device_mesh(compute_plan.device, shape, mesh_dim_names=names)
        else:
            mesh = init_device_mesh(compute_plan.device, (world.size,), mesh_dim_names=("shard",))
        self._shard_group = mesh.get_group("shard")
        for module in (*lazy.layers_of(network.model).values(), network):
            lazy.materialize(module.parameters())
            fully_shard(module, mesh=mesh, mp_policy=_policy(compute_plan))
        network.in_step, self.root = True, network
        self._sharded: dict[str, DTensor] = network.trained()  # type: ignore[assignment]
        # Adafactor's statistics span a weight's rows, so it updates whole weights, one at a time.
        self._whole = job.train.optimizer == "adafactor"
        self._own = {name: weight.to_local().detach() for name, weight in self._sharded.items()}
        self._optimizer = optimizers.build(self._own.values(), self.settings)

    def _backward(self, loss: Tensor) -> None:
        assert isinstance(self.network, FSDPModule)
        self.network.set_requires_all_reduce(self._last)
        loss.backward()

    def infer(self, work: Objective, examples: list[Example]) -> Tensor:
        result = super().infer(work, examples)
        assert isinstance(self.network, FSDPModule)
        self.network.reshard()  # or the root would keep weights that `restore` then misses
        return result

    @torch.no_grad()
    def update(self, learning_rate: float, scale: float = 1.0) -> Tensor | float:
        for name, weight in self._sharded.items():
            self._own[name].data = weight.to_local()
            self._own[name].grad = None if weight.grad is None else weight.grad.to_local()  # type: ignore[attr-defined]
            weight.grad = None
        squared = optimizers.squared_norm(self._own.values())
        dist.all_reduce(squared, group=self._shard_group)
        norm = (squared.sqrt() if self.reads_late else squared.sqrt().item()) / scale
        if self._whole:
            self._update_whole(learning_rate, norm, scale)
        else:
            optimizers.step(self._optimizer, learning_rate, norm, self.settings.clip, scale)
        return norm

    def _update_whole(self, learning_rate: float, norm: Tensor | float, scale: float) -> None:
        grads = {name: own.grad for name, own in self._own.items() if own.grad is not None}
        self._optimizer.zero_grad()
        for name, grad in grads.items():
            own, rows = self._own[name], self._own[name].data
            own.data = self._gathered(name, rows)
            own.grad = self._gathered(name, grad)
            optimizers.step(self._optimizer, learning_rate, norm, self.settings.clip, scale)
            own.data = rows.copy_(own.data.flatten()[self._span(name)].view_as(rows))

    def _gathered(self, name: str, rows: Tensor) -> Tensor:
        like = self._sharded[name]
        return DTensor.from_local(
            rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        ).full_tensor()

    def _span(self, name: str) -> slice:
        """This worker's rows of a weight, among its flattened values."""
        rows, *others = self._sharded[name].shape
        start = self._shard * math.ceil(rows / self._shards) * math.prod(others)
        return slice(start, start + self._sharded[name].to_local().numel())

    def _saved(self) -> dict[str, Tensor]:
        """The rows that this worker writes into a checkpoint. Replicas take turns."""
        owners = divide(self._sharded, self.compute_plan.replicas)
        return {name: own for name, own in self._own.items() if owners[name] == self._replica}

    def weights(self) -> Named:
        for name in self._saved():
            weight = self._sharded[name]
            yield from pieces.piece(name, weight.to_local(), self._span(name).start, weight.shape)

    def slots(self) -> Named:
        for key, value in optimizers.slots(self._optimizer, self._saved()):
            name = key.rpartition("/")[0]
            if value.ndim and not self._whole:
                yield from pieces.piece(
                    key, value, self._span(name).start, self._sharded[name].shape
                )
            elif self._shard == 0:
                yield key, value

    @torch.no_grad()
    def restore(self, weights: pieces.Joined, slots: pieces.Joined) -> None:
        def own_rows(stored: pieces.Joined, key: str, name: str) -> Tensor:
            span = self._span(name)
            return stored.stretch(key, span.start, span.stop).view_as(self._own[name])

        def own_slots() -> Iterator[tuple[str, Tensor]]:
            for key, shape in slots.shapes.items():
                is_sharded = shape and not self._whole
                yield (
                    key,
                    own_rows(slots, key, key.rpartition("/")[0]) if is_sharded else slots[key],
                )

        for name, weight in self._sharded.items():
            weight.to_local().copy_(own_rows(weights, name, name))
        optimizers.restore(self._optimizer, self._own, own_slots())


def _policy(compute_plan: ComputePlan) -> MixedPrecisionPolicy:
    """Weights travel and compute in the low precision. Shards and their gradients stay in fp32."""
    if compute_plan.precision == "fp32":
        return MixedPrecisionPolicy()
    # A sum in fp16 could overflow. And replicas add up a whole step in the type that travels,
    # which costs them little: between nodes it travels only once.
    in_bf16 = compute_plan.precision == "bf16" and compute_plan.replicas == 1
    reduce_dtype = torch.bfloat16 if in_bf16 else torch.float32
    return MixedPrecisionPolicy(compute_plan.dtype, reduce_dtype, cast_forward_inputs=False)
