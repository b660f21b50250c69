"""A gated feed-forward layer that keeps two of its four wide tensors, and makes the others again.

The four are half of all that a Llama keeps for its backward pass. Remaking two takes no product.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tunewell.models.network import Network

PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def install(network: Network) -> bool:
    found = [m for m in network.core.modules() if is_gated(m) and "forward" not in vars(m)]
    for module in found:
        patch(network, module, partial(_mix, module.act_fn, network))
    return bool(found)


def is_gated(module: Any) -> bool:
    """It uses nothing else, such as a dropout or a clamp, which the self-check would not see."""
    code = getattr(type(module).forward, "__code__", None)
    return bool(code and set(code.co_names) == PARTS and not list(module.act_fn.parameters()))


def patch(network: Network, module: Any, mix: Callable[[Tensor, Tensor], Tensor]) -> None:
    """`mix` gives `activation(gate) * up`, and keeps only those two for its backward pass."""

    def forward(x: Tensor) -> Tensor:
        gate, up = module.gate_proj(x), module.up_proj(x)
        mixed = mix(gate, up)
        with _remade(network, mixed, lambda: mix(gate, up)):
            return module.down_proj(mixed)

    network.patch(module, "forward", forward)


def _mix(
    activation: Callable[[Tensor], Tensor], network: Network, gate: Tensor, up: Tensor
) -> Tensor:
    active = activation(gate)
    with _remade(network, active, lambda: activation(gate)):
        return active * up


def _remade(
    network: Network, tensor: Tensor, recipe: Callable[[], Tensor]
) -> AbstractContextManager[None]:
    """Whatever would keep that tensor for its backward pass keeps the recipe."""
    if network.recomputes or not torch.is_grad_enabled():  # recomputation has hooks of its own
        return nullcontext()
    mark = tensor.data_ptr(), tensor.numel()

    def pack(kept: Tensor) -> Tensor | torch.Size:
        if (kept.data_ptr(), kept.numel()) == mark and kept.is_contiguous():
            return kept.shape
        # A parameter is kept as itself, since ZeRO frees its data and puts it back.
        return kept if kept.is_leaf else kept.detach()

    def unpack(packed: Tensor | torch.Size) -> Tensor:
        return packed if isinstance(packed, Tensor) else recipe().view(packed)

    return saved_tensors_hooks(pack, unpack)
