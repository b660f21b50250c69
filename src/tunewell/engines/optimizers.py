"""Builds, steps, saves and restores the optimizers, with the settings of transformers' Trainer."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from tunewell.job.schema import Train


def build(weights: Iterable[Tensor], settings: Train, fused: bool = True) -> torch.optim.Optimizer:
    """Returns the job's optimizer. Biases and the weights of norms get no weight decay."""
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


def squared_grad_norm(weights: Iterable[Tensor]) -> Tensor:
    """Returns the sum of the squares of all gradients, as a scalar on their device."""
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
    set_to_none: bool = True,
) -> None:
    """Unscales and clips the gradients, steps the optimizer, and clears the gradients.

    Args:
        optimizer: The optimizer, whose weights have their gradients.
        learning_rate: The learning rate of this step.
        norm: The unscaled gradients' norm. If it is a float and not finite, the weights stay as
            they are. A tensor is not looked at, since that would wait for its device.
        clip: The largest norm allowed, or 0 for any.
        scale: The factor by which the loss was multiplied.
        set_to_none: As for `zero_grad`.
    """
    grads = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    factor = _clip_factor(norm, clip) / scale
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    may_be_finite = isinstance(norm, Tensor) or math.isfinite(norm)
    if grads and may_be_finite:
        _scale_grads(optimizer, grads, factor)
        optimizer.step()
    optimizer.zero_grad(set_to_none=set_to_none)


def _clip_factor(norm: Tensor | float, clip: float) -> Tensor | float:
    if not clip:
        return 1.0
    factor = clip / (norm + 1e-6)
    if isinstance(factor, Tensor):
        return factor.clamp(max=1)
    return min(1.0, factor)


def _scale_grads(
    optimizer: torch.optim.Optimizer, grads: list[Tensor], factor: Tensor | float
) -> None:
    """Scale the gradients by `factor` for the next step, inside the fused kernel if possible."""
    is_one = not isinstance(factor, Tensor) and factor == 1
    device = grads[0].device
    # The fused kernel divides by `grad_scale` as it reads, except on Apple's GPU.
    if optimizer.defaults.get("fused") and device.type != "mps":
        grad_scale = None if is_one else torch.as_tensor(1 / factor, device=device)
        vars(optimizer)["grad_scale"] = grad_scale
    elif not is_one:
        torch._foreach_mul_(grads, factor)


def optimizer_state(
    optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the optimizer's state for these weights, under keys such as `NAME/exp_avg`."""
    for name, weight in weights.items():
        for slot, value in optimizer.state.get(weight, {}).items():
            yield f"{name}/{slot}", torch.as_tensor(value)


def weight_name(key: str) -> str:
    """Returns the name of the weight that a key of `optimizer_state` belongs to."""
    return key.rpartition("/")[0]


def restore(
    optimizer: torch.optim.Optimizer,
    weights: Mapping[str, Tensor],
    stored: Iterable[tuple[str, Tensor]],
) -> None:
    """Replace the optimizer's state with the keys and tensors that `optimizer_state` yielded."""
    optimizer.state.clear()
    for key, value in stored:
        name, _, slot = key.rpartition("/")
        weight = weights[name]
        state = optimizer.state[weight]
        if not value.is_floating_point():  # Adafactor counts its steps in a plain integer
            state[slot] = value.item()
        elif slot == "step" and not optimizer.defaults.get("fused"):
            state[slot] = value.to("cpu", copy=True)
        else:
            state[slot] = value.to(weight.device, copy=True)
