"""The native engine for the CPU workers of one node, which share one copy of the trained weights.

DDP sends every gradient through a socket, and then every worker makes the same update, which
together can take as long as a short step. Here each weight has an owner, who alone updates it.
"""

import itertools

import torch
from torch import Tensor

from tunewell.engines import optimizers, pool
from tunewell.engines.native import Native, divide
from tunewell.models.weights.pieces import Joined

ALIGNMENT = 64  # bytes, so that no two workers write to one line of the cache


class Pooled(Native):
    """Without a pool, as on several nodes, it is the plain native engine."""

    _pooled = False

    def _join(self) -> None:
        world, weights = self.world, self._trained
        sizes = [-(-weight.nbytes // ALIGNMENT) * ALIGNMENT for weight in weights.values()]
        if (memory := pool.opened(world, world.size * sum(sizes))) is None:
            return super()._join()
        self._pooled, self._owners = True, divide(weights, world.size)
        self._own = {name: w for name, w in weights.items() if self._owners[name] == world.rank}
        # A place for each worker: the owner's holds the weight, and another's its gradient.
        self._places: dict[str, list[Tensor]] = {}
        starts = itertools.accumulate(sizes, initial=0)
        for (name, weight), start in zip(weights.items(), starts, strict=False):
            self._places[name] = places = [
                torch.frombuffer(
                    memory, dtype=weight.dtype, count=weight.numel(), offset=offset
                ).view(weight.shape)
                for offset in range(start, len(memory), sum(sizes))
            ]
            if name in self._own:
                places[world.rank].copy_(weight.detach())
            weight.data = places[self._owners[name]]
        world.gather(None)

    def update(self, learning_rate: float, scale: float = 1.0) -> Tensor | float:
        if not self._pooled:
            return super().update(learning_rate, scale)
        self._entangled, sent = True, set()
        for name, weight in self._trained.items():
            if weight.grad is not None and name not in self._own:
                self._places[name][self.world.rank].copy_(weight.grad)
                sent.add(name)
        for rank, names in enumerate(self.world.gather(sent)):
            for name in names & self._own.keys():
                weight, part = self._own[name], self._places[name][rank]
                weight.grad = part.clone() if weight.grad is None else weight.grad.add_(part)
        norm = super().update(learning_rate, scale * self.world.size)
        self.world.gather(None)  # no one reads a weight that is still being written
        return norm

    def gradient_norm(self) -> Tensor | float:
        if not self._pooled:
            return super().gradient_norm()
        return sum(self.world.gather(optimizers.squared_norm(self._own.values()).item())) ** 0.5

    def restore(self, weights: Joined, slots: Joined) -> None:
        self.world.gather(None)
        super().restore(weights, slots)
        self.world.gather(None)
