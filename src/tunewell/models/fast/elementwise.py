"""Norms and activations that transformers spells out, each step of which autograd would keep."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.models.network import Network, compute_dtype


class _RmsNorm(torch.autograd.Function):
    """Computes in fp32, keeps only its input, and gives what the next product takes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        y = x.to(torch.float32, copy=True)
        squares = torch.linalg.vector_norm(y, dim=-1, keepdim=True).square_()
        factor = squares.div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return y.mul_(factor).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, factor = ctx.saved_tensors
        normed = x.to(torch.float32, copy=True).mul_(factor)
        grads = grad.to(torch.float32, copy=True)
        both = grads * normed
        grad_weight = both.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = both.mul_(weight).mean(-1, keepdim=True)
        grad_x = grads.mul_(weight).sub_(normed.mul_(along)).mul_(factor)
        return grad_x.to(x.dtype), grad_weight, None, None


def install(network: Network) -> bool:
    unpatched = (module for module in network.core.modules() if "forward" not in vars(module))
    found = [(module, _forward(module)) for module in unpatched]
    for module, forward in found:
        if forward:
            network.patch(module, "forward", forward)
    return any(forward for _, forward in found)


def _forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    kind = type(module).__name__
    if kind == "NewGELUActivation":
        return partial(F.gelu, approximate="tanh")
    if kind == "DebertaLayerNorm":
        return lambda x: F.layer_norm(
            x.float(), x.shape[-1:], module.weight.float(), module.bias.float(), _eps(module)
        )
    if settings := rms_norm_settings(module):
        eps, offset = settings
        return lambda x: _RmsNorm.apply(x, module.weight.float() + offset, eps, compute_dtype(x))
    return None


def _eps(module: Any) -> Any:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def rms_norm_settings(module: Any) -> tuple[float, float] | None:
    """An RMSNorm's epsilon, and what it adds to its weight: 1 in Gemma 2 and Qwen3-Next, else 0."""
    if not (type(module).__name__.endswith("RMSNorm") and _eps(module)):
        return None
    if module._parameters.get("weight") is None or isinstance(module, torch.nn.RMSNorm):
        return None
    # With a weight of zero, the offset is all that scales the output.
    probe = copy.copy(module)
    probe._parameters = {"weight": torch.zeros(2)}
    try:
        return _eps(module), float(type(module).forward(probe, torch.ones(1, 1, 2)).mean().round())
    except (RuntimeError, TypeError):  # it has a gate, or groups
        return None
