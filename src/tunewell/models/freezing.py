"""Finds the weights that `train.freeze` keeps as they are: the embeddings and the lower layers.

Everything that feeds a frozen layer is frozen with it, so the backward pass ends above them.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tunewell.hardware.memory import Workload
from tunewell.models import parts
from tunewell.models.heads import Head
from tunewell.models.loading import pooling_layer
from tunewell.models.weights import lazy

ALL = "all"
# The names of the modules that follow a stack of layers. The order in which a model declares its
# modules doesn't tell: MPNet's position biases come after its layers, and OPT's last norm before.
_AFTER_THE_LAYERS = re.compile(
    r"final_\w+|norm|norm_f|ln_f|layernorm|layer_norm|post_layernorm|fc_norm|embedding_norm"
    r"|project_out|altup_unembed_projections"
)


@dataclass(frozen=True)
class Frozen:
    """The part of a model that `train.freeze` keeps as it is."""

    weights: frozenset[str]  # by name
    layers: int
    all_layers: int


def find(model: Any, head: Head, freeze: int | str) -> Frozen:
    """Find the part of a transformers model that a value of `train.freeze` names.

    A weight that the head shares with the embeddings is frozen with them. The towers of a
    multimodal model are left to `train.vision`.
    """
    layers = layer_names(model)
    body = _body_weights(model, head)
    if isinstance(freeze, str):
        return Frozen(frozenset(body), len(layers), len(layers))
    above = tuple(f"{name}." for name in layers[freeze:] + _modules_on_top(model, layers, freeze))
    below = {name for name in body if not name.startswith(above) and "pooler" not in name}
    return Frozen(frozenset(below), min(freeze, len(layers)), len(layers))


def _body_weights(model: Any, head: Head) -> set[str]:
    """Return the names of the weights that belong neither to the head alone nor to a tower."""
    weights = {name for name, _ in model.named_parameters()}
    body = weights - head.own_weights(model) - parts.tower_weights(model)
    if model.config.is_encoder_decoder:  # T5 has no one module for its body.
        body |= {name for name in weights if name.startswith(("encoder.", "decoder."))}
    # Llama 4 has its output layer inside its body. A tied one goes by the embeddings' name.
    return {name for name in body if not name.endswith(".lm_head.weight")}


def layer_names(model: Any) -> list[str]:
    """Return the names of the layers that `train.freeze` counts, from the lowest to the highest.

    An encoder's layers come before its decoder's. A network in stages has one for each stage.
    """
    towers = parts.tower_weights(model)
    body = set(model.base_model.modules())
    names = []
    for name, layer in lazy.layers_of(model, (nn.ModuleList, nn.Sequential)).items():
        weights = {weight_name for weight_name, _ in layer.named_parameters(name)}
        if layer in body and not weights <= towers:
            names.append(name)
    if pooling_layer.pooling_of(model.config) == "mean":  # That layer is ours, and never trains.
        names.pop()
    return names


def _modules_on_top(model: Any, layers: list[str], freeze: int) -> list[str]:
    """Return the names of the modules, such as a final norm, that no frozen layer depends on."""
    # The last stack's norm trains even if all layers are frozen. An encoder's then doesn't.
    open_layers = layers[freeze:] or layers[-1:]
    names = []
    for name, _ in model.named_modules():
        owner, dot, own_name = name.rpartition(".")
        is_beside_layers = any(layer.startswith(owner + dot) for layer in open_layers)
        if is_beside_layers and _AFTER_THE_LAYERS.fullmatch(own_name):
            names.append(name)
    return names


def mark(model: Any, head: Head, freeze: int | str | None) -> None:
    """Record on a model which part of it the job freezes, for `marked` to return."""
    model.frozen_part = None if freeze is None else find(model, head, freeze)


def marked(model: Any) -> Frozen | None:
    """Return the part that `mark` has recorded, or None if the job freezes nothing."""
    return getattr(model, "frozen_part", None)


def marked_weights(model: Any) -> frozenset[str]:
    """Return the names of the weights that `mark` has recorded as frozen."""
    frozen = marked(model)
    return frozen.weights if frozen else frozenset()


def apply(model: Any, head: Head, freeze: int | str, new: set[str]) -> None:
    """Freeze a loaded model. Its `new` weights, which start at random, still train."""
    mark(model, head, freeze)
    for name in marked_weights(model) - new:
        model.get_parameter(name).requires_grad_(False)


def is_trained(layer: nn.Module) -> bool:
    """Return whether any of a layer's weights needs a gradient."""
    return any(weight.requires_grad for weight in layer.parameters())


def require_input_grads(layers: Iterable[nn.Module]) -> None:
    """Make the input of each trained layer need a gradient, as ZeRO-3 and XLA require.

    transformers does that for the embeddings' output, which would take the backward pass through
    all the frozen layers.
    """

    def before_layer(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled() and inputs and not inputs[0].requires_grad:
            inputs[0].requires_grad_()

    for layer in filter(is_trained, layers):
        layer.register_forward_pre_hook(before_layer)


def reduced(workload: Workload, model: Any, *, adds_tokens: bool) -> Workload:
    """Return a workload without the gradients and activations that a marked model doesn't need."""
    frozen = marked(model)
    if frozen is None:
        return workload
    if workload.is_full_fine_tuning:  # An adapter's size counts only the upper layers already.
        count = sum(model.get_parameter(name).numel() for name in frozen.weights)
        workload = replace(workload, trained=workload.trained - count, frozen=count)
    if adds_tokens or parts.trains_vision(model):  # Their gradients pass through every layer.
        return workload
    return replace(workload, frozen_depth=frozen.layers / max(1, frozen.all_layers))
