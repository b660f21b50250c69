"""DeepSpeed's ZeRO, stages 2 and 3, around our own optimizer and our own step."""

import math
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.engines import optimizers
from tunewell.engines.base import Engine, Named
from tunewell.engines.world import World
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job import zero
from tunewell.job.schema import Job
from tunewell.models.network import Network, Objective
from tunewell.models.weights import lazy, pieces

MOMENTS = ("exp_avg", "exp_avg_sq")


def _library(device: str) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device)
    import deepspeed

    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    # Its shared-memory collectives would be compiled on first use, which takes minutes.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    return deepspeed


class DeepSpeed(Engine):
    def __init__(self, network: Network, compute_plan: ComputePlan, job: Job, world: World) -> None:
        super().__init__(network, compute_plan, job, world)
        library = _library(compute_plan.device)
        section = zero.section(job, network.core.get_input_embeddings().weight.shape[1])
        config = {
            "zero_optimization": section,
            "train_micro_batch_size_per_gpu": 1,  # required, and unused
            "managed_gradient_accumulation": False,  # a step has any number of passes
            "gradient_clipping": job.train.clip,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "bf16": {"enabled": compute_plan.precision == "bf16"},
            "data_types": {"grad_accum_dtype": "fp32"},
        }
        library.init_distributed(verbose=False)
        self._partitioned, self._tools = section["stage"] == 3, library.utils
        self._trained = network.trained()
        self._shapes = {name: weight.shape for name, weight in self._trained.items()}
        initial = {name: _alias(weight) for name, weight in self._trained.items()}
        optimizer = optimizers.build(self._trained.values(), self.settings)
        layers = lazy.layers_of(network.model).values()
        for module in (*layers, network):
            weights = [weight for weight in module.parameters() if not hasattr(weight, "ds_id")]
            lazy.materialize(weights)
            for weight in weights:  # ZeRO holds all in one precision, and masters of its own
                weight.data = weight.data.to(compute_plan.dtype)
            if self._partitioned and module is not network:
                library.zero.Init(module.to(compute_plan.device), config_dict_or_path=config)
        for buffer in network.buffers():  # which ZeRO-3 leaves where they are
            buffer.data = buffer.data.to(compute_plan.device)
        if self._partitioned:
            # A layer is gathered as one, since a fast path reads its parts' weights directly.
            library.utils.set_z3_leaf_modules(network, list({type(layer) for layer in layers}))
            # Or it would take the first layer's backward pass for done before it has begun.
            network.core.enable_input_require_grads()
        self._engine = library.initialize(model=network, optimizer=optimizer, config=config)[0]
        for module in network.modules():
            if self._partitioned and "token_adapter" in module._modules:  # it reads its parts too
                for weight in module.parameters():
                    library.zero.register_external_parameter(module, weight)
        if compute_plan.precision != "fp32":  # its masters were made from the rounded weights
            for name, exact in initial.items():
                self._set(name, None, partial(_stretch, exact))
        if not self._partitioned and job.train.optimizer == "adamw":
            # Stage 2 links every group's state after the first group's step, so all need one.
            for part in (p for group in optimizer.param_groups for p in group["params"]):
                moments = {slot: torch.zeros_like(part) for slot in MOMENTS}
                optimizer.state[part] = {"step": part.new_zeros(())} | moments
        self._optimizer, self.root, network.in_step = optimizer, self._engine, True

    def _backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)

    def infer(self, work: Objective, examples: list[Example]) -> Tensor:
        self._engine.eval()
        return super().infer(work, examples)

    def update(self, learning_rate: float, scale: float = 1.0) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        if not self._engine.was_step_applied():
            return math.nan
        return float(self._engine.get_global_grad_norm())

    def _fragment(self, name: str, slot: str | None) -> tuple[int, Tensor]:
        """This worker's stretch of a master weight, or of its slot, and where that starts."""
        weight: Any = self._trained[name]
        if self._partitioned:
            values = self._tools.safe_get_local_optimizer_state(weight, slot)
            return self.world.rank * len(values), values
        mapping = weight._hp_mapping
        if mapping is None:  # the weight lies wholly in other workers' partitions
            return 0, torch.empty(0)
        return mapping.lp_fragment_address.start, mapping.get_hp_fragment(slot)

    def _pieces(self, name: str, slot: str | None) -> Named:
        start, values = self._fragment(name, slot)
        return pieces.piece(f"{name}/{slot}" if slot else name, values, start, self._shapes[name])

    def weights(self) -> Named:
        for name in self._trained:
            yield from self._pieces(name, None)

    def slots(self) -> Named:
        for step in [state["step"] for state in self._optimizer.state.values() if state][:1]:
            for name in self._trained:
                if self.world.is_main:
                    yield f"{name}/step", step.clone()
                for slot in MOMENTS:
                    yield from self._pieces(name, slot)

    def restore(self, weights: pieces.Joined, slots: pieces.Joined) -> None:
        for name in self._trained:
            self._set(name, None, partial(weights.stretch, name))
        # A step that changes nothing makes the optimizer's state, and hands the weights on from
        # the optimizer's copy to the model.
        objective, examples = self.network.rehearsal
        self.backward(self.forward(objective, examples, (0, 0), True) * 0.0)
        self.update(0.0)
        steps = [slots[key] for key in slots if key.endswith("/step")]
        for state in self._optimizer.state.values() if steps else ():
            state["step"].copy_(max(steps, key=float))
        for key in slots:
            name, _, slot = key.rpartition("/")
            if slot in MOMENTS:
                self._set(name, slot, partial(slots.stretch, key))

    @torch.no_grad()
    def _set(self, name: str, slot: str | None, stretch: Callable[[int, int], Tensor]) -> None:
        start, fragment = self._fragment(name, slot)
        values = stretch(start, start + len(fragment))
        values = F.pad(values, (0, len(fragment) - len(values)))  # as the last partition is
        if self._partitioned:  # whose fragment is a copy, if the optimizer is offloaded
            self._tools.safe_set_local_optimizer_state(self._trained[name], values, slot)
        else:
            fragment.copy_(values)


def _alias(weight: Tensor) -> Tensor:
    """Keeps the weight's present values, or where they are on disk, whatever becomes of it."""
    alias = weight.detach()
    if lazy.is_lazy(weight):
        lazy.point(alias, vars(weight)["source"])
    return alias


def _stretch(weight: Tensor, start: int, stop: int) -> Tensor:
    return lazy.read(weight).flatten()[start:stop]
