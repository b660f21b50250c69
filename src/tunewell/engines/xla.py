"""The XLA engine, on FSDPv2: one process drives all chips, and the compiler shards each graph.

Every new shape would be compiled anew. So all micro-batches have one shape and share one graph,
and the update is a second graph, however many micro-batches a step has.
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
from tunewell.engines.base import Engine, NamedTensors
from tunewell.engines.world import World
from tunewell.hardware import spmd
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job.schema import Job
from tunewell.models import freezing
from tunewell.models.blocks import Blocks
from tunewell.models.network import Network, Objective
from tunewell.models.weights import lazy
from tunewell.models.weights.pieces import Joined


class Xla(Engine):
    """Trains on all of a host's XLA chips from one process, with micro-batches of a fixed shape."""

    compiles = True

    def __init__(self, network: Network, compute_plan: ComputePlan, job: Job, world: World) -> None:
        super().__init__(network, compute_plan, job, world)
        # FSDPv2 causes this warning.
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        self._mesh = spmd.mesh()
        self._device = torch_xla.device()
        rows_per_chip = max(1, round(compute_plan.micro_batch_tokens / network.layout.length))
        self._layout = replace(network.layout, rows=rows_per_chip * compute_plan.chips)

        layers = lazy.layers_of(network.model)
        moved: dict[Tensor, nn.Parameter] = {}
        for module in (*layers.values(), network):
            self._move_to_device(module, moved)
        self._trainable = network.trained()  # Read the names before the wrappers change them.
        self._wrap_layers(layers)
        self.root = self._wrap(network, shard_output=lambda *_: None)
        self._optimizer = optimizers.build(self._trainable.values(), self.settings, fused=False)
        torch_xla.sync()

    def _move_to_device(self, module: nn.Module, moved: dict[Tensor, nn.Parameter]) -> None:
        """Load a module's weights onto the chips, sharded.

        `module.to` would untie tied embeddings, so `moved` maps each weight to its one replacement.
        """
        for child in module.modules():
            for name, weight in list(child.named_parameters(recurse=False)):
                if weight.device.type == "xla":
                    continue
                if weight not in moved:
                    values = lazy.read(weight).to(weight.dtype).to(self._device)
                    moved[weight] = nn.Parameter(values, weight.requires_grad)
                    self._shard(moved[weight])
                setattr(child, name, moved[weight])
            for name, buffer in list(child.named_buffers(recurse=False)):
                setattr(child, name, buffer.to(self._device))

    def _wrap_layers(self, layers: dict[str, nn.Module]) -> None:
        # transformers' own gradient checkpointing crashes under XLA, so we use torch-xla's.
        checkpointing = self.compute_plan.recompute
        freezes = self.settings.freeze is not None
        if checkpointing and not freezes:
            self.network.core.enable_input_require_grads()
        for name, layer in layers.items():
            wrapper = self._wrap(layer, shard_output=self._shard_rows)
            if checkpointing and not freezes:
                wrapper = checkpoint_module(wrapper)
            elif checkpointing and freezing.is_trained(layer):
                wrapper = checkpoint_module(wrapper)
                freezing.require_input_grads([wrapper])
            list_name, _, index = name.rpartition(".")
            self.network.model.get_submodule(list_name)[int(index)] = wrapper

    def _wrap(self, module: nn.Module, shard_output: Callable[..., object]) -> Any:
        return SpmdFullyShardedDataParallel(module, mesh=self._mesh, shard_output=shard_output)

    def _shard(self, tensor: Tensor) -> Tensor:
        """Shards a weight or its optimizer state along its longest dimension, as FSDPv2 does."""
        if tensor.ndim:
            longest = list(tensor.shape).index(max(tensor.shape))
            spec = tuple("fsdp" if dim == longest else None for dim in range(tensor.ndim))
            sharding.mark_sharding(tensor, self._mesh, spec)
        return tensor

    def _shard_rows(self, output: Any, *_: object) -> Tensor:
        """Shards an input or a layer's output, [rows, ...], along its batch dimension."""
        tensor: Tensor = output if isinstance(output, Tensor) else output[0]
        spec = ("fsdp",) + (None,) * (tensor.ndim - 1)
        sharding.mark_sharding(tensor, self._mesh, spec)
        return tensor

    def schedule(self, lengths: np.ndarray) -> list[np.ndarray]:
        return self._layout.split(lengths)

    def scalar(self, value: float) -> Tensor:
        """Return the number as a tensor, since a float might become a constant of the graph."""
        return torch.tensor([value]).to(self._device)

    def _seed(self, seed: int) -> None:
        torch_xla.manual_seed(seed % 2**31)

    def _make_batch(self, examples: list[Example], key: tuple[int, int]) -> Any:
        def to_device(values: np.ndarray) -> Tensor:
            return self._shard_rows(torch.from_numpy(values).to(self._device))

        return Blocks(examples, self._layout, to_device)

    def _backward(self, loss: Tensor) -> None:
        # Autograd has no thread for a device that appeared after the process's first backward pass.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        torch_xla.sync()

    def infer(self, objective: Objective, examples: list[Example]) -> Tensor:
        result = super().infer(objective, examples)
        torch_xla.sync()
        return _to_host(result)[: len(examples)]

    def update(self, learning_rate: float, scale: float = 1.0) -> Tensor:
        norm = optimizers.squared_grad_norm(self._trainable.values()).sqrt()
        # Gradients are zeroed, not freed, so a step's first micro-batch compiles like the others.
        optimizers.step(self._optimizer, learning_rate, norm, self.settings.clip, set_to_none=False)
        torch_xla.sync()
        return norm

    def read_later(self, *values: Tensor | float) -> Callable[[], list[float]]:
        return lambda: [float(torch.as_tensor(value).cpu()) for value in values]

    def weights(self) -> NamedTensors:
        return ((name, _to_host(weight)) for name, weight in self._trainable.items())

    def optimizer_state(self) -> NamedTensors:
        for key, value in optimizers.optimizer_state(self._optimizer, self._trainable):
            yield key, _to_host(value)

    @torch.no_grad()
    def restore(self, weights: Joined, optimizer_state: Joined) -> None:
        for name, weight in self._trainable.items():
            weight.copy_(self._shard(weights[name].to(self._device)))
        optimizers.restore(self._optimizer, self._trainable, optimizer_state.items())
        for state in self._optimizer.state.values():
            for slot in state.values():
                if isinstance(slot, Tensor) and slot.device.type == "xla":
                    self._shard(slot)
        torch_xla.sync()


def _to_host(tensor: Tensor) -> Tensor:
    """Copies a tensor to the CPU by shards, since `.cpu()` would compile a gather each time."""
    if tensor.device.type != "xla" or not torch_xla._XLAC._get_xla_sharding_spec(tensor):
        return tensor.detach().cpu()
    xla_model.wait_device_ops()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    for shard in sharding.XLAShardedTensor(tensor).local_shards:
        if shard.indices is ...:  # the tensor is replicated
            whole[...] = shard.unpadded_data
        else:
            whole[tuple(shard.indices)] = shard.unpadded_data
    return whole
