"""Models whose weights stay on disk until they are needed, and so may be larger than memory.

A hollow weight is a single zero, stretched to the weight's shape. Unlike a tensor on the meta
device it counts as the CPU's, so PEFT puts real adapters beside it.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook


def build(make: Callable[[], Any]) -> Any:
    """The model that `make` gives, with hollow weights and real buffers."""

    def on_meta(_: nn.Module, __: str, weight: nn.Parameter) -> nn.Parameter:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(on_meta):  # type: ignore[arg-type]
        model = make()
    replaced = {
        weight: nn.Parameter(_nothing(weight, weight.dtype), weight.requires_grad)
        for weight in model.parameters()
    }
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, replaced[weight])
    return model


def bind(model: Any, weights: Mapping[str, Tensor], now: Callable[[str], bool]) -> set[str]:
    """Tells each weight its source, and reads the vectors and those named by `now`.

    Returns the names that `weights` lacks, which are initialised as the model would.
    """
    named = dict(model.named_parameters())
    missing = {name for name in named if name not in weights}
    for owner in {name.rpartition(".")[0] for name in missing}:
        module = model.get_submodule(owner)
        for weight in module.parameters(recurse=False):
            weight.data = torch.zeros(weight.shape, dtype=weight.dtype)
            vars(weight).pop("_is_hf_initialized", None)
        model._init_weights(module)
    for name, weight in named.items():
        if name not in missing:
            point(weight, partial(weights.__getitem__, name))
            if now(name) or weight.ndim < 2:
                materialize([weight])
                del vars(weight)["source"]
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name in weights:
                buffer.copy_(weights[name])
    return missing


def point(weight: Tensor, source: Callable[[], Tensor]) -> None:
    vars(weight)["source"] = source
    release([weight])


def is_lazy(weight: Tensor) -> bool:
    return "source" in vars(weight)


def read(weight: Tensor) -> Tensor:
    """The weight's values, in their stored precision. A table that has grown gains zeros."""
    if not is_lazy(weight):
        return weight.detach()
    values: Tensor = vars(weight)["source"]()
    if values.shape == weight.shape:
        return values
    fitted = values.new_zeros(weight.shape)
    fitted[: len(values)] = values[: len(fitted)]
    return fitted


def materialize(weights: Iterable[Tensor]) -> None:
    for weight in filter(is_lazy, weights):
        weight.data = read(weight).to(weight.dtype, copy=True)


def release(weights: Iterable[Tensor]) -> None:
    for weight in filter(is_lazy, weights):
        weight.data = _nothing(weight, weight.dtype)


def cast(weight: Tensor, dtype: torch.dtype) -> None:
    weight.data = _nothing(weight, dtype) if is_lazy(weight) else weight.data.to(dtype)


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The repeated blocks, by name: the units in which a model is loaded and sharded."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not any(name.startswith(f"{n}.") for n in found):
            blocks = ((f"{name}.{index}", block) for index, block in module.named_children())
            found |= {n: block for n, block in blocks if any(True for _ in block.children())}
    return found


def _nothing(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(like.shape)
