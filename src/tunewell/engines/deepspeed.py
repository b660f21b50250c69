"""DeepSpeed's ZeRO, stages 2 and 3, around our own optimizer and our own step."""

import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.engines import optimizers
from tunewell.engines.base import Engine, Named
from tunewell.engines.team import Team
from tunewell.hardware.choices import Choices
from tunewell.job import zero
from tunewell.job.schema import Job
from tunewell.models import hollow
from tunewell.models.network import Network, Objective

MOMENTS = ("exp_avg", "exp_avg_sq")


def _library(device: str) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device)
    import deepspeed

    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    # Its shared-memory collectives would be compiled on first use, which takes minutes.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    return deepspeed


class DeepSpeed(Engine):
    def __init__(self, network: Network, choices: Choices, job: Job, team: Team) -> None:
        super().__init__(network, choices, job, team)
        library = _library(choices.device)
        section = zero.section(job, network.core.get_input_embeddings().weight.shape[1])
        config = {
            "zero_optimization": section,
            "train_micro_batch_size_per_gpu": 1,  # required, and unused
            "managed_gradient_accumulation": False,  # a step has any number of passes
            "gradient_clipping": job.train.clip,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        library.init_distributed(verbose=False)
        self._partitioned, self._tools = section["stage"] == 3, library.utils
        self._trained = network.trained()
        optimizer = optimizers.build(self._trained.values(), self.settings)
        layers = hollow.layers_of(network.model).values()
        for module in (*layers, network):
            hollow.fill(p for p in module.parameters() if not hasattr(p, "ds_id"))
            if self._partitioned and module is not network:
                library.zero.Init(module.to(choices.device), config_dict_or_path=config)
        if self._partitioned:
            # A layer is gathered as one, since a fast path reads its parts' weights directly.
            library.utils.set_z3_leaf_modules(network, list({type(layer) for layer in layers}))
            # Or it would take the first layer's backward pass for done before it has begun.
            network.core.enable_input_require_grads()
        self._engine = library.initialize(model=network, optimizer=optimizer, config=config)[0]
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

    def weights(self) -> Named:
        return ((n, self._tools.safe_get_full_fp32_param(p)) for n, p in self._trained.items())

    def slots(self) -> Named:
        for step in [state["step"] for state in self._optimizer.state.values() if state][:1]:
            for name, weight in self._trained.items():
                yield f"{name}/step", step.clone()
                for slot in MOMENTS:
                    yield f"{name}/{slot}", self._tools.safe_get_full_optimizer_state(weight, slot)

    def restore(self, weights: Mapping[str, Tensor], slots: Mapping[str, Tensor]) -> None:
        for name in self._trained:
            self._set(name, weights[name], None)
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
                self._set(name, slots[key], slot)

    def _set(self, name: str, whole: Tensor, slot: str | None) -> None:
        weight, scope = self._trained[name], "full"
        if self._partitioned:  # whose setter for whole tensors overlooks the last part's padding
            size, scope = weight.ds_tensor.numel(), "local"  # type: ignore[attr-defined]
            part = whole.flatten()[self.team.rank * size : (self.team.rank + 1) * size]
            whole = F.pad(part, (0, size - len(part)))
        with torch.no_grad():
            if slot is None:
                getattr(self._tools, f"safe_set_{scope}_fp32_param")(weight, whole)
            else:
                getattr(self._tools, f"safe_set_{scope}_optimizer_state")(weight, whole, slot)
