"""The native engine for the CPU workers of one node, which share one copy of the trained weights.

DDP sends every gradient through a socket, and then every worker makes the same update. Together
that can take as long as a short step. Here each weight has an owner, which alone updates it.

The shared memory has a region for each rank, and each region a buffer for each weight. The owner's
buffer holds the weight itself. The other ranks leave their gradients for it in theirs.
"""

import math
import mmap

import torch
from torch import Tensor

from tunewell.engines import optimizers, shared_memory
from tunewell.engines.native import Native, assign_ranks
from tunewell.models.weights.pieces import Joined

ALIGNMENT = 64  # bytes, so that no two workers write to one cache line


class Pooled(Native):
    """Trains CPU workers on one copy of the weights in shared memory, each updating a part.

    Where the workers can't share memory, as on several nodes, it behaves like `Native`.
    """

    shares_memory = False

    def _connect_workers(self) -> None:
        """Move the trainable weights into shared memory, or fall back on DDP if that fails."""
        world = self.world
        weights = self._trainable
        region_size = sum(_buffer_size(weight) for weight in weights.values())
        memory = shared_memory.allocate(world, world.size * region_size)
        if memory is None:
            super()._connect_workers()
            return
        self.shares_memory = True
        owner_ranks = assign_ranks(weights, world.size)
        self._owned = {name: w for name, w in weights.items() if owner_ranks[name] == world.rank}
        self._buffers: dict[str, list[Tensor]] = {}  # by the weight's name, then by rank
        offset = 0
        for name, weight in weights.items():
            buffers = [
                _view(memory, rank * region_size + offset, weight) for rank in range(world.size)
            ]
            if name in self._owned:
                buffers[world.rank].copy_(weight.detach())
            weight.data = buffers[owner_ranks[name]]
            self._buffers[name] = buffers
            offset += _buffer_size(weight)
        world.barrier()

    def update(self, learning_rate: float, scale: float = 1.0) -> Tensor | float:
        if not self.shares_memory:
            return super().update(learning_rate, scale)
        self._step_is_committed = True
        self._sum_gradients_at_owners()
        # `backward` multiplied the loss by the world size, for an average that isn't taken here.
        norm = super().update(learning_rate, scale * self.world.size)
        self.world.barrier()  # so that no worker reads a weight that is still being written
        return norm

    def _sum_gradients_at_owners(self) -> None:
        """Sum all workers' gradients for each weight on the worker that updates that weight."""
        sent = set()
        for name, weight in self._trainable.items():
            if weight.grad is not None and name not in self._owned:
                self._buffers[name][self.world.rank].copy_(weight.grad)
                sent.add(name)
        for rank, names in enumerate(self.world.gather(sent)):
            for name in names & self._owned.keys():
                weight = self._owned[name]
                grad = self._buffers[name][rank]
                if weight.grad is None:
                    weight.grad = grad.clone()
                else:
                    weight.grad.add_(grad)

    def gradient_norm(self) -> Tensor | float:
        if not self.shares_memory:
            return super().gradient_norm()
        squared = optimizers.squared_grad_norm(self._owned.values()).item()
        return sum(self.world.gather(squared)) ** 0.5

    def restore(self, weights: Joined, optimizer_state: Joined) -> None:
        self.world.barrier()
        super().restore(weights, optimizer_state)
        self.world.barrier()


def _buffer_size(weight: Tensor) -> int:
    return math.ceil(weight.nbytes / ALIGNMENT) * ALIGNMENT


def _view(memory: mmap.mmap, offset: int, like: Tensor) -> Tensor:
    flat = torch.frombuffer(memory, dtype=like.dtype, count=like.numel(), offset=offset)
    return flat.view(like.shape)
