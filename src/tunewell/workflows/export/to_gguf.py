"""Exports to GGUF, by our own writer or else by llama.cpp's converter."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tunewell.console import say
from tunewell.errors import Refused
from tunewell.exporters import merged_model
from tunewell.exporters.gguf import Unsupported, converted, llama_cpp, modelfile, settings, weights
from tunewell.exporters.gguf.vocabulary import GgufVocabulary
from tunewell.inference.predictor import Predictor
from tunewell.models.spec import ModelSpec
from tunewell.models.weights.merging import Merged
from tunewell.models.weights.stored import Stored
from tunewell.workflows.export.gguf_check import Reference


def export(folder: Path, predictor: Predictor, quantize: str) -> dict[str, Any]:
    """Write model.gguf and a Modelfile into `folder`, and return the metrics of their check."""
    spec = predictor.spec
    if not spec.head.is_generative or spec.config.is_encoder_decoder:
        what = spec.head.title
        fix = "Use --format onnx"
        if spec.head.is_generative:
            what = "an encoder-decoder"
            fix = "Use `tunewell serve`"
        raise Refused(f"GGUF is for decoders that write text, and this is {what}. {fix}.")
    first = quantize if quantize == "q8_0" else "f16"
    if quantize != first and not llama_cpp.find("llama-quantize"):
        raise Refused(
            f"--quantize {quantize} needs llama-quantize. Install llama.cpp, or give q8_0."
        )

    reference = Reference(predictor)
    vocabulary = GgufVocabulary(
        reference.tokenizer,
        reference.stop_ids,
        reference.ids_of("a"),
        has_template=bool(reference.template),
        prompts=reference.sample_prompts(),
    )
    file = folder / "model.gguf"
    try:
        _write(file, reference, vocabulary, first)
    except Unsupported as part:
        _convert(file, reference, vocabulary, first, str(part))

    checked = _check(file, reference, first)
    if quantize != first:
        whole = file.rename(folder / "f16.gguf")
        llama_cpp.quantize(whole, file, quantize)
        whole.unlink()
        checked = _check(file, reference, quantize)
    if not checked["verified"]:
        say(f"Not checked: {checked['not_checked']}.")
    warnings = modelfile.write(
        folder / "Modelfile",
        reference.template,
        spec.tokenizer.convert_ids_to_tokens(reference.stop_ids),
        bos=spec.tokenizer.bos_token if vocabulary.adds_bos else "",
        opening=vocabulary.opening,
        tools=reference.tools(),
        splits_as_trained=vocabulary.is_followed_by_ollama(
            spec.config.get_text_config().model_type
        ),
    )
    return checked | {"ollama_warnings": warnings}


def _check(file: Path, reference: Reference, quantize: str) -> dict[str, Any]:
    """Check the file with llama-server if that is installed, and return what was found."""
    if llama_cpp.find("llama-server"):
        return {"verified": True} | reference.check(file, quantize)
    unchecked = (
        "its tokenization, its template and its answers, since llama-server is not installed"
    )
    return {"verified": False, "not_checked": unchecked}


def _write(file: Path, reference: Reference, vocabulary: GgufVocabulary, quantize: str) -> None:
    """Write the GGUF file with our own writer, or raise `Unsupported` before writing anything."""
    spec = reference.spec
    settings.require_support(spec.meta_model)
    if vocabulary.unknown:
        raise Unsupported(vocabulary.unknown)
    tensors: Mapping[str, torch.Tensor]
    if spec.source.base:
        tensors = merged = Merged(spec.source, spec.trust_remote_code)
        model = merged.meta_model()
    else:
        model = spec.meta_model
        tensors = stored = Stored(spec.source.weights(), model, spec.source.name)
        stored.require_complete()
    weights.write(file, model, tensors, vocabulary, quantize, reference.name)


def _convert(
    file: Path, reference: Reference, vocabulary: GgufVocabulary, quantize: str, unsupported: str
) -> None:
    """Write the file with llama.cpp's converter. `unsupported` is why our writer could not."""
    spec = reference.spec
    if not llama_cpp.find(llama_cpp.CONVERTER):
        raise Refused(
            f"tunewell can't write {unsupported} as GGUF by itself. Set LLAMA_CPP to a checkout of "
            f"llama.cpp, whose {llama_cpp.CONVERTER} it then uses."
        )
    doubt = _what_the_converter_may_drop(spec, vocabulary)
    if doubt and not llama_cpp.find("llama-server"):
        raise Refused(
            f"llama.cpp's converter may leave out {doubt} without saying so. Install llama-server, "
            "so that the file can be checked, or use `tunewell serve`."
        )
    say(f"llama.cpp's converter writes it, because of {unsupported}.")
    with tempfile.TemporaryDirectory(dir=file.parent) as name:
        folder = Path(name)
        breaks_a_tie = _write_plain_checkpoint(folder, spec)
        is_tied = bool(spec.meta_model.all_tied_weights_keys)
        if not spec.trust_remote_code:
            converted.forbid_own_code(folder)
        converted.write(
            file,
            folder,
            spec.config,
            vocabulary,
            quantize=quantize,
            name=reference.name,
            has_own_head=breaks_a_tie or not is_tied,
        )


def _what_the_converter_may_drop(spec: ModelSpec, vocabulary: GgufVocabulary) -> str | None:
    """Name a feature of the model that llama.cpp's converter may silently omit, or return None.

    Only running the file in llama-server can show whether the feature was kept.
    """
    config = spec.config.get_text_config()
    if config.model_type in settings.ARCHITECTURES:
        if settings.query_scale(config) != 1:
            return "query_pre_attn_scalar"
        try:
            settings.require_support(spec.meta_model)
            weights.tensor_names(spec.meta_model)
        except Unsupported as part:
            return str(part)
    elif switch := settings.unusual_switch(spec.config):
        return switch
    return None if vocabulary.is_safe_to_convert() else vocabulary.unknown


def _write_plain_checkpoint(folder: Path, spec: ModelSpec) -> bool:
    """Put the model into `folder` for the converter, with any adapter merged and unquantized.

    Return whether weights that the base model's config ties, such as the embeddings and the output
    layer, now differ.
    """
    if spec.source.base:
        merged = Merged(spec.source, spec.trust_remote_code)
        merged_model.write(folder, merged, torch.float32, lambda: False)
        return bool(merged.broken_ties()) or len(merged.ties) < len(
            spec.meta_model.all_tied_weights_keys
        )
    stored = Stored(spec.source.weights(), spec.meta_model, spec.source.name)
    stored.require_complete()
    breaks_a_tie = bool(stored.broken_ties())
    if stored.files.is_as_stored and not breaks_a_tie:
        for file in spec.source.weights().iterdir():
            (folder / file.name).symlink_to(file.resolve())
    else:
        merged_model.write_dequantized(folder, spec)
    return breaks_a_tie
