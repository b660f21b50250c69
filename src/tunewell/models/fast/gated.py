"""A gated MLP that saves two of its four wide tensors for the backward pass.

The four are `gate`, `up`, `activation(gate)` and `activation(gate) * up`: half of all that a Llama
saves. Recomputing the last two takes no matmul.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tunewell.models.network import Network

SUBMODULES = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def install(network: Network) -> bool:
    """Make unpatched gated MLPs save fewer activations, and return whether there were any."""
    mlps = [m for m in network.checked_modules if is_gated(m) and "forward" not in vars(m)]
    for mlp in mlps:
        patch(network, mlp, partial(_glu, mlp.act_fn, network))
    return bool(mlps)


def is_gated(module: Any) -> bool:
    """Return whether a module is a plain gated MLP, whose `forward` uses only `SUBMODULES`.

    The start-up check would not notice a missing dropout or clamp, so this looks at the names in
    the code.
    """
    code = getattr(type(module).forward, "__code__", None)
    if code is None or set(code.co_names) != SUBMODULES:
        return False
    return not list(module.act_fn.parameters())


def patch(network: Network, mlp: Any, glu: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Make a gated MLP recompute the input of `down_proj` in the backward pass.

    `glu(gate, up)` must return `activation(gate) * up`, and save only `gate` and `up`.
    """

    def forward(x: Tensor) -> Tensor:
        gate, up = mlp.gate_proj(x), mlp.up_proj(x)  # each [..., intermediate size]
        hidden = glu(gate, up)
        with _recompute_in_backward(network, hidden, lambda: glu(gate, up)):
            return mlp.down_proj(hidden)

    network.patch(mlp, "forward", forward)


def _glu(
    activation: Callable[[Tensor], Tensor], network: Network, gate: Tensor, up: Tensor
) -> Tensor:
    activated = activation(gate)
    with _recompute_in_backward(network, activated, lambda: activation(gate)):
        return activated * up


def _recompute_in_backward(
    network: Network, tensor: Tensor, recompute: Callable[[], Tensor]
) -> AbstractContextManager[None]:
    """Return a context in which autograd doesn't save `tensor`, but calls `recompute` for it."""
    # Gradient checkpointing has saved-tensor hooks of its own.
    if network.recomputes or not torch.is_grad_enabled():
        return nullcontext()
    # The hooks outlive this call, so they must not hold the tensor itself.
    address, size = tensor.data_ptr(), tensor.numel()

    def pack(saved: Tensor) -> Tensor | torch.Size:
        if saved.data_ptr() == address and saved.numel() == size and saved.is_contiguous():
            return saved.shape
        # A parameter is saved as itself, since ZeRO frees its data and puts it back.
        return saved if saved.is_leaf else saved.detach()

    def unpack(packed: Tensor | torch.Size) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        return recompute().view(packed)

    return saved_tensors_hooks(pack, unpack)
