"""FSDP2: weights, gradients and optimizer state are sharded, and a layer is gathered as it runs."""

import math
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from tunewell.data.examples import Example
from tunewell.engines import optimizers
from tunewell.engines.base import Engine, Named
from tunewell.engines.team import Team
from tunewell.hardware.choices import Choices
from tunewell.job.schema import Job
from tunewell.models import hollow
from tunewell.models.network import Network, Objective


class Fsdp2(Engine):
    """The optimizer works on plain views of this worker's rows of each weight."""

    def __init__(self, network: Network, choices: Choices, job: Job, team: Team) -> None:
        super().__init__(network, choices, job, team)
        mesh = init_device_mesh(choices.device, (team.size,))
        for module in (*hollow.layers_of(network.model).values(), network):
            hollow.fill(module.parameters())
            fully_shard(module, mesh=mesh)
        network.in_step, self.root = True, network
        self._sharded: dict[str, DTensor] = network.trained()  # type: ignore[assignment]
        # Adafactor's statistics span a weight's rows, so it updates whole weights, one at a time.
        self._whole = job.train.optimizer == "adafactor"
        self._own = {name: weight.to_local().detach() for name, weight in self._sharded.items()}
        self._optimizer = optimizers.build(self._own.values(), self.settings)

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
        dist.all_reduce(squared)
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
            own.data = rows.copy_(self._rows(own.data))

    def _gathered(self, name: str, rows: Tensor) -> Tensor:
        like = self._sharded[name]
        return DTensor.from_local(
            rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        ).full_tensor()

    def _rows(self, whole: Tensor) -> Tensor:
        size = math.ceil(len(whole) / self.team.size)
        return whole[self.team.rank * size : (self.team.rank + 1) * size]

    def weights(self) -> Named:
        return ((name, weight.detach().full_tensor()) for name, weight in self._sharded.items())  # type: ignore[attr-defined]

    def slots(self) -> Named:
        for key, value in optimizers.slots(self._optimizer, self._own):
            sharded = value.ndim and not self._whole
            yield key, self._gathered(key.rpartition("/")[0], value) if sharded else value

    @torch.no_grad()
    def restore(self, weights: Mapping[str, Tensor], slots: Mapping[str, Tensor]) -> None:
        for name, weight in self._sharded.items():
            weight.to_local().copy_(self._rows(weights[name]))

        def own_slots() -> Iterator[tuple[str, Tensor]]:
            for key, value in slots.items():
                yield key, self._rows(value) if value.ndim and not self._whole else value

        optimizers.restore(self._optimizer, self._own, own_slots())
