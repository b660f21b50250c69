"""Writes a merged model, rounded once, with all that belongs beside its weights."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
import xxhash
from torch import Tensor

from tunewell.console import Bar, say
from tunewell.errors import Failed, Interrupted
from tunewell.exporters.trained_model import copy_processor_files
from tunewell.models import heads, sentences
from tunewell.models.weights import stored
from tunewell.models.weights.merging import Merged


def write(folder: Path, merged: Merged, dtype: torch.dtype, stop: Callable[[], object]) -> float:
    """Writes the merged weights in `dtype`, with the config and the tokenizer.

    `stop` is asked before each weight, and raises `Interrupted` by returning something true.
    Returns the rounding error as a share of the adapter's update, by norm.
    """
    config = copy.deepcopy(merged.config)
    names = [name for name in merged if name not in merged.ties]
    if _adapter_breaks_a_tie(merged):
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
    _write_companions(folder, merged)
    return rounding.relative_error()


class _Rounding:
    """Rounds merged weights, and adds up how much of the adapter's update that loses."""

    def __init__(self, merged: Merged, dtype: torch.dtype) -> None:
        self._merged = merged
        self._dtype = dtype
        self._squared_error = 0.0
        self._squared_update = 0.0

    def round(self, name: str) -> Tensor:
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
        if not self._squared_update:
            return 0.0
        return float((self._squared_error / self._squared_update) ** 0.5)


def _squared_distance(first: Tensor, second: Tensor) -> float:
    """Sums in chunks, since an embedding table may be a large part of the memory allowed."""
    first_chunks = first.reshape(-1).split(2**22)
    second_chunks = second.reshape(-1).split(2**22)
    pairs = zip(first_chunks, second_chunks, strict=True)
    return sum(float((a - b).square().sum()) for a, b in pairs)


def _adapter_breaks_a_tie(merged: Merged) -> bool:
    """Compares by digest, so that only one of two tied tables is in memory at a time."""

    def digest(name: str) -> str:
        return xxhash.xxh3_128_hexdigest(merged[name].float().contiguous().numpy().data)

    for name, tied_to in merged.ties.items():
        is_changed = merged.is_changed(name) or merged.is_changed(tied_to)
        if is_changed and digest(name) != digest(tied_to):
            return True
    return False


def _write_companions(folder: Path, merged: Merged) -> None:
    """Writes what belongs beside the weights: the adapter's files, or else its base model's."""
    source = merged.source
    copy_processor_files(source, folder)
    generation = source.folder_with("generation_config.json") / "generation_config.json"
    if generation.is_file():
        shutil.copyfile(generation, folder / generation.name)
    if merged.trust_remote_code:
        for file in source.root.folder.glob("*.py"):
            shutil.copyfile(file, folder / file.name)

    if not source.has_tokenizer:
        return
    tokenizer_folder = source.folder_with("tokenizer_config.json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tokenizer_folder, trust_remote_code=merged.trust_remote_code
    )
    tokenizer.save_pretrained(folder)
    template = tokenizer_folder / "chat_template.json"  # a processor's
    if template.is_file() and not tokenizer.chat_template:
        shutil.copyfile(template, folder / template.name)

    has_no_head = merged.model.base_model is merged.model
    if heads.has_sentence_layout(source) and has_no_head:
        layout = sentences.read(source, merged.config, tokenizer)
        sentences.write(folder, layout, sentences.SentenceHead(layout).state_dict())
