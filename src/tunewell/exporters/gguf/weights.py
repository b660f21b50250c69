"""Writes a GGUF file's settings and tensors, one weight at a time."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from tunewell.console import Bar, say
from tunewell.errors import Failed
from tunewell.exporters.gguf import Unsupported
from tunewell.exporters.gguf.vocabulary import Vocabulary

# llama.cpp's architecture, by transformers' type of the text model.
ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "mixtral": "llama",
    "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe",
    "gemma": "gemma", "gemma2": "gemma2", "gemma3_text": "gemma3",
}  # fmt: skip
_TYPES = gguf.GGMLQuantizationType
_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_OUTSIDE_LAYERS = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm", "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v", "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm", "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp", "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
}  # fmt: skip
_TEXT_WEIGHT = re.compile(
    r"(?:model\.)?(?:language_model\.)?(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?"
)


def write(
    file: Path,
    model: Any,
    weights: Mapping[str, Tensor],
    vocabulary: Vocabulary,
    quantize: str,
    name: str,
) -> None:
    """`model` gives the config and the shapes, and needs no weights of its own."""
    config = model.config.get_text_config()
    writer = gguf.GGUFWriter(file, ARCHITECTURES[config.model_type])
    writer.add_name(name)
    writer.add_file_type(_FILE_TYPES[quantize])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_settings(writer, config)
    vocabulary.add_to(writer, config.vocab_size)

    shapes = {
        key: weight.shape for key, weight in model.state_dict().items() if _new_name(key, config)
    }
    if len(shapes) < len(model.state_dict()):
        say("Only the text model is written. Its parts for images and sound are left out.")
    for tied, original in model.all_tied_weights_keys.items():
        if tied in shapes and (
            tied not in weights or torch.equal(weights[tied], weights[original])
        ):
            del shapes[tied]
        elif config.model_type.startswith("gemma"):
            raise Unsupported("a Gemma whose output layer is not tied")
    extra = dict(_rope_factors(config))
    outline = [
        each
        for key in shapes
        for each in _converted(key, torch.empty(shapes[key], device="meta"), config)
    ]
    for new_name, tensor in [*extra.items(), *outline]:
        kind = _type_of(new_name, tensor.shape, quantize)
        block, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(
            new_name, tensor.shape, np.dtype(np.float32), tensor.numel() // block * size, kind
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in extra.values():
            writer.write_tensor_data(tensor.numpy())
        with Bar("Writing", len(shapes)) as bar:
            for done, key in enumerate(shapes, 1):
                for new_name, tensor in _converted(key, weights[key].detach().float(), config):
                    writer.write_tensor_data(_rounded(new_name, tensor, quantize))
                bar.show(done, f"{done:,} of {len(shapes):,} weights")
    finally:
        writer.close()


def require_support(config: Any) -> None:
    config = config.get_text_config()
    if config.model_type not in ARCHITECTURES:
        raise Unsupported(f"the architecture {config.model_type}")
    if _rope(config)["rope_type"] not in ("default", "linear", "yarn", "llama3"):
        raise Unsupported(f"rotary positions of the type {_rope(config)['rope_type']}")


def _head_size(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def _rope(config: Any) -> dict[str, Any]:
    return dict(config.rope_parameters.get("full_attention", config.rope_parameters))


def _add_settings(writer: Any, config: Any) -> None:
    head_size, rope, window = (
        _head_size(config),
        _rope(config),
        getattr(config, "sliding_window", None),
    )
    length = config.max_position_embeddings
    if config.model_type in ("gemma2", "gemma3_text"):
        writer.add_sliding_window(window)
        if "full_attention" in config.layer_types:
            writer.add_sliding_window_pattern(config.layer_types.index("full_attention") + 1)
    elif window:  # which llama.cpp ignores for these, so it agrees only that far
        length = min(length, window)
    writer.add_context_length(length)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if "sliding_attention" in config.rope_parameters:
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if getattr(config, "attn_logit_softcapping", None):
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
    if getattr(config, "final_logit_softcapping", None):
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    if config.model_type in ("mixtral", "qwen3_moe"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "qwen3_moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def _rope_factors(config: Any) -> Iterator[tuple[str, Tensor]]:
    """Llama 3 slows its low frequencies down. llama.cpp takes that as a divisor for each."""
    rope, size = _rope(config), _head_size(config)
    if rope["rope_type"] == "llama3":
        frequencies = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        yield "rope_freqs.weight", 1 / (kept + (1 - kept) / rope["factor"])


def _new_name(key: str, config: Any) -> str | None:
    """None for a weight outside the text model."""
    match = _TEXT_WEIGHT.fullmatch(key)
    assert match is not None
    layer, module, ending = match[1], match[2], match[3] or ".weight"
    if layer is None:
        return _OUTSIDE_LAYERS[module] + ending if module in _OUTSIDE_LAYERS else None
    if module not in _IN_A_LAYER:
        raise Unsupported(f"the weight {key}")
    if module == "post_attention_layernorm" and config.model_type in ("gemma2", "gemma3_text"):
        return f"blk.{layer}.post_attention_norm{ending}"
    return f"blk.{layer}.{_IN_A_LAYER[module]}{ending}"


def _converted(key: str, weight: Tensor, config: Any) -> Iterator[tuple[str, Tensor]]:
    name = str(_new_name(key, config))
    if "ffn_gate_up_exps" in name:
        for part, half in zip(("gate", "up"), weight.chunk(2, dim=1), strict=True):
            yield name.replace("gate_up", part), half
        return
    if ARCHITECTURES[config.model_type] == "llama" and re.search(r"\.attn_[qk]\.", name):
        # transformers rotates a head's two halves together, and llama.cpp its neighbouring rows.
        weight = weight.unflatten(0, (-1, 2, _head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
    if config.model_type.startswith("gemma") and name.endswith("norm.weight"):
        weight = weight + 1  # Gemma stores the scale's distance from 1
    yield name, weight


def _type_of(name: str, shape: torch.Size, quantize: str) -> Any:
    if len(shape) == 1 or "ffn_gate_inp" in name:
        return _TYPES.F32
    fills_blocks = shape[-1] % gguf.GGML_QUANT_SIZES[_TYPES.Q8_0][0] == 0
    return _TYPES.Q8_0 if quantize == "q8_0" and fills_blocks else _TYPES.F16


def _rounded(name: str, weight: Tensor, quantize: str) -> np.ndarray:
    kind = _type_of(name, weight.shape, quantize)
    if kind == _TYPES.F16 and not weight.half().isfinite().all():
        raise Failed(f"{name} has values beyond the range of f16. Try --quantize q8_0.")
    return np.asarray(gguf.quants.quantize(weight.contiguous().numpy(), kind))
