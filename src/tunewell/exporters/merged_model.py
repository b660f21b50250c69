"""Writes a model with its adapter merged in, rounding each weight only once."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tunewell.console import Bar, say
from tunewell.errors import Failed, Interrupted
from tunewell.files import read_json
from tunewell.models import sentences
from tunewell.models.loading.sentence_files import has_sentence_modules
from tunewell.models.loading.source import ModelSource
from tunewell.models.media.processors import copy_processor_files
from tunewell.models.spec import ModelSpec
from tunewell.models.weights import quantization, stored
from tunewell.models.weights.merging import Merged
from tunewell.rendering.templates.prompt_prefix import with_prompt_prefix


def write(folder: Path, merged: Merged, dtype: torch.dtype, stop: Callable[[], object]) -> float:
    """Write the merged weights in `dtype`, with the config and the tokenizer.

    Return the norm of the rounding error, as a share of the norm of the adapter's update. `stop` is
    called before each weight, and if it returns true, `Interrupted` is raised.
    """
    config = copy.deepcopy(merged.config)
    names = [name for name in merged if name not in merged.ties]
    if merged.broken_ties():
        say("The adapter changes the output layer or the embeddings alone, so they are untied.")
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
        names = list(merged)

    rounding = _Rounding(merged, dtype)
    numbers = {name: number for number, name in enumerate(names, 1)}
    with Bar("Merging", len(names)) as bar:

        def read_weight(name: str) -> Tensor:
            bar.show(numbers[name], f"{numbers[name]:,} of {len(names):,} weights")
            if stop():
                raise Interrupted
            return rounding.round(name)

        stored.write(folder, merged.model, names, read_weight)

    config.architectures = [type(merged.model).__name__]
    config.dtype = dtype
    config.save_pretrained(folder)
    _write_companions(folder, merged.source, merged.model, merged.trust_remote_code)
    return rounding.relative_error()


def write_dequantized(folder: Path, spec: ModelSpec) -> None:
    """Write a whole model as an ordinary checkpoint, for a program that can't read its own files.

    Quantized weights are written in fp32 or bf16, whichever holds them exactly, and the names that
    a wrapper such as `torch.compile` has changed are restored.
    """
    model = spec.meta_model
    weights = stored.Stored(spec.source.weights(), model, spec.source.name)
    weights.require_complete()
    tied = model.all_tied_weights_keys.keys() - weights.broken_ties()
    names = [name for name in model.state_dict() if name in weights and name not in tied]
    stored.write(folder, model, names, weights.__getitem__)
    config = copy.deepcopy(spec.config)
    quantization.remove_from(config)
    config.save_pretrained(folder)
    _write_companions(folder, spec.source, model, spec.trust_remote_code)


class _Rounding:
    """Rounds merged weights, and adds up how much of the adapter's update that loses."""

    def __init__(self, merged: Merged, dtype: torch.dtype) -> None:
        self._merged = merged
        self._dtype = dtype
        self._squared_error = 0.0
        self._squared_update = 0.0

    def round(self, name: str) -> Tensor:
        """Return a merged weight in the output dtype, and add its rounding error to the total."""
        exact = self._merged[name]
        rounded = exact.to(self._dtype) if exact.is_floating_point() else exact
        if not self._merged.is_changed(name):
            return rounded
        if not rounded.isfinite().all():
            raise Failed(f"{name} is not finite once merged. Try compute.precision=fp32.")
        base = self._merged.base(name)
        if base is not None and base.shape == exact.shape:
            self._squared_error += _squared_distance(exact, rounded)
            self._squared_update += _squared_distance(exact, base)
        return rounded

    def relative_error(self) -> float:
        """Return the norm of the rounding errors so far, over the norm of the adapter's update."""
        if not self._squared_update:
            return 0.0
        return float((self._squared_error / self._squared_update) ** 0.5)


def _squared_distance(first: Tensor, second: Tensor) -> float:
    """Sum the squared differences of two tensors, in chunks so that it needs little memory."""
    first_chunks = first.reshape(-1).split(2**22)
    second_chunks = second.reshape(-1).split(2**22)
    pairs = zip(first_chunks, second_chunks, strict=True)
    return sum(float((a - b).square().sum()) for a, b in pairs)


def _write_companions(
    folder: Path, source: ModelSource, model: Any, trust_remote_code: bool
) -> None:
    """Write the tokenizer and the other files of the adapter, or else those of its base model."""
    copy_processor_files(source, folder)
    generation = source.folder_with("generation_config.json") / "generation_config.json"
    if generation.is_file():
        shutil.copyfile(generation, folder / generation.name)
    if trust_remote_code:
        for file in source.root.folder.glob("*.py"):
            shutil.copyfile(file, folder / file.name)

    if not source.has_tokenizer:
        return
    tokenizer_folder = source.folder_with("tokenizer_config.json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tokenizer_folder, trust_remote_code=trust_remote_code
    )
    prefix = read_json(generation).get("prompt_prefix") if generation.is_file() else None
    if prefix and isinstance(tokenizer.chat_template, str):  # an adapter's template may lack it
        tokenizer.chat_template = with_prompt_prefix(tokenizer.chat_template, prefix)
    tokenizer.save_pretrained(folder)
    template = tokenizer_folder / "chat_template.json"  # Processors save their template here.
    if template.is_file() and not tokenizer.chat_template:
        shutil.copyfile(template, folder / template.name)

    has_no_head = model.base_model is model
    if has_sentence_modules(source) and has_no_head:
        layout = sentences.read(source, model.config, tokenizer)
        sentences.write(folder, layout, sentences.SentenceHead(layout).state_dict())
