"""Linear layers by the measured back ends, and a LoRA branch in one pass with its frozen layer.

PEFT's own branch makes three more tensors of the layer's full output size, each way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tunewell.hardware.products import BackEnds, product
from tunewell.models.network import Network, compute_dtype


class _Linear(torch.autograd.Function):
    """`x @ w.T + bias + x @ down.T @ up.T`, where the last term is optional."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Any, down: Any, up: Any, back_ends: BackEnds
    ) -> Tensor:
        y = product(back_ends.forward, x, w, bias)
        narrow = None if down is None else x @ down.t()
        if narrow is not None:
            y.addmm_(narrow, up.t())
        needs_input = ctx.needs_input_grad[1] or down is not None
        ctx.save_for_backward(x if needs_input else None, w, down, up, narrow)
        ctx.back_ends = back_ends
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w, down, up, narrow = ctx.saved_tensors
        wants_x, wants_w, wants_bias = ctx.needs_input_grad[:3]
        grad = grad.contiguous()
        grad_x = product(ctx.back_ends.input_gradient, grad, w.t()) if wants_x else None
        grad_w = product(ctx.back_ends.weight_gradient, grad.t(), x.t()) if wants_w else None
        grad_down = grad_up = None
        if down is not None:
            grad_narrow = grad @ up
            grad_down, grad_up = grad_narrow.t() @ x, (narrow.t() @ grad).t()
            if grad_x is not None:
                grad_x.addmm_(grad_narrow, down)
        return grad_x, grad_w, grad.sum(0) if wants_bias else None, grad_down, grad_up, None


def install(network: Network) -> bool:
    ends = network.back_ends
    other_back_end = "onednn" in (ends.forward, ends.input_gradient, ends.weight_gradient)
    patched = False
    for module in network.core.modules():
        if _is_simple_lora(module):
            network.patch(module, "forward", _forward(module.base_layer, module, ends))
        elif other_back_end and _is_linear(module) and "forward" not in vars(module):
            network.patch(module, "forward", _forward(module, None, ends))
        else:
            continue
        patched = True
    return patched


def _is_linear(module: Any) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def _is_simple_lora(module: Any) -> bool:
    return (
        "default" in getattr(module, "lora_A", ())
        and _is_linear(module.base_layer)
        and isinstance(module.lora_dropout["default"], nn.Identity)
        and not module.lora_variant
        and module.lora_B["default"].bias is None
    )


def _forward(layer: Any, lora: Any, back_ends: BackEnds) -> Callable[[Tensor], Tensor]:
    transposed = not isinstance(layer, nn.Linear)  # GPT-2's Conv1D

    def forward(x: Tensor) -> Tensor:
        dtype = compute_dtype(x)
        down = up = None
        if lora is not None:
            down = lora.lora_A["default"].weight.to(dtype)
            up = (lora.lora_B["default"].weight * lora.scaling["default"]).to(dtype)
        weight = (layer.weight.t() if transposed else layer.weight).to(dtype)
        bias = None if layer.bias is None else layer.bias.to(dtype)
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        return _Linear.apply(rows, weight, bias, down, up, back_ends).view(*x.shape[:-1], -1)

    return forward
