"""The native engine: one process, on the CPU's cores or one GPU."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.data.order import seed_of
from tunewell.data.steps import micro_batches
from tunewell.engines import Result, optimizers
from tunewell.hardware.choices import Choices
from tunewell.job.schema import Train
from tunewell.models.batch import Batch
from tunewell.models.network import Network, Objective


class Native:
    def __init__(self, network: Network, choices: Choices, settings: Train) -> None:
        self._network, self._choices, self._settings = network, choices, settings
        self._trained = {n: p for n, p in network.model.named_parameters() if p.requires_grad}

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        return optimizers.build(self._trained.values(), self._settings)

    def passes(self, lengths: np.ndarray) -> list[np.ndarray]:
        budget = self._choices.micro_batch_tokens
        return micro_batches(lengths, budget, padded=not self._network.packed)

    def backward(
        self, objective: Objective, examples: list[Example], share: float, key: tuple[int, int]
    ) -> Tensor:
        if not self._network.training:
            self._network.train()
        # For the draws that are not keyed by example: those inside a fused kernel.
        torch.manual_seed(seed_of(*key, examples[0].id))
        with self._precision():
            loss = self._network(objective, Batch(examples, self._choices.device, key)) * share
        loss.backward()
        return loss.detach()

    def gradient_norm(self) -> float:
        flat = [grad.reshape(-1) for grad in self._gradients()]
        return torch.stack([grad @ grad for grad in flat]).sum().sqrt().item()

    def update(self, learning_rate: float, gradient_scale: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        if self._optimizer.defaults.get("fused"):  # the kernel divides as it reads
            divisor = torch.tensor(1 / gradient_scale, device=self._choices.device)
            vars(self._optimizer)["grad_scale"] = None if gradient_scale == 1 else divisor
        elif gradient_scale != 1:
            torch._foreach_mul_(self._gradients(), gradient_scale)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def infer(self, work: Callable[[Network, Batch], Result], examples: list[Example]) -> Result:
        if self._network.training:
            self._network.eval()
        with torch.no_grad(), self._precision():
            result: Result = self._network(work, Batch(examples, self._choices.device))
        return result

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._trained.items()}

    def slots(self) -> dict[str, Tensor]:
        return {
            f"{name}/{slot}": torch.as_tensor(value)
            for name, weight in self._trained.items()
            for slot, value in self._optimizer.state.get(weight, {}).items()
        }

    def restore(self, weights: dict[str, Tensor], slots: dict[str, Tensor]) -> None:
        with torch.no_grad():
            for name, weight in self._trained.items():
                weight.copy_(weights[name])
        self._optimizer.state.clear()
        for key, value in slots.items():
            name, _, slot = key.rpartition("/")
            weight = self._trained[name]
            # Adafactor counts its steps in a plain integer.
            kept = value.to(weight.device, copy=True) if value.is_floating_point() else value.item()
            self._optimizer.state[weight][slot] = kept

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._trained.values() if weight.grad is not None]

    def _precision(self) -> torch.autocast:
        low = self._choices.precision != "fp32"
        return torch.autocast(self._choices.device, torch.bfloat16, enabled=low)
