"""Measures the sizes of a model from which its memory use is estimated."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from transformers.quantizers.quantizers_utils import should_convert_module

from tunewell.hardware.memory import Size
from tunewell.models.weights import lazy, quantization

# The input and output widths of a usual transformer layer's matrices add up to 18 hidden sizes.
WIDTHS_IN_A_LAYER = 18
_ATTENTION_DROPOUTS = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop")
_LLAMA_MATRICES = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def measure(model: Any) -> Size:
    """Return the sizes that the memory estimate needs. The model may lie on the meta device."""
    config = model.config.get_text_config()
    weights = list(model.parameters())
    vocab_size, hidden_size = model.get_input_embeddings().weight.shape
    has_softcap = bool(getattr(config, "attn_logit_softcapping", None))

    gated_widths = norm_widths = 0
    layers: list[Any] = list(lazy.layers_of(model).values())
    if all(_is_like_llama(layer) for layer in layers):
        gated_widths = sum(layer.mlp.down_proj.in_features for layer in layers)
        norm_widths = sum(_norm_widths(layer, hidden_size) for layer in layers)
    return Size(
        weights=sum(p.numel() for p in weights),
        layer_weights=sum(p.numel() for p in weights if p.shape[:1] != (vocab_size,)),
        hidden=hidden_size,
        layers=getattr(config, "num_hidden_layers", 1),
        widths=_matrix_widths(model, vocab_size),
        heads=getattr(config, "num_attention_heads", 1),
        vocabulary=vocab_size,
        holds_scores=has_softcap or not model._supports_sdpa,
        drops_scores=any(getattr(config, key, 0) for key in _ATTENTION_DROPOUTS),
        gated_widths=gated_widths,
        norm_widths=norm_widths,
        unquantized_weights=_unquantized_weights(model, vocab_size),
    )


def _unquantized_weights(model: Any, vocab_size: int) -> int:
    """Count the parameters that stay unquantized under QLoRA, apart from the embeddings.

    They are those of fused experts, which bitsandbytes can't quantize, and of the layers that the
    checkpoint's config skips.
    """
    settings = getattr(model.config, quantization.KEY, None) or {}
    skipped = settings.get("llm_int8_skip_modules")
    total = 0
    for name, weight in model.named_parameters():
        is_skipped = not should_convert_module(name.removesuffix(".weight"), skipped)
        if (weight.ndim == 3 or is_skipped) and weight.shape[:1] != (vocab_size,):
            total += weight.numel()
    return total


def measure_by_running(model: Any, inputs: dict[str, torch.Tensor], positions: int) -> Size:
    """Return the sizes for the memory estimate of a model that reads no text.

    The model lies on the meta device, and is run on the inputs for one example. The shapes of its
    convolutions don't tell how many values enter and leave them, so those are counted and divided
    among the example's `positions`.
    """
    values = []

    def count(_: Any, inputs: Any, output: torch.Tensor) -> None:
        values.append(inputs[0].numel() + output.numel())

    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
                hooks.enter_context(module.register_forward_hook(count))
        with suppress(Exception):  # a few models need real values. The layers so far still count
            model.eval()(**{name: tensor.to("meta") for name, tensor in inputs.items()})
    weights = model.num_parameters()
    layers = max(1, len(lazy.layers_of(model)))
    widths = max(1, sum(values) // positions)
    return Size(weights, weights, max(1, widths // layers // WIDTHS_IN_A_LAYER), layers, widths)


def _matrix_widths(model: Any, vocab_size: int) -> int:
    """Sum the input and output widths of the matrices that one token goes through."""
    embeddings = {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    active_experts = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    total = 0
    for weight in model.parameters():
        if weight.ndim not in (2, 3) or len(weight) == vocab_size or weight in embeddings:
            continue
        if weight.ndim == 3:  # [experts, rows, columns]
            total += active_experts * sum(weight.shape[1:])
        else:
            total += sum(weight.shape)
    return total


def _is_like_llama(layer: Any) -> bool:
    """Return whether a layer has RMSNorm, and exactly the seven matrices of a Llama layer."""
    matrices = sorted(name.split(".")[-2] for name, p in layer.named_parameters() if p.ndim > 1)
    has_mlp = hasattr(getattr(layer, "mlp", None), "down_proj")
    return has_mlp and matrices == sorted(_LLAMA_MATRICES) and _norm_widths(layer, 1) > 0


def _norm_widths(layer: Any, hidden_size: int) -> int:
    """Sum the widths of the inputs of a layer's RMSNorms."""
    total = 0
    for name, module in layer.named_modules():
        if not type(module).__name__.endswith("RMSNorm"):
            continue
        if name.endswith(("q_norm", "k_norm")):
            total += layer.get_submodule(name.replace("_norm", "_proj")).out_features
        else:
            total += hidden_size
    return total
