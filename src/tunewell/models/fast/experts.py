"""Runs a mixture's experts in the compute precision.

Autocast ignores grouped matmuls, so experts whose weights train in fp32 would also compute in fp32.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tunewell.models.network import Network, compute_dtype


def install(network: Network) -> bool:
    """Make a mixture's experts compute in the autocast dtype. Return whether there are any."""
    modules = [module for module in network.core.modules() if _holds_experts(module)]
    for module in modules:
        network.patch(module, "forward", _make_forward(module))
    return bool(modules)


def _holds_experts(module: Any) -> bool:
    return hasattr(module, "num_experts") and "down_proj" in module._parameters


def _make_forward(module: Any) -> Callable[..., Tensor]:
    original_forward = module.forward

    def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        dtype = compute_dtype(hidden)
        copies = {name: weight.to(dtype) for name, weight in module.named_parameters(recurse=False)}
        # These shadow the parameters: Python finds an instance's attributes first.
        vars(module).update(copies)
        try:
            return original_forward(hidden, *args, **kwargs)
        finally:
            for name in copies:
                del vars(module)[name]

    return forward
