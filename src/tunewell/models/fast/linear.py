"""Linear layers on the fastest matmul backend, with a LoRA branch fused into its frozen layer.

PEFT's own branch makes three more tensors of the layer's full output size, in each direction.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tunewell.hardware.cpu.matmul import Backends, multiply
from tunewell.models.network import Network, compute_dtype


class _Linear(torch.autograd.Function):
    """`x @ weight.T + bias + x @ lora_a.T @ lora_b.T`, where the bias and LoRA are optional.

    With a `quant_state`, `weight` has 4 bits. It is dequantized for each matmul, and never kept so.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,  # [tokens, in]
        weight: Tensor,  # [out, in]
        bias: Any,  # [out]
        lora_a: Any,  # [rank, in]
        lora_b: Any,  # [out, rank], already scaled
        backends: Backends,
        quant_state: Any,
    ) -> Tensor:
        y = multiply(backends.forward, x, _dequantize(weight, quant_state, x.dtype), bias)
        low_rank = None
        if lora_a is not None:
            low_rank = x @ lora_a.t()  # [tokens, rank]
            y.addmm_(low_rank, lora_b.t())
        needs_x = ctx.needs_input_grad[1] or lora_a is not None
        ctx.save_for_backward(x if needs_x else None, weight, lora_a, lora_b, low_rank)
        ctx.backends = backends
        ctx.quant_state = quant_state
        return y  # [tokens, out]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, lora_a, lora_b, low_rank = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad = grad.contiguous()  # [tokens, out]
        grad_x = grad_weight = grad_bias = grad_a = grad_b = None
        if wants_x:
            weight = _dequantize(weight, ctx.quant_state, grad.dtype)
            grad_x = multiply(ctx.backends.input_gradient, grad, weight.t())
        if wants_weight:
            grad_weight = multiply(ctx.backends.weight_gradient, grad.t(), x.t())
        if lora_a is not None:
            grad_low_rank = grad @ lora_b  # [tokens, rank]
            grad_a = grad_low_rank.t() @ x
            grad_b = (low_rank.t() @ grad).t()
            if grad_x is not None:
                grad_x.addmm_(grad_low_rank, lora_a)
        if wants_bias:
            grad_bias = grad.sum(0)
        return grad_x, grad_weight, grad_bias, grad_a, grad_b, None, None


def _dequantize(weight: Tensor, quant_state: Any, dtype: torch.dtype) -> Tensor:
    if quant_state is None:
        return weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight, quant_state).to(dtype)


def install(network: Network) -> bool:
    """Fuse LoRA layers, and patch plain ones if oneDNN is faster. Return whether any changed."""
    backends = network.backends
    uses_onednn = "onednn" in (backends.forward, backends.input_gradient, backends.weight_gradient)
    patched = False
    for module in network.core.modules():
        if _is_simple_lora(module):
            network.patch(module, "forward", _make_forward(module.base_layer, module, backends))
            patched = True
        elif uses_onednn and _is_linear(module) and "forward" not in vars(module):
            network.patch(module, "forward", _make_forward(module, None, backends))
            patched = True
    return patched


def _is_linear(module: Any) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def _is_simple_lora(module: Any) -> bool:
    """Return whether a module is LoRA on a linear layer, without dropout, bias or a variant."""
    return (
        "default" in getattr(module, "lora_A", ())
        and (_is_linear(module.base_layer) or type(module.base_layer).__name__ == "Linear4bit")
        and isinstance(module.lora_dropout["default"], nn.Identity)
        and not module.lora_variant
        and module.lora_B["default"].bias is None
    )


def _make_forward(layer: Any, lora: Any, backends: Backends) -> Callable[[Tensor], Tensor]:
    """Return a `forward` that computes a linear `layer` and its `lora`, if any, in one step."""
    is_transposed = not isinstance(layer, nn.Linear)  # GPT-2's Conv1D holds [in, out]

    def forward(x: Tensor) -> Tensor:
        dtype = compute_dtype(x)
        lora_a = lora_b = None
        if lora is not None and not lora.disable_adapters and not lora.merged:
            lora_a = lora.lora_A["default"].weight.to(dtype)
            lora_b = (lora.lora_B["default"].weight * lora.scaling["default"]).to(dtype)
        quant_state = getattr(layer.weight, "quant_state", None)
        if quant_state is not None:
            weight = layer.weight.data
        elif is_transposed:
            weight = layer.weight.t().to(dtype)
        else:
            weight = layer.weight.to(dtype)
        bias = None if layer.bias is None else layer.bias.to(dtype)
        rows = x.reshape(-1, x.shape[-1]).to(dtype)  # [tokens, in]
        y = _Linear.apply(rows, weight, bias, lora_a, lora_b, backends, quant_state)
        return y.view(*x.shape[:-1], -1)

    return forward
