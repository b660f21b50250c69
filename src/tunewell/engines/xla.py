"""PyTorch/XLA's FSDPv2: one process drives all chips, and the compiler shards each graph.

A pass is one graph and an update another, whatever the examples and however many passes a step has.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch_xla
from torch import Tensor, nn
from torch_xla.core import xla_model
from torch_xla.distributed import spmd as sharding
from torch_xla.distributed.fsdp.utils import checkpoint_module
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

from tunewell.data.examples import Example
from tunewell.engines import optimizers
from tunewell.engines.base import Engine, Named
from tunewell.engines.world import World
from tunewell.hardware import spmd
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job.schema import Job
from tunewell.models.blocks import Blocks
from tunewell.models.network import Network, Objective
from tunewell.models.weights import lazy
from tunewell.models.weights.pieces import Joined


class Xla(Engine):
    compiles = True

    def __init__(self, network: Network, compute_plan: ComputePlan, job: Job, world: World) -> None:
        super().__init__(network, compute_plan, job, world)
        warnings.filterwarnings("ignore", "Full backward hook is firing")  # FSDPv2's own
        self._mesh, self._device = spmd.mesh(), torch_xla.device()
        rows = max(1, round(compute_plan.micro_batch_tokens / network.layout.length))
        self._layout = replace(network.layout, rows=rows * compute_plan.chips)
        moved: dict[Tensor, nn.Parameter] = {}
        layers = lazy.layers_of(network.model)
        for module in (*layers.values(), network):
            self._move(module, moved)
        self._trained = network.trained()  # before wrappers come into the names
        if compute_plan.recompute:  # transformers' own way crashes here
            network.core.enable_input_require_grads()
        for name, layer in layers.items():
            owner, _, index = name.rpartition(".")
            wrapped = self._wrapped(layer, self._by_row)
            network.model.get_submodule(owner)[int(index)] = (
                checkpoint_module(wrapped) if compute_plan.recompute else wrapped
            )
        self.root = self._wrapped(network, lambda *_: None)
        self._optimizer = optimizers.build(self._trained.values(), self.settings, fused=False)
        torch_xla.sync()

    def _move(self, module: nn.Module, moved: dict[Tensor, nn.Parameter]) -> None:
        """A layer at a time. torch's own move would untie the embeddings."""
        for owner in module.modules():
            for name, weight in list(owner.named_parameters(recurse=False)):
                if weight.device.type != "xla":
                    if weight not in moved:
                        values = lazy.read(weight).to(weight.dtype).to(self._device)
                        moved[weight] = nn.Parameter(values, weight.requires_grad)
                        self._shard(moved[weight])
                    setattr(owner, name, moved[weight])
            for name, buffer in list(owner.named_buffers(recurse=False)):
                setattr(owner, name, buffer.to(self._device))

    def _shard(self, tensor: Tensor) -> Tensor:
        """Along its longest side, as FSDPv2 does."""
        if tensor.ndim:
            side = list(tensor.shape).index(max(tensor.shape))
            spec = tuple("fsdp" if axis == side else None for axis in range(tensor.ndim))
            sharding.mark_sharding(tensor, self._mesh, spec)
        return tensor

    def _wrapped(self, module: nn.Module, shard_output: Callable[..., object]) -> Any:
        return SpmdFullyShardedDataParallel(module, mesh=self._mesh, shard_output=shard_output)

    def _by_row(self, output: Any, *_: object) -> Tensor:
        tensor: Tensor = output if isinstance(output, Tensor) else output[0]
        sharding.mark_sharding(tensor, self._mesh, ("fsdp", *[None] * (tensor.ndim - 1)))
        return tensor

    def passes(self, lengths: np.ndarray) -> list[np.ndarray]:
        return self._layout.passes(lengths)

    def scalar(self, value: float) -> Tensor:
        """As data, since a Python number may become a constant of the graph."""
        return torch.tensor([value]).to(self._device)

    def _seed(self, seed: int) -> None:
        torch_xla.manual_seed(seed % 2**31)

    def _batch(self, examples: list[Example], key: tuple[int, int]) -> Any:
        def place(values: np.ndarray) -> Tensor:
            return self._by_row(torch.from_numpy(values).to(self._device))

        return Blocks(examples, self._layout, place)

    def _backward(self, loss: Tensor) -> None:
        # Autograd has no thread for a device that came after the process's first backward pass.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        torch_xla.sync()

    def infer(self, work: Objective, examples: list[Example]) -> Tensor:
        result = super().infer(work, examples)
        torch_xla.sync()
        return _on_host(result)[: len(examples)]

    def update(self, learning_rate: float, scale: float = 1.0) -> Tensor:
        norm = optimizers.squared_norm(self._trained.values()).sqrt()
        # Gradients stay, as zeros, so that a step's first pass is the same graph as the others.
        optimizers.step(self._optimizer, learning_rate, norm, self.settings.clip, forget=False)
        torch_xla.sync()
        return norm

    def later(self, *values: Tensor | float) -> Callable[[], list[float]]:
        return lambda: [float(torch.as_tensor(value).cpu()) for value in values]

    def weights(self) -> Named:
        return ((name, _on_host(weight)) for name, weight in self._trained.items())

    def slots(self) -> Named:
        return ((k, _on_host(v)) for k, v in optimizers.slots(self._optimizer, self._trained))

    @torch.no_grad()
    def restore(self, weights: Joined, slots: Joined) -> None:
        for name, weight in self._trained.items():
            weight.copy_(self._shard(weights[name].to(self._device)))
        optimizers.restore(self._optimizer, self._trained, slots.items())
        for state in self._optimizer.state.values():
            for slot in state.values():
                if isinstance(slot, Tensor) and slot.device.type == "xla":
                    self._shard(slot)
        torch_xla.sync()


def _on_host(tensor: Tensor) -> Tensor:
    """Put together from its shards, since `.cpu()` compiles a gathering each time."""
    if tensor.device.type != "xla" or not torch_xla._XLAC._get_xla_sharding_spec(tensor):
        return tensor.detach().cpu()
    xla_model.wait_device_ops()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    for shard in sharding.XLAShardedTensor(tensor).local_shards:
        whole[... if shard.indices is ... else tuple(shard.indices)] = shard.unpadded_data
    return whole
