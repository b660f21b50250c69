"""Lazy weights, which stay on disk until they are needed, so a model may be larger than memory.

A lazy weight's data is a single zero, expanded to the weight's shape, and its `source` attribute
reads the real values. Unlike a tensor on the meta device it counts as the CPU's, so PEFT puts real
adapters beside it.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tunewell.models.weights import internals


def build(make_model: Callable[[], Any]) -> Any:
    """Call `make_model`, and return a model with real buffers but placeholders for weights.

    The placeholders take no memory. `bind` then connects them to the stored weights.
    """

    def move_to_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> nn.Parameter:
        if weight.is_meta:  # it is being tied to a second module
            return weight
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(move_to_meta):  # type: ignore[arg-type]
        model = make_model()
    # One for each weight, so that tied weights stay tied.
    placeholders = {
        weight: nn.Parameter(_placeholder(weight, weight.dtype), weight.requires_grad)
        for weight in model.parameters()
    }
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, placeholders[weight])
    return model


def untie(model: Any, names: Iterable[str]) -> None:
    """Untie the named weights of a model from `build`, by giving each its own placeholder."""
    for name in names:
        owner, _, leaf = name.rpartition(".")
        tied = model.get_parameter(name)
        own = nn.Parameter(_placeholder(tied, tied.dtype), tied.requires_grad)
        setattr(model.get_submodule(owner), leaf, own)
        model.all_tied_weights_keys.pop(name, None)


def bind(model: Any, weights: Mapping[str, Tensor], is_eager: Callable[[str], bool]) -> set[str]:
    """Connect a model from `build` to its stored weights.

    Args:
        model: Its matrices are read on demand. Its vectors and buffers are read at once.
        weights: The stored tensors, under the model's names for them.
        is_eager: Says by a matrix's name whether to read that one at once too.

    Returns:
        The names of the parameters that `weights` lacks. They are freshly initialised.
    """
    parameters = dict(model.named_parameters())
    missing = {name for name in parameters if name not in weights}
    if missing:
        _initialise(model, missing)
    for name, weight in parameters.items():
        if name in missing:
            continue
        point(weight, partial(weights.__getitem__, name))
        if is_eager(name) or weight.ndim < 2:
            materialize([weight])
            del vars(weight)["source"]
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name in weights:
                buffer.copy_(weights[name])
    return missing


def _initialise(model: Any, names: set[str]) -> None:
    """Initialize the named weights as the model's own code does, and leave the others alone.

    A table may be computed by a module above its own, as DistilBERT's sinusoidal positions are. So
    all modules take part, while the other weights are swapped for ones on the meta device.
    """
    with ExitStack() as undo:
        for module_name, module in model.named_modules():
            vars(module).pop(internals.IS_INITIALIZED, None)
            for leaf, weight in list(module.named_parameters(recurse=False)):
                if f"{module_name}.{leaf}".lstrip(".") in names:
                    weight.data = torch.zeros(weight.shape, dtype=weight.dtype)
                else:
                    undo.callback(setattr, module, leaf, weight)
                    setattr(module, leaf, nn.Parameter(weight.to("meta"), weight.requires_grad))
        model.initialize_weights()
    internals.require_initialized_flag(model)


def point(weight: Tensor, source: Callable[[], Tensor]) -> None:
    """Free a weight's values, and have them read on demand by calling `source`."""
    vars(weight)["source"] = source
    release([weight])


def is_lazy(weight: Tensor) -> bool:
    """Return whether a weight can be read from disk on demand, even if it is in memory now."""
    return "source" in vars(weight)


def read(weight: Tensor) -> Tensor:
    """Return a weight's values. A lazy weight is read from disk, in its stored dtype."""
    if not is_lazy(weight):
        return weight.detach()
    values: Tensor = vars(weight)["source"]()
    if values.shape == weight.shape:
        return values
    # An embedding table has been resized. Its new rows are zeros.
    resized = values.new_zeros(weight.shape)
    resized[: len(values)] = values[: len(resized)]
    return resized


def materialize(weights: Iterable[Tensor]) -> None:
    """Read the lazy (on-disk) weights among these into memory, and leave the others alone."""
    for weight in filter(is_lazy, weights):
        weight.data = read(weight).to(weight.dtype, copy=True)


def release(weights: Iterable[Tensor]) -> None:
    """Free the memory of those weights that can be read from disk again."""
    for weight in filter(is_lazy, weights):
        weight.data = _placeholder(weight, weight.dtype)


def cast(weight: Tensor, dtype: torch.dtype) -> None:
    """Change a weight's dtype in place. A lazy weight is not read from disk for this."""
    if is_lazy(weight):
        weight.data = _placeholder(weight, dtype)
    else:
        weight.data = weight.data.to(dtype)


def layers_of(
    model: nn.Module, containers: tuple[type[nn.Module], ...] = (nn.ModuleList,)
) -> dict[str, nn.Module]:
    """Return the transformer blocks by name: the units in which a model is loaded and sharded.

    They are those members of the outermost `containers` that have submodules.
    """
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if not isinstance(module, containers):
            continue
        if any(name.startswith(f"{layer_name}.") for layer_name in layers):
            continue
        for index, block in module.named_children():
            if list(block.children()):
                layers[f"{name}.{index}"] = block
    return layers


def _placeholder(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(like.shape)
