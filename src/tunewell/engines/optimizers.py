"""The optimizers, set up as transformers' Trainer sets them up."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tunewell.job.schema import Train


def build(weights: Iterable[Tensor], settings: Train, fused: bool = True) -> torch.optim.Optimizer:
    weights = list(weights)
    groups = [
        {"params": [p for p in weights if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in weights if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=fused)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups)
    from transformers.optimization import Adafactor

    # torch's own Adafactor scales steps by the weights' size, which nearly freezes a zero lora_B.
    optimizer: torch.optim.Optimizer = Adafactor(
        groups, lr=1e-3, scale_parameter=False, relative_step=False
    )
    return optimizer


def squared_norm(weights: Iterable[Tensor]) -> Tensor:
    """Of the gradients."""
    grads = [weight.grad for weight in weights if weight.grad is not None]
    if not grads:
        return torch.zeros(())
    if grads[0].is_cuda:
        return torch.stack(torch._foreach_norm(grads)).square().sum()
    if grads[0].device.type != "cpu":
        return torch.stack([(grad * grad).sum() for grad in grads]).sum()
    return torch.stack([grad.reshape(-1) @ grad.reshape(-1) for grad in grads]).sum()


def step(
    optimizer: torch.optim.Optimizer,
    learning_rate: float,
    norm: Tensor | float,
    clip: float,
    scale: float = 1.0,
    *,
    forget: bool = True,
) -> None:
    """Takes no step if `norm` is known not to be finite. One that is still on its device is not."""
    grads = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    factor: Any = clip / (norm + 1e-6) if clip else 1.0
    factor = (factor.clamp(max=1) if isinstance(factor, Tensor) else min(1.0, factor)) / scale
    plain = not isinstance(factor, Tensor) and factor == 1
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    if grads and (isinstance(norm, Tensor) or math.isfinite(norm)):
        # The fused kernel divides as it reads, except on Apple's GPU.
        if optimizer.defaults.get("fused") and grads[0].device.type != "mps":
            divisor = None if plain else torch.as_tensor(1 / factor, device=grads[0].device)
            vars(optimizer)["grad_scale"] = divisor
        elif not plain:
            torch._foreach_mul_(grads, factor)
        optimizer.step()
    optimizer.zero_grad(set_to_none=forget)


def slots(
    optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights.items():
        for slot, value in optimizer.state.get(weight, {}).items():
            yield f"{name}/{slot}", torch.as_tensor(value)


def restore(
    optimizer: torch.optim.Optimizer,
    weights: Mapping[str, Tensor],
    stored: Iterable[tuple[str, Tensor]],
) -> None:
    optimizer.state.clear()
    for key, value in stored:
        name, _, slot = key.rpartition("/")
        # Adafactor counts its steps in a plain integer.
        floating, weight = value.is_floating_point(), weights[name]
        device = "cpu" if slot == "step" and not optimizer.defaults.get("fused") else weight.device
        optimizer.state[weight][slot] = value.to(device, copy=True) if floating else value.item()
