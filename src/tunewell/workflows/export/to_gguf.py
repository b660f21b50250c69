"""Exports to GGUF, by our own writer or else by llama.cpp's converter."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tunewell.console import say
from tunewell.errors import Refused
from tunewell.exporters import merged_model
from tunewell.exporters.gguf import Unsupported, llama_cpp, modelfile
from tunewell.inference.predictor import Predictor
from tunewell.models.spec import ModelSpec
from tunewell.models.weights.merging import Merged
from tunewell.models.weights.stored import Stored
from tunewell.workflows.export.gguf_check import Reference


def export(folder: Path, predictor: Predictor, quantize: str) -> dict[str, Any]:
    spec = predictor.spec
    if not spec.head.is_generative or spec.config.is_encoder_decoder:
        what = "an encoder-decoder" if spec.head.is_generative else spec.head.title
        fix = "Use `tunewell serve`" if spec.head.is_generative else "Use --format onnx"
        raise Refused(f"GGUF is for decoders that write text, and this is {what}. {fix}.")
    first = quantize if quantize == "q8_0" else "f16"
    if quantize != first and not llama_cpp.find("llama-quantize"):
        raise Refused(
            f"--quantize {quantize} needs llama-quantize. Install llama.cpp, or give q8_0."
        )

    reference, file = Reference(predictor), folder / "model.gguf"
    try:
        adds_bos = _write(file, reference, first)
    except Unsupported as part:
        _convert(file, spec, first, str(part))
        adds_bos = _adds_bos(file)
    stops = spec.tokenizer.convert_ids_to_tokens(reference.stop_ids)
    bos = spec.tokenizer.bos_token if adds_bos else ""
    text = modelfile.render(reference.template, stops, bos, reference.repetition_penalty)
    (folder / "Modelfile").write_text(text, encoding="utf-8")

    can_check = llama_cpp.find("llama-server") is not None
    figures = reference.check(file, first) if can_check else {}
    if quantize != first:
        whole = file.rename(folder / "f16.gguf")
        llama_cpp.quantize(whole, file, quantize)
        whole.unlink()
        figures = reference.check(file, quantize) if can_check else {}
    if can_check:
        return {"verified": True} | figures
    unchecked = (
        "its tokenization, its template and its answers, since llama-server is not installed"
    )
    say(f"Not checked: {unchecked}.")
    return {"verified": False, "not_checked": unchecked}


def _write(file: Path, reference: Reference, quantize: str) -> bool:
    """Returns whether the file has llama.cpp put BOS before a prompt."""
    from tunewell.exporters.gguf import weights
    from tunewell.exporters.gguf.vocabulary import Vocabulary

    spec = reference.spec
    weights.require_support(spec.config)
    vocabulary = Vocabulary(
        spec.tokenizer, reference.stop_ids, reference.ids_of("a"), bool(reference.template)
    )
    tensors: Mapping[str, torch.Tensor]
    if spec.source.base:
        tensors = merged = Merged(spec.source, spec.trust_remote_code)
        model = merged.meta_model()
    else:
        model, tensors = spec.meta_model, Stored(spec.source.weights(), spec.meta_model)
    weights.write(file, model, tensors, vocabulary, quantize, reference.name)
    return vocabulary.adds_bos


def _convert(file: Path, spec: ModelSpec, quantize: str, unsupported: str) -> None:
    if not llama_cpp.find(llama_cpp.CONVERTER):
        raise Refused(
            f"tunewell can't write {unsupported} as GGUF by itself. Set LLAMA_CPP to a checkout of "
            f"llama.cpp, whose {llama_cpp.CONVERTER} it then uses."
        )
    say(f"llama.cpp's converter writes it, because of {unsupported}.")
    if not spec.source.base:
        llama_cpp.convert(spec.source.weights(), file, quantize)
        return
    whole = file.with_name("merged")
    whole.mkdir()
    merged_model.write(
        whole, Merged(spec.source, spec.trust_remote_code), torch.float32, lambda: False
    )
    llama_cpp.convert(whole, file, quantize)
    shutil.rmtree(whole)


def _adds_bos(file: Path) -> bool:
    import gguf

    field = gguf.GGUFReader(file).get_field(gguf.Keys.Tokenizer.ADD_BOS)
    return bool(field and field.contents())
