"""Finds the parts of a model: its vision and audio towers, and the layers that LoRA can adapt."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

ALL_LINEAR = "all-linear"
MIN_WIDTH = 17
# Subclasses don't count, since they may return more than one tensor, as routers do.
_LINEAR_KINDS = ("Linear", "Conv1D", "Linear4bit")


def set_vision_training(model: Any, trains: bool) -> None:
    """Record on the model whether its vision encoder is to be trained."""
    model.trains_vision = trains


def trains_vision(model: Any) -> bool:
    """Return whether `set_vision_training` has marked the vision encoder as trained."""
    return getattr(model, "trains_vision", False)


def idle_weights(model: Any) -> set[str]:
    """Return the names of the image and audio encoders' weights that stay frozen.

    That is all of them, or only the audio encoder's if vision is trained.
    """
    names = tower_weights(model)
    return {name for name in names if "audio" in name} if trains_vision(model) else names


def tower_weights(model: Any) -> set[str]:
    """Return the names of the weights of any image or audio encoders, and their projectors.

    They are found as the weights that text never passes through.
    """
    text_config = model.config.get_text_config()
    if text_config is model.config or model.config.is_encoder_decoder:
        return set()
    decoders = [m for m in model.modules() if type(getattr(m, "config", None)) is type(text_config)]
    heads = [m for m in model.children() if isinstance(m, nn.Linear) or not list(m.children())]
    running = [*decoders, *heads, *filter(None, [model.get_output_embeddings()])]
    reached = {weight for module in running for weight in module.parameters()}
    return {name for name, weight in model.named_parameters() if decoders and weight not in reached}


def outside_towers(model: Any) -> list[Any]:
    """Return the modules that are not wholly inside a vision or audio tower."""
    in_towers = {model.get_parameter(name) for name in tower_weights(model)}
    return [m for m in model.modules() if not in_towers or not in_towers.issuperset(m.parameters())]


def decoder_name(model: Any) -> str:
    """Return the name of the largest submodule with the input embeddings but no output layer."""
    table = model.get_input_embeddings()
    output_layer = model.get_output_embeddings()
    for name, module in model.named_modules():
        inside = list(module.modules())
        if table in inside and output_layer not in inside:
            return str(name)
    return ""


@dataclass
class Adaptable:
    """The full names of the modules and fused expert weights that get a LoRA adapter."""

    modules: list[str]
    experts: list[str]  # parameters, each [experts, rows, columns]

    def short_names(self) -> list[str]:
        """Return the distinct endings of the names, such as `q_proj` or `experts.down_proj`."""
        modules = [name.rpartition(".")[2] for name in self.modules]
        experts = [".".join(name.split(".")[-2:]) for name in self.experts]
        return list(dict.fromkeys(modules + experts))


def adaptable(model: Any, targets: list[str]) -> Adaptable:
    """Return the layers that `lora.targets` selects, leaving out those of frozen towers."""
    idle = idle_weights(model)
    modules = []
    experts = []
    for name, module in model.named_modules():
        if name and _is_matrix(module) and f"{name}.weight" not in idle:
            modules.append(name)
        elif not isinstance(module, nn.modules.conv._ConvNd):
            own = module.named_parameters(name, recurse=False)
            experts += [n for n, p in own if p.ndim == 3 and "expert" in n and n not in idle]
    if targets == [ALL_LINEAR]:
        return Adaptable([name for name in modules if _is_plain_layer(model, name)], experts)
    return Adaptable(
        [name for name in modules if any(_names(target, name) for target in targets)],
        [name for name in experts if any(_names_experts(target, name) for target in targets)],
    )


def _is_matrix(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def _is_plain_layer(model: Any, name: str) -> bool:
    """Return whether `all-linear` should adapt the named module.

    It must be a linear layer outside the head, and the model must call its `forward`. An adapter
    has no effect on a layer whose weight is read directly.
    """
    module = model.get_submodule(name)
    owner_name, _, own_name = name.rpartition(".")
    owner = model.get_submodule(owner_name)
    if type(module).__name__ not in _LINEAR_KINDS or module is model.get_output_embeddings():
        return False
    if owner is model and model.base_model is not model:  # a head
        return False
    widest = max(module.weight.shape)
    if widest < MIN_WIDTH and widest < getattr(model.config.get_text_config(), "hidden_size", 0):
        return False  # Models tend to read such a small weight directly.
    # A state-space mixer hands these weights to its fused kernel.
    if hasattr(owner, "A_log") and hasattr(owner, "D") and own_name in ("out_proj", "dt_proj"):
        return False
    # Such a layer takes its keys and values from an earlier one.
    return not (getattr(owner, "is_kv_shared_layer", False) and own_name in ("k_proj", "v_proj"))


def _names(target: str, name: str) -> bool:
    """Return whether a target names a module, by its ending or as a regular expression."""
    if re.fullmatch(r"[\w.]+", target):
        return f".{name}".endswith(f".{target}")
    try:
        return re.fullmatch(target, name) is not None
    except re.error:
        return False


def _names_experts(target: str, name: str) -> bool:
    """Return whether a target names fused experts, whose gate and up matrices may be one."""
    fused = "gate_up_proj" if target in ("gate_proj", "up_proj") else target
    return _names(fused, name) or _names(target, name) or _names(target, name.rpartition(".")[0])
