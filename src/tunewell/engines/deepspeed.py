"""The DeepSpeed engine: ZeRO stage 2 or 3, around our own optimizer and training step."""

import math
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.engines import optimizers
from tunewell.engines.base import Engine, NamedTensors
from tunewell.engines.world import World
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job import zero
from tunewell.job.schema import Job
from tunewell.models import freezing
from tunewell.models.network import Network, Objective
from tunewell.models.weights import lazy, pieces

MOMENTS = ("exp_avg", "exp_avg_sq")


class _Fragment(NamedTuple):
    """This worker's shard of a flattened fp32 master weight, or of its optimizer state."""

    start: int
    values: Tensor


class DeepSpeed(Engine):
    """Trains with ZeRO, which shards gradients, optimizer state and, at stage 3, the weights."""

    def __init__(self, network: Network, compute_plan: ComputePlan, job: Job, world: World) -> None:
        super().__init__(network, compute_plan, job, world)
        self._deepspeed = _import_deepspeed(compute_plan.device)
        config = _make_config(network, compute_plan, job)
        self._deepspeed.init_distributed(verbose=False)
        self._is_stage_3 = config["zero_optimization"]["stage"] == 3
        self._trainable = network.trained()
        self._shapes = {name: weight.shape for name, weight in self._trainable.items()}
        exact_weights = {name: _snapshot(weight) for name, weight in self._trainable.items()}
        self._optimizer = optimizers.build(self._trainable.values(), self.settings)

        self._load_layers(config)
        self._engine, *_ = self._deepspeed.initialize(
            model=network, optimizer=self._optimizer, config=config
        )
        if self._is_stage_3:
            self._register_added_tokens()
        # ZeRO made its fp32 master weights from the rounded ones, so put the exact values back.
        if compute_plan.precision != "fp32":
            for name, weight in exact_weights.items():
                self._set_fragment(name, None, partial(_read_flat, weight))
        if not self._is_stage_3 and job.train.optimizer == "adamw":
            self._create_adam_state()
        self.root = self._engine
        network.lockstep = True

    def _load_layers(self, config: dict[str, Any]) -> None:
        """Materializes one layer at a time. Stage 3 partitions each before the next is read."""
        network = self.network
        plan = self.compute_plan
        layers = lazy.layers_of(network.model).values()
        for module in (*layers, network):
            # A weight with a `ds_id` is partitioned already.
            weights = [weight for weight in module.parameters() if not hasattr(weight, "ds_id")]
            lazy.materialize(weights)
            # ZeRO keeps all weights in one dtype, and has its own fp32 master copies.
            for weight in weights:
                weight.data = weight.data.to(plan.dtype)
            if self._is_stage_3 and module is not network:
                self._deepspeed.zero.Init(module.to(plan.device), config_dict_or_path=config)
        for buffer in network.buffers():  # ZeRO-3 doesn't move buffers.
            buffer.data = buffer.data.to(plan.device)
        if self._is_stage_3:
            # A layer is gathered as a whole, since a fast path reads its children's weights.
            layer_types = list({type(layer) for layer in layers})
            self._deepspeed.utils.set_z3_leaf_modules(network, layer_types)
            # Without this, ZeRO treats the first layer's backward pass as done before it begins.
            if self.settings.freeze is None:
                network.core.enable_input_require_grads()
            else:
                freezing.require_input_grads(layers)

    def _register_added_tokens(self) -> None:
        """Tells ZeRO-3 that PEFT's wrapper for trainable tokens reads its children's weights."""
        for module in self.network.modules():
            if "token_adapter" in module._modules:
                for weight in module.parameters():
                    self._deepspeed.zero.register_external_parameter(module, weight)

    def _create_adam_state(self) -> None:
        """Create zeroed AdamW state for every parameter group before the first step.

        ZeRO stage 2 links every group's state after the first group's step, so all must exist then.
        """
        for group in self._optimizer.param_groups:
            for partition in group["params"]:
                moments = {slot: torch.zeros_like(partition) for slot in MOMENTS}
                self._optimizer.state[partition] = {"step": partition.new_zeros(())} | moments

    def _backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)

    def infer(self, objective: Objective, examples: list[Example]) -> Tensor:
        self._engine.eval()
        return super().infer(objective, examples)

    def update(self, learning_rate: float, scale: float = 1.0) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        if not self._engine.was_step_applied():
            return math.nan
        return float(self._engine.get_global_grad_norm())

    def weights(self) -> NamedTensors:
        for name in self._trainable:
            yield from self._pieces(name, None)

    def optimizer_state(self) -> NamedTensors:
        states = [state for state in self._optimizer.state.values() if state]
        if not states:  # SGD has none
            return
        step = states[0]["step"]
        for name in self._trainable:
            if self.world.is_main:
                yield f"{name}/step", step.clone()
            for slot in MOMENTS:
                yield from self._pieces(name, slot)

    def restore(self, weights: pieces.Joined, optimizer_state: pieces.Joined) -> None:
        for name in self._trainable:
            self._set_fragment(name, None, partial(weights.stretch, name))
        # A step that changes nothing creates the optimizer's state, and copies the master
        # weights into the model.
        probe_batch = self.network.probe_batch
        self.backward(self.forward(probe_batch.objective, probe_batch.examples, (0, 0), True) * 0.0)
        self.update(0.0)

        # Other engines count steps for each weight, and ZeRO for each flat partition.
        steps = [optimizer_state[key] for key in optimizer_state if key.endswith("/step")]
        if steps:
            for state in self._optimizer.state.values():
                state["step"].copy_(max(steps, key=float))
        for key in optimizer_state:
            name, _, slot = key.rpartition("/")
            if slot in MOMENTS:
                self._set_fragment(name, slot, partial(optimizer_state.stretch, key))

    def _pieces(self, name: str, slot: str | None) -> NamedTensors:
        """Return this worker's shard of a weight, or of its optimizer state `slot`, for saving."""
        key = f"{name}/{slot}" if slot else name
        fragment = self._get_fragment(name, slot)
        return pieces.piece(key, fragment.values, fragment.start, self._shapes[name])

    def _get_fragment(self, name: str, slot: str | None) -> _Fragment:
        """Return this worker's shard of a weight's optimizer state, such as `exp_avg`.

        If `slot` is None, the shard is that of the fp32 master weight itself.
        """
        weight: Any = self._trainable[name]
        if self._is_stage_3:
            values = self._deepspeed.utils.safe_get_local_optimizer_state(weight, slot)
            return _Fragment(self.world.rank * len(values), values)
        mapping = weight._hp_mapping
        if mapping is None:  # the weight lies wholly in other workers' partitions
            return _Fragment(0, torch.empty(0))
        return _Fragment(mapping.lp_fragment_address.start, mapping.get_hp_fragment(slot))

    @torch.no_grad()
    def _set_fragment(
        self, name: str, slot: str | None, read: Callable[[int, int], Tensor]
    ) -> None:
        """Overwrite this worker's shard of a master weight, or of its optimizer state `slot`.

        `read(start, stop)` must return that range of the whole flattened tensor.
        """
        start, fragment = self._get_fragment(name, slot)
        values = read(start, start + len(fragment))
        values = F.pad(values, (0, len(fragment) - len(values)))  # the last partition is padded
        if self._is_stage_3:  # At stage 3 the shard is a copy if the optimizer is offloaded.
            weight = self._trainable[name]
            self._deepspeed.utils.safe_set_local_optimizer_state(weight, values, slot)
        else:
            fragment.copy_(values)


def _import_deepspeed(device: str) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device)
    import deepspeed

    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    # Its shared-memory collectives would be compiled on first use, which takes minutes.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    return deepspeed


def _make_config(network: Network, compute_plan: ComputePlan, job: Job) -> dict[str, Any]:
    return {
        "zero_optimization": zero.section(job, network.hidden_size),
        "train_micro_batch_size_per_gpu": 1,  # required, and unused
        "managed_gradient_accumulation": False,  # a step has any number of micro-batches
        "gradient_clipping": job.train.clip,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": compute_plan.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
    }


def _snapshot(weight: Tensor) -> Tensor:
    """Return an alias that keeps a weight's values or source on disk if its data is replaced."""
    alias = weight.detach()
    if lazy.is_lazy(weight):
        lazy.point(alias, vars(weight)["source"])
    return alias


def _read_flat(weight: Tensor, start: int, stop: int) -> Tensor:
    return lazy.read(weight).flatten()[start:stop]
