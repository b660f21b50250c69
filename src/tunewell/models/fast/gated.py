"""A gated feed-forward layer that keeps two of its four wide tensors, and makes the others again.

The four are half of all that a Llama keeps for its backward pass. Remaking two takes no product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tunewell.models.network import Network

PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def install(network: Network) -> bool:
    found = [module for module in network.core.modules() if network.on_cpu and _is_gated(module)]
    for module in found:
        network.patch(module, "forward", _forward(module, network))
    return bool(found)


def _is_gated(module: Any) -> bool:
    """It uses nothing else, such as a dropout or a clamp, which the self-check would not see."""
    code = getattr(type(module).forward, "__code__", None)
    return bool(code and set(code.co_names) == PARTS and not list(module.act_fn.parameters()))


def _forward(module: Any, network: Network) -> Callable[[Tensor], Tensor]:
    plain, activation = module.forward, module.act_fn

    def forward(x: Tensor) -> Tensor:
        # Recomputation has hooks of its own, and a sharded engine must be able to free weights.
        if network.recomputes or network.in_step or not torch.is_grad_enabled():
            return plain(x)
        gate, up = module.gate_proj(x), module.up_proj(x)
        active = activation(gate)
        with _remade(active, lambda: activation(gate)):
            mixed = active * up
        with _remade(mixed, lambda: activation(gate) * up):
            return module.down_proj(mixed)

    return forward


def _remade(tensor: Tensor, recipe: Callable[[], Tensor]) -> saved_tensors_hooks:
    """Whatever would keep that tensor for its backward pass keeps the recipe."""
    mark = tensor.data_ptr(), tensor.numel()

    def pack(kept: Tensor) -> Tensor | torch.Size:
        same = (kept.data_ptr(), kept.numel()) == mark and kept.is_contiguous()
        return kept.shape if same else kept.detach()

    def unpack(packed: Tensor | torch.Size) -> Tensor:
        return packed if isinstance(packed, Tensor) else recipe().view(packed)

    return saved_tensors_hooks(pack, unpack)
