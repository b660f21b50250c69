"""Linear layers by the measured back ends, and a LoRA branch in one pass with its frozen layer.

PEFT's own branch makes three more tensors of the layer's full output size, each way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tunewell.hardware.matmul import Backends, multiply
from tunewell.models.network import Network, compute_dtype


class _Linear(torch.autograd.Function):
    """`x @ w.T + bias + x @ down.T @ up.T`, where the last term is optional.

    With a `quant_state`, `w` has 4 bits. It is unpacked for each product, and never kept so.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Any,
        down: Any,
        up: Any,
        backends: Backends,
        quant_state: Any,
    ) -> Tensor:
        y = multiply(backends.forward, x, _unpack(w, quant_state, x.dtype), bias)
        narrow = None if down is None else x @ down.t()
        if narrow is not None:
            y.addmm_(narrow, up.t())
        needs_input = ctx.needs_input_grad[1] or down is not None
        ctx.save_for_backward(x if needs_input else None, w, down, up, narrow)
        ctx.backends, ctx.quant_state = backends, quant_state
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w, down, up, narrow = ctx.saved_tensors
        wants_x, wants_w, wants_bias = ctx.needs_input_grad[:3]
        grad = grad.contiguous()
        grad_x = None
        if wants_x:
            w = _unpack(w, ctx.quant_state, grad.dtype)
            grad_x = multiply(ctx.backends.input_gradient, grad, w.t())
        grad_w = multiply(ctx.backends.weight_gradient, grad.t(), x.t()) if wants_w else None
        grad_down = grad_up = None
        if down is not None:
            grad_narrow = grad @ up
            grad_down, grad_up = grad_narrow.t() @ x, (narrow.t() @ grad).t()
            if grad_x is not None:
                grad_x.addmm_(grad_narrow, down)
        return grad_x, grad_w, grad.sum(0) if wants_bias else None, grad_down, grad_up, None, None


def _unpack(weight: Tensor, quant_state: Any, dtype: torch.dtype) -> Tensor:
    if quant_state is None:
        return weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight, quant_state).to(dtype)


def install(network: Network) -> bool:
    ends = network.backends
    other_backend = "onednn" in (ends.forward, ends.input_gradient, ends.weight_gradient)
    patched = False
    for module in network.core.modules():
        if _is_simple_lora(module):
            network.patch(module, "forward", _forward(module.base_layer, module, ends))
        elif other_backend and _is_linear(module) and "forward" not in vars(module):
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
        and (_is_linear(module.base_layer) or type(module.base_layer).__name__ == "Linear4bit")
        and isinstance(module.lora_dropout["default"], nn.Identity)
        and not module.lora_variant
        and module.lora_B["default"].bias is None
    )


def _forward(layer: Any, lora: Any, backends: Backends) -> Callable[[Tensor], Tensor]:
    transposed = not isinstance(layer, nn.Linear)  # GPT-2's Conv1D

    def forward(x: Tensor) -> Tensor:
        dtype = compute_dtype(x)
        down = up = None
        if lora is not None:
            down = lora.lora_A["default"].weight.to(dtype)
            up = (lora.lora_B["default"].weight * lora.scaling["default"]).to(dtype)
        weight, quant_state = layer.weight, getattr(layer.weight, "quant_state", None)
        if quant_state is None:
            weight = (weight.t() if transposed else weight).to(dtype)
        else:
            weight = weight.data
        bias = None if layer.bias is None else layer.bias.to(dtype)
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        y = _Linear.apply(rows, weight, bias, down, up, backends, quant_state)
        return y.view(*x.shape[:-1], -1)

    return forward
