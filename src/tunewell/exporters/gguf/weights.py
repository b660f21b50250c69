"""Writes a GGUF file of one of the architectures in `settings`, one weight at a time."""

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
from tunewell.exporters.gguf import Unsupported, cannot_run, settings
from tunewell.exporters.gguf.vocabulary import GgufVocabulary

_TYPES = gguf.GGMLQuantizationType
_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
# llama.cpp's names, by transformers' names within a layer.
_QKV = {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"}
_ATTENTION = _QKV | {"self_attn.o_proj": "attn_output"}
_MLP = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_EXPERTS = {
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}


def write(
    file: Path,
    model: Any,
    weights: Mapping[str, Tensor],
    vocabulary: GgufVocabulary,
    quantize: str,
    name: str,
) -> None:
    """Write the text part of a model that has passed `settings.require_support`.

    `model` gives the config and the shapes, and needs no weights of its own.
    """
    config = model.config.get_text_config()
    names = _names_to_write(model, weights)
    if config is not model.config:
        say("Only the text model is written. Its parts for images and sound are left out.")
    writer = gguf.GGUFWriter(file, settings.ARCHITECTURES[config.model_type])
    # llama.cpp changes the tokenization of any model whose name holds "phi3" or "phi-3".
    writer.add_name(re.sub(r"(?i)(phi)-?3", r"\1 3", name))
    writer.add_file_type(_FILE_TYPES[quantize])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    settings.add_to(writer, config)
    vocabulary.add_tokens_to(writer, config.vocab_size)
    vocabulary.add_prompting_to(writer)

    extra = settings.rope_tensors(config)
    outline = list(extra.items())
    state = model.state_dict()
    for key, new_name in names.items():
        outline += _converted(new_name, torch.empty(state[key].shape, device="meta"), config)
    for new_name, tensor in outline:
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
        with Bar("Writing", len(names)) as bar:
            for done, key in enumerate(names, 1):
                weight = weights[key].detach().float()
                for new_name, tensor in _converted(names[key], weight, config):
                    writer.write_tensor_data(_rounded(new_name, tensor, quantize))
                bar.show(done, f"{done:,} of {len(names):,} weights")
    finally:
        writer.close()


def tensor_names(model: Any) -> dict[str, str]:
    """Return llama.cpp's name for each weight of the text model, by transformers' name.

    Raises:
        Unsupported: The text model's weights are not exactly those that llama.cpp expects.
    """
    config = model.config.get_text_config()
    module_names = {module: name for name, module in model.named_modules()}
    decoder = module_names[model.get_input_embeddings()].rpartition(".")[0]
    head = module_names[model.get_output_embeddings()]
    names = {f"{decoder}.embed_tokens.weight": "token_embd.weight"}
    for layer in range(config.num_hidden_layers):
        for key, name in _names_in_a_layer(config).items():
            names[f"{decoder}.layers.{layer}.{key}"] = f"blk.{layer}.{name}"
    names[f"{decoder}.norm.weight"] = "output_norm.weight"
    names[f"{head}.weight"] = "output.weight"

    own = {key for key in model.state_dict() if key.startswith((f"{decoder}.", f"{head}."))}
    if left_over := sorted(own - set(names)):
        raise Unsupported(f"the weight {left_over[0]}")
    if absent := sorted(set(names) - own):
        raise Unsupported(f"a {config.model_type} without the weight {absent[0]}")
    return names


def _names_in_a_layer(config: Any) -> dict[str, str]:
    kind = config.model_type
    has_experts = kind in settings.WITH_EXPERTS
    modules = _NORMS | _ATTENTION
    if not has_experts:
        modules |= _MLP
    if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
        modules |= _HEAD_NORMS
    if kind in settings.LATER_GEMMAS:
        modules |= _GEMMA_NORMS
    biased = dict(_QKV) if kind == "qwen2" else {}
    if kind == "llama" and config.attention_bias:
        biased |= _ATTENTION
    if kind == "llama" and config.mlp_bias:
        biased |= _MLP
    names = {f"{module}.weight": f"{name}.weight" for module, name in modules.items()}
    names |= {f"{module}.bias": f"{name}.bias" for module, name in biased.items()}
    return names | _EXPERTS if has_experts else names


def _names_to_write(model: Any, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Return `tensor_names` without an output layer that only repeats the embeddings."""
    names = tensor_names(model)
    embeddings, *_, head = names
    is_tied = head in model.all_tied_weights_keys
    if is_tied and (head not in weights or torch.equal(weights[head], weights[embeddings])):
        del names[head]
    if head in names and model.config.get_text_config().model_type in ("gemma", "gemma2"):
        raise cannot_run("Gemma's layers and an output layer that is not tied to the embeddings")
    return names


def _converted(name: str, weight: Tensor, config: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that llama.cpp stores for the weight that it calls `name`."""
    if "ffn_gate_up_exps" in name:
        for part, half in zip(("gate", "up"), weight.chunk(2, dim=1), strict=True):
            yield name.replace("gate_up", part), half
        return
    if settings.ARCHITECTURES[config.model_type] == "llama" and re.search(r"\.attn_[qk]\.", name):
        # transformers rotates a head's two halves together, and llama.cpp its neighbouring rows.
        halves = weight.unflatten(0, (-1, 2, settings.head_size(config) // 2))
        weight = halves.transpose(1, 2).flatten(0, 2)
    if config.model_type.startswith("gemma") and name.endswith("norm.weight"):
        weight = weight + 1  # Gemma stores the scale's distance from 1
    last_on_queries = ".attn_q_norm." if config.model_type == "gemma3_text" else ".attn_q."
    if last_on_queries in name:
        weight = weight * settings.query_scale(config)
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
