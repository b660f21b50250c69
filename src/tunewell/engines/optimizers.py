"""The optimizers, set up as transformers' Trainer sets them up."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from tunewell.job.schema import Train


def build(weights: Iterable[Tensor], settings: Train) -> torch.optim.Optimizer:
    weights = list(weights)
    groups = [
        {"params": [p for p in weights if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in weights if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=True)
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
    flat = [weight.grad.reshape(-1) for weight in weights if weight.grad is not None]
    return torch.stack([grad @ grad for grad in flat]).sum()


def step(optimizer: torch.optim.Optimizer, learning_rate: float, norm: float, clip: float) -> None:
    """Takes no step on gradients that are not finite."""
    scale = min(1.0, clip / (norm + 1e-6)) if clip else 1.0
    grads = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    if math.isfinite(norm):
        if optimizer.defaults.get("fused"):  # the kernel divides as it reads
            divisor = torch.tensor(1 / scale, device=grads[0].device)
            vars(optimizer)["grad_scale"] = None if scale == 1 else divisor
        elif scale != 1:
            torch._foreach_mul_(grads, scale)
        optimizer.step()
    optimizer.zero_grad()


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
        optimizer.state[weight][slot] = (
            value.to(weight.device, copy=True) if floating else value.item()
        )
