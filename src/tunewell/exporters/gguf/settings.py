"""Decides whether llama.cpp computes what a model's config says, and writes that config.

llama.cpp has one fixed computation for each architecture, and reads only some settings from the
file. So each key of a config must be one that is written, one that has no effect on the logits, or
one that has the value which llama.cpp assumes.
"""

import math
import re
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

from tunewell.exporters.gguf import Unsupported, cannot_run

# llama.cpp's architecture, by transformers' type of the text model.
ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "mixtral": "llama",
    "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe",
    "gemma": "gemma", "gemma2": "gemma2", "gemma3_text": "gemma3",
}  # fmt: skip
WITH_EXPERTS = ("mixtral", "qwen3_moe")
LATER_GEMMAS = ("gemma2", "gemma3_text")
# Multimodal models that hand a prompt without images or sound to their text model as it is.
# PaliGemma is not one, since it attends to its prompt in both directions.
_MULTIMODAL = (
    "gemma3", "idefics3", "internvl", "llava", "llava_next", "llava_onevision", "mistral3",
    "smolvlm", "voxtral",
)  # fmt: skip

# Keys that are written to the file, or that decide which tensors it has.
_WRITTEN = {
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps", "rope_parameters",
    "sliding_window", "layer_types", "tie_word_embeddings", "num_local_experts",
    "num_experts_per_tok", "moe_intermediate_size", "attention_bias", "mlp_bias",
    "query_pre_attn_scalar",
}  # fmt: skip
# Keys that matter only in training or loading, or that transformers has turned into those above.
_WITHOUT_EFFECT = {
    "attention_dropout", "initializer_range", "pretraining_tp", "gradient_checkpointing",
    "output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "neftune_noise_alpha",
    "auto_map", "quantization_config", "tokenizer_class", "torch_dtype", "attn_implementation",
    "use_sliding_window", "max_window_layers", "sliding_window_pattern", "rope_local_base_freq",
    "rope_theta", "rope_scaling", "num_experts",
    # Published configs have these, and transformers' models of the types above never read them.
    "is_llama_config", "rope_interleaved", "use_mrope", "sliding_window_size", "use_qk_norm",
    "qkv_bias", "shared_expert_intermediate_size", "max_sequence_length",
    "transformers.js_config", "task_specific_params", "perceiver_config", "pixel_shuffle_factor",
    "qk_layer_norms", "use_resampler",
    # Earlier versions of transformers wrote these into every nested config.
    "add_cross_attention", "cross_attention_hidden_size", "finetuning_task", "is_decoder", "prefix",
    "pruned_heads", "tf_legacy_loss", "tie_encoder_decoder", "torchscript", "use_bfloat16",
}  # fmt: skip
_BOOKKEEPING = re.compile(r"_.*|unsloth_.*|.*_token_id")

_SILU = ("silu", "swish")
# Gemma 1's config names the exact GELU, though the model was trained with this approximation.
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu")
_OFF = (False, None)

