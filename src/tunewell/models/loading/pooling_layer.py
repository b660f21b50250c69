"""Makes a stock BERT-like classifier read the mean of a text's tokens.

The classifiers of transformers read only the first token, through a dense layer that starts at
random. The mean of all tokens is a far better start, and most embedding models were trained on it.
So one more transformer layer is appended, with fixed weights that compute that mean:

- Its queries and keys are zero, so attention is uniform over the text's tokens.
- Its values are the identity, and its output is a large multiple of the identity. The mean then
  outweighs the residual, and the layer norm scales it back down.
- The bias of that norm subtracts the centre of the training texts. The feed-forward weights are
  zero, so the second norm only scales what is left to one length. A text that is far from all
  training texts thus gets smaller logits, and a lower confidence.

The dense layer becomes a scaled identity, which keeps its activation in the linear range. Of both,
only the centre trains. The result is an ordinary model with one more layer, which any program can
load and run.

An adapter can't add a layer, and a few architectures have no place for this one. Such a classifier
keeps its stock pooling, which is only frozen, so that the head that was fitted on it stays valid.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from tunewell.errors import Refused

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

# The key in a model's config that says how it pools: "mean" if its last layer is the one described
# above, "first" if only its dense layer is an identity, or "stock" if neither was changed.
CONFIG_KEY = "fixed_pooling"
MEAN_WEIGHT = 64.0  # The residual has weight 1. A larger value could overflow in fp16.
DENSE_SCALE = 0.1


class _Family(NamedTuple):
    """Where the classifiers of one architecture keep their parts."""

    layers: str
    value: str  # within a layer
    attention_output: str  # within a layer
    dense: str
    dense_bias: float = 0.0  # This lifts the features above zero, if a ReLU follows.


_BERT_ATTENTION = ("attention.self.value", "attention.output.dense")
_ROBERTA = _Family("roberta.encoder.layer", *_BERT_ATTENTION, "classifier.dense")
FAMILIES = {
    "bert": _Family("bert.encoder.layer", *_BERT_ATTENTION, "bert.pooler.dense"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "electra": _Family("electra.encoder.layer", *_BERT_ATTENTION, "classifier.dense"),
    "deberta-v2": _Family(
        "deberta.encoder.layer",
        "attention.self.value_proj",
        "attention.output.dense",
        "pooler.dense",
    ),
    # All of MPNet's layers share a bias for the distance between tokens, which weights its mean.
    "mpnet": _Family(
        "mpnet.encoder.layer", "attention.attn.v", "attention.attn.o", "classifier.dense"
    ),
    "distilbert": _Family(
        "distilbert.transformer.layer",
        "attention.v_lin",
        "attention.out_lin",
        "pre_classifier",
        dense_bias=4 * DENSE_SCALE,
    ),
}
# ModernBERT's own head can take the mean, and ALBERT's layers all share their weights.
STOCK_FAMILIES = ("modernbert", "albert", "deberta")


def is_supported(config: Any) -> bool:
    """Tell whether a model is an encoder of a known architecture, run by transformers' own code."""
    is_unusual = getattr(config, "is_decoder", False) or getattr(config, "auto_map", None)
    return config.model_type in (*FAMILIES, *STOCK_FAMILIES) and not is_unusual


def pooling_of(config: Any) -> str | None:
    """Return the fixed pooling that a saved model has, or None if it has none."""
    return getattr(config, CONFIG_KEY, None)


def add(model: Any, pooling: str) -> None:
    """Make a BERT-like classifier pool by the "mean" of its tokens, or by the "first" one.

    Its dense layer becomes a scaled identity. For "mean", a transformer layer that averages the
    tokens is appended too. For "stock", the model stays as it is.
    """
    if pooling == "stock":
        return
    family = FAMILIES[model.config.model_type]
    _make_identity(model.get_submodule(family.dense), DENSE_SCALE, family.dense_bias)
    if pooling == "mean":
        layers = model.get_submodule(family.layers)
        layers.append(_averaging_layer(type(layers[-1]), model, family))
        model.config.num_hidden_layers = len(layers)


def centring_norm(model: Any) -> nn.LayerNorm | None:
    """Return the norm whose bias centres the mean, or None if the model has no averaging layer."""
    from torch import nn

    if pooling_of(model.config) != "mean":
        return None
    layer = model.get_submodule(FAMILIES[model.config.model_type].layers)[-1]
    return next(module for module in layer.modules() if isinstance(module, nn.LayerNorm))


def set_centre(model: Any, centre: np.ndarray) -> None:
    """Have the averaging layer subtract `centre`, which is [width], from each normalised mean."""
    norm = centring_norm(model)
    assert norm is not None
    norm.bias.data = norm.bias.new_tensor(-centre)


def freeze(model: Any, output_layer: nn.Module) -> None:
    """Keep all that lies between a classifier's body and its `output_layer` out of training."""
    from torch import nn

    after_body = [child for child in model.children() if child is not model.base_model]
    if getattr(model.base_model, "pooler", None) is not None:
        after_body.append(model.base_model.pooler)
    if pooling_of(model.config) == "mean":
        after_body.append(model.get_submodule(FAMILIES[model.config.model_type].layers)[-1])
    for part in after_body:
        for weight in set(part.parameters()) - set(output_layer.parameters()):
            weight.requires_grad_(False)
        # Pooled features share a large constant part, and dropping that would drown the rest.
        for module in part.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    # A checkpoint has only the weights that train, and the centre can't be rebuilt without data.
    norm = centring_norm(model)
    if norm is not None and not hasattr(model, "peft_config"):
        norm.bias.requires_grad_(True)


def remove(model: Any, name: str, *, has_adapter: bool) -> None:
    """Remove the token-averaging layer that `add` appended, so another head can be trained."""
    if vars(model.config).pop(CONFIG_KEY, None) != "mean":
        return
    if has_adapter:  # It would be loaded onto the saved model, which still has that layer.
        raise Refused(
            f"model: {name} is a classifier whose last layer averages its tokens, and an adapter "
            "can't remove that layer. Leave lora out, or start from that run's own base model."
        )
    path_in_body = FAMILIES[model.config.model_type].layers.partition(".")[2]
    layers = model.base_model.get_submodule(path_in_body)
    del layers[-1]
    model.config.num_hidden_layers = len(layers)


def _averaging_layer(layer_class: type[nn.Module], model: Any, family: _Family) -> nn.Module:
    """Build a transformer layer whose output at every token is the normalised mean of its input."""
    import torch

    with torch.random.fork_rng([]):
        layer = layer_class(model.config).to(model.dtype)
    for module in layer.modules():
        if isinstance(module, torch.nn.Linear):
            _make_identity(module, scale=0.0)
    _make_identity(layer.get_submodule(family.value), scale=1.0)
    _make_identity(layer.get_submodule(family.attention_output), MEAN_WEIGHT)
    return layer


def _make_identity(linear: Any, scale: float, bias: float = 0.0) -> None:
    """Replace a linear layer's weight by a multiple of the identity, and its bias by a constant."""
    import torch

    identity = torch.eye(*linear.weight.shape, dtype=linear.weight.dtype)
    linear.weight = torch.nn.Parameter(scale * identity)
    if linear.bias is not None:
        linear.bias = torch.nn.Parameter(identity.new_full(linear.bias.shape, bias))
