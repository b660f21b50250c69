"""Norms and activations as single operations.

transformers writes them as several, and autograd would save the input of each.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.models.network import Network, compute_dtype


class RmsNormSettings(NamedTuple):
    eps: float
    offset: float  # added to the weight: 1 in Gemma 2 and Qwen3-Next, and otherwise 0


class _RmsNorm(torch.autograd.Function):
    """Computes in fp32, saves only its input, and returns the type that the next matmul takes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        y = x.to(torch.float32, copy=True)  # [..., width]
        sum_of_squares = torch.linalg.vector_norm(y, dim=-1, keepdim=True).square_()
        inverse_rms = sum_of_squares.div_(x.shape[-1]).add_(eps).rsqrt_()  # [..., 1]
        ctx.save_for_backward(x, weight, inverse_rms)
        return y.mul_(inverse_rms).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        normed = x.to(torch.float32, copy=True).mul_(inverse_rms)
        grad = grad.to(torch.float32, copy=True)
        grad_times_normed = grad * normed
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = grad_times_normed.flatten(0, -2).sum(0)  # [width]
        # The norm ignores the length of x, so the gradient loses its component along x.
        along_x = grad_times_normed.mul_(weight).mean(-1, keepdim=True)  # [..., 1]
        grad_x = grad.mul_(weight).sub_(normed.mul_(along_x)).mul_(inverse_rms)
        return grad_x.to(x.dtype), grad_weight, None, None


def install(network: Network) -> bool:
    """Replace unpatched norms and activations by single operations. Return whether any were."""
    patched = False
    for module in network.checked_modules:
        if "forward" in vars(module):
            continue
        forward = _make_forward(module)
        if forward:
            network.patch(module, "forward", forward)
            patched = True
    return patched


def _make_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    """Return a single-operation `forward` for a known norm or activation, or else None."""
    class_name = type(module).__name__
    if class_name == "NewGELUActivation":
        return partial(F.gelu, approximate="tanh")
    if class_name == "DebertaLayerNorm":
        return partial(_layer_norm, module)
    settings = rms_norm_settings(module)
    if settings:
        return partial(_rms_norm, module, settings)
    return None


def _layer_norm(module: Any, x: Tensor) -> Tensor:
    return F.layer_norm(
        x.float(), x.shape[-1:], module.weight.float(), module.bias.float(), _eps(module)
    )


def _rms_norm(module: Any, settings: RmsNormSettings, x: Tensor) -> Tensor:
    weight = module.weight.float() + settings.offset
    return _RmsNorm.apply(x, weight, settings.eps, compute_dtype(x))


def _eps(module: Any) -> Any:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def rms_norm_settings(module: Any) -> RmsNormSettings | None:
    """Return the settings of one of transformers' plain RMSNorms, or None for any other module."""
    if not (type(module).__name__.endswith("RMSNorm") and _eps(module)):
        return None
    if module._parameters.get("weight") is None or isinstance(module, torch.nn.RMSNorm):
        return None
    # With a weight of zero, the offset is all that scales the output.
    probe = copy.copy(module)
    probe._parameters = {"weight": torch.zeros(2)}
    try:
        output = type(module).forward(probe, torch.ones(1, 1, 2))
        return RmsNormSettings(_eps(module), offset=float(output.mean().round()))
    except (RuntimeError, TypeError):  # it has a gate, or groups
        return None
