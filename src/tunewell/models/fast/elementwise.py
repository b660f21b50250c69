"""Norms and activations that transformers spells out, each step of which autograd would keep."""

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
        slopes = grad.to(torch.float32, copy=True)
        both = slopes * normed
        grad_weight = both.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = both.mul_(weight).mean(-1, keepdim=True)
        grad_x = slopes.mul_(weight).sub_(normed.mul_(along)).mul_(factor)
        return grad_x.to(x.dtype), grad_weight, None, None


def install(network: Network) -> bool:
    found = [(module, _forward(module, network.on_cpu)) for module in network.core.modules()]
    for module, forward in found:
        if forward:
            network.patch(module, "forward", forward)
    return any(forward for _, forward in found)


def _forward(module: Any, on_cpu: bool) -> Callable[[Tensor], Tensor] | None:
    kind = type(module).__name__
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if kind == "NewGELUActivation":
        return partial(F.gelu, approximate="tanh")
    if kind == "DebertaLayerNorm" and eps:
        return lambda x: F.layer_norm(
            x.float(), x.shape[-1:], module.weight.float(), module.bias.float(), eps
        )
    if kind.endswith("RMSNorm") and eps and on_cpu and hasattr(module, "weight"):
        offset = float(kind.startswith("Gemma"))  # the self-check catches any other convention
        return lambda x: _RmsNorm.apply(x, module.weight.float() + offset, eps, compute_dtype(x))
    return None
