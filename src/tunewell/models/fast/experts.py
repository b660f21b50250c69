"""A mixture's experts in the compute precision.

Autocast passes over grouped matrix products, so experts that train in fp32 would compute in it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tunewell.models.network import Network, compute_dtype


def install(network: Network) -> bool:
    found = [module for module in network.core.modules() if _holds_experts(module)]
    for module in found:
        network.patch(module, "forward", _forward(module))
    return bool(found)


def _holds_experts(module: Any) -> bool:
    return hasattr(module, "num_experts") and "down_proj" in module._parameters


def _forward(module: Any) -> Callable[..., Tensor]:
    plain = module.forward

    def forward(hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
        dtype = compute_dtype(hidden)
        cast = {name: weight.to(dtype) for name, weight in module.named_parameters(recurse=False)}
        # Python finds an instance's attributes before nn.Module looks among the parameters.
        vars(module).update(cast)
        try:
            return plain(hidden, *arguments, **options)
        finally:
            for name in cast:
                del vars(module)[name]

    return forward
