"""The sizes from which a model's memory is calculated, read off its modules."""

from typing import Any

import torch

from tunewell.hardware.memory import Size
from tunewell.models.weights import lazy

_ATTENTION_DROPOUTS = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop")
_LLAMAS_MATRICES = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def measure(model: Any) -> Size:
    """The model may lie on the meta device."""
    text = model.config.get_text_config()
    every = list(model.parameters())
    rows, hidden = model.get_input_embeddings().weight.shape
    tables = {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    matrices = [p for p in every if p.ndim in (2, 3) and len(p) != rows and p not in tables]
    active = getattr(text, "num_experts_per_tok", None) or 1
    layers: list[Any] = list(lazy.layers_of(model).values())
    if not all(map(_is_llamas_kind, layers)):
        layers = []
    return Size(
        weights=sum(p.numel() for p in every),
        layer_weights=sum(p.numel() for p in every if p.shape[:1] != (rows,)),
        hidden=hidden,
        layers=getattr(text, "num_hidden_layers", 1),
        widths=sum(sum(p.shape[-2:]) * active ** (p.ndim - 2) for p in matrices),
        heads=getattr(text, "num_attention_heads", 1),
        vocabulary=rows,
        holds_scores=bool(getattr(text, "attn_logit_softcapping", None))
        or not model._supports_sdpa,
        drops_scores=any(getattr(text, key, 0) for key in _ATTENTION_DROPOUTS),
        gated_widths=sum(layer.mlp.down_proj.in_features for layer in layers),
        norm_widths=sum(_norm_widths(layer, hidden) for layer in layers),
    )


def _is_llamas_kind(layer: Any) -> bool:
    """It has Llama's seven matrices and no others, and RMSNorm."""
    matrices = sorted(name.split(".")[-2] for name, p in layer.named_parameters() if p.ndim > 1)
    has_mlp = hasattr(getattr(layer, "mlp", None), "down_proj")
    return has_mlp and matrices == sorted(_LLAMAS_MATRICES) and _norm_widths(layer, 1) > 0


def _norm_widths(layer: Any, hidden: int) -> int:
    total = 0
    for name, module in layer.named_modules():
        if not type(module).__name__.endswith("RMSNorm"):
            continue
        if name.endswith(("q_norm", "k_norm")):
            total += layer.get_submodule(name.replace("_norm", "_proj")).out_features
        else:
            total += hidden
    return total