# The keys that each type of rotary position embedding may have, beside its type and its base.
# Dynamic scaling changes nothing within the model's context length.
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ROPE_KEYS = {
    "default": set(),
    "dynamic": {"factor", _ORIGINAL_LENGTH},
    "linear": {"factor"},
    "yarn": {"factor", _ORIGINAL_LENGTH, "attention_factor", "beta_fast", "beta_slow", "finetuned"},
    "llama3": {"factor", _ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"},
}
_ROPE_DEFAULTS = {"partial_rotary_factor": 1.0, "truncate": True}


def require_support(model: Any) -> None:
    """Check a model's class and its config.

    Raises:
        Refused: llama.cpp is known to compute something else.
        Unsupported: The architecture or one of its settings is unknown to this writer.
    """
    config = model.config.get_text_config()
    _require_usual_yarn(_rope(config))
    if config.model_type not in ARCHITECTURES:
        raise Unsupported(f"the architecture {config.model_type}")
    if config is not model.config and model.config.model_type not in _MULTIMODAL:
        raise Unsupported(f"the architecture {model.config.model_type}")
    if not type(model).__module__.startswith("transformers.models."):
        raise Unsupported("a model with code of its own")

    assumed = _assumed_values(config, is_multimodal=config is not model.config)
    for key, values in assumed.items():
        if hasattr(config, key) and getattr(config, key) not in values:
            raise cannot_run(f"{key}={getattr(config, key)} in its {config.model_type} config")
    _require_supported_rope(config)
    if config.model_type in LATER_GEMMAS and config.layer_types != _regular_layer_types(config):
        raise cannot_run("layer_types that don't repeat regularly")
    for key in config.to_dict():
        if key not in _WRITTEN and key not in assumed and not _has_no_effect(key):
            raise Unsupported(f"the key {key} of config.json")


def unusual_switch(config: Any) -> str | None:
    """Name a setting of any architecture that turns on another computation than its default.

    The converter writes an architecture's sizes, but passes over most of its switches.
    """
    config = config.get_text_config()
    for key, value in config.to_dict().items():
        default = getattr(type(config), key, value)
        is_switch = isinstance(value, bool | str) and default is not None
        if (
            is_switch
            and value != default
            and key != "tie_word_embeddings"
            and not _has_no_effect(key)
        ):
            return f"{key}={value}"
    return None


def rope_type(config: Any) -> str:
    """Return how the text model scales its rotary position embedding, if it has one."""
    return str(_rope(config.get_text_config()).get("rope_type", "default"))


def head_size(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def query_scale(config: Any) -> float:
    """Return the factor on a Gemma's queries under which llama.cpp scales attention as trained.

    llama.cpp doesn't read `query_pre_attn_scalar`. It assumes the size of a head, except in the 27B
    models, which it recognises by their depth.
    """
    if config.model_type not in LATER_GEMMAS:
        return 1.0
    is_27b = config.num_hidden_layers == (46 if config.model_type == "gemma2" else 62)
    assumed = config.hidden_size // config.num_attention_heads if is_27b else head_size(config)
    return math.sqrt(assumed / config.query_pre_attn_scalar)


def context_length(config: Any) -> int:
    """Return the longest context in which llama.cpp computes what the model does.

    llama.cpp ignores a sliding window except in Gemma, so other models agree only within theirs.
    """
    window = getattr(config, "sliding_window", None)
    if window and config.model_type not in LATER_GEMMAS:
        return int(min(window, config.max_position_embeddings))
    return int(config.max_position_embeddings)


def _has_no_effect(key: str) -> bool:
    is_common = key in PreTrainedConfig().to_dict() or key in GenerationConfig().to_dict()
    return is_common or key in _WITHOUT_EFFECT or bool(_BOOKKEEPING.fullmatch(key))


def _assumed_values(config: Any, *, is_multimodal: bool) -> dict[str, tuple[Any, ...]]:
    """Return the keys that the file doesn't store, each with the values that llama.cpp computes."""
    kind = config.model_type
    assumed: dict[str, tuple[Any, ...]] = {
        "hidden_act": _GELU if kind.startswith("gemma") else _SILU,
        "partial_rotary_factor": (1.0, None),
        "is_causal": (True,),
        "use_bidirectional_attention": _OFF,
    }
    if kind == "qwen2":
        assumed["head_dim"] = (config.hidden_size // config.num_attention_heads,)
    if kind == "qwen3_moe":
        assumed |= {"norm_topk_prob": (True,), "decoder_sparse_step": (1,)}
        assumed["mlp_only_layers"] = ([], None)
    if kind.startswith("gemma"):
        assumed["hidden_activation"] = (*_GELU, None)
    if kind in LATER_GEMMAS:
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            cap = getattr(config, key)
            if kind == "gemma2":  # whose logits llama.cpp always caps
                assumed[key] = (cap,) if cap else ()
            else:
                is_applied = key == "final_logit_softcapping" and not is_multimodal
                assumed[key] = (cap,) if is_applied else (None,)
    return assumed


def _rope(config: Any) -> dict[str, Any]:
    """Return the rotary settings of the layers that attend to the whole context."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return dict(parameters.get("full_attention", parameters))


def _require_usual_yarn(rope: dict[str, Any]) -> None:
    """Refuse YaRN settings that the converter would write, but that llama.cpp would ignore."""
    if rope.get("rope_type") != "yarn":
        return
    if not rope.get("factor"):
        raise cannot_run("no factor in its YaRN settings")
    attention_factor = 1 + 0.1 * math.log(max(rope["factor"], 1))
    usual = {"beta_fast": 32, "beta_slow": 1, "attention_factor": attention_factor}
    for key, value in usual.items():
        if rope.get(key) is not None and not math.isclose(rope[key], value, rel_tol=1e-4):
            raise cannot_run(f"{key}={rope[key]} in its YaRN settings")


def _require_supported_rope(config: Any) -> None:
    kinds = ["default", "dynamic"]
    if config.model_type not in ("gemma", "gemma2"):
        kinds.append("linear")
    if not config.model_type.startswith("gemma"):
        kinds.append("yarn")
    if ARCHITECTURES[config.model_type] == "llama":
        kinds.append("llama3")
    ropes = [(_rope(config), kinds)]
    if "sliding_attention" in config.rope_parameters:
        ropes.append((config.rope_parameters["sliding_attention"], ["default"]))
    for rope, allowed in ropes:
        kind = rope["rope_type"]
        if kind not in allowed:
            raise cannot_run(f"rope_type={kind} in its {config.model_type} config")
        for key in sorted(set(rope) - {"rope_type", "type", "rope_theta"} - _ROPE_KEYS[kind]):
            if rope[key] not in (None, _ROPE_DEFAULTS.get(key)):
                raise cannot_run(f"{key}={rope[key]} in its rope_parameters")


def _window_period(config: Any) -> int:
    """Return after how many of a Gemma's layers there is one without a sliding window."""
    return [*config.layer_types, "full_attention"].index("full_attention") + 1


def _regular_layer_types(config: Any) -> list[str]:
    period = _window_period(config)
    return [
        "sliding_attention" if number % period else "full_attention"
        for number in range(1, config.num_hidden_layers + 1)
    ]


def add_to(writer: Any, config: Any) -> None:
    """Write the settings of a text model that has passed `require_support`."""
    size = head_size(config)
    rope = _rope(config)
    if config.model_type in LATER_GEMMAS:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(_window_period(config))
        sliding_rope = config.rope_parameters.get("sliding_attention", rope)
        writer.add_rope_freq_base_swa(sliding_rope["rope_theta"])
        if config.attn_logit_softcapping:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
    writer.add_context_length(context_length(config))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope[_ORIGINAL_LENGTH])
    if config.model_type in WITH_EXPERTS:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "qwen3_moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def rope_tensors(config: Any) -> dict[str, Tensor]:
    """Return the tensors that scale the rotary frequencies, if the model needs any.

    Llama 3 slows its low frequencies down, and llama.cpp takes that as a divisor for each.
    """
    rope = _rope(config)
    if rope["rope_type"] != "llama3":
        return {}
    size = head_size(config)
    frequencies = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    turns = frequencies * rope[_ORIGINAL_LENGTH] / (2 * math.pi)
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return {"rope_freqs.weight": 1 / (kept + (1 - kept) / rope["factor"])}
