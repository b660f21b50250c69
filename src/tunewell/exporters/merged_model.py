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
from tunewell.models import sentences
from tunewell.models.weights import stored
from tunewell.models.weights.merging import Merged

COMPANIONS = ("generation_config.json", "preprocessor_config.json", "processor_config.json")


def write(folder: Path, merged: Merged, dtype: torch.dtype, stop: Callable[[], object]) -> float:
    """Returns the rounding's error as a share of the adapter's update, by norm."""
    config = copy.deepcopy(merged.config)
    names = [name for name in merged if name not in merged.ties]
    if _comes_untied(merged):
        say("The adapter sets the output layer apart from the embeddings, so they are untied.")
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        names = list(merged)
    error = update = 0.0
    with Bar("Merging", len(names)) as bar:
        places = {name: place for place, name in enumerate(names, 1)}

        def rounded(name: str) -> Tensor:
            nonlocal error, update
            bar.show(places[name], f"{places[name]:,} of {len(names):,} weights")
            if stop():
                raise Interrupted
            exact = merged[name]
            result = exact.to(dtype) if exact.is_floating_point() else exact
            if merged.is_changed(name):
                if not result.isfinite().all():
                    raise Failed(f"{name} is not finite once merged. Try compute.precision=fp32.")
                if (base := merged.base(name)) is not None and base.shape == exact.shape:
                    error += _squared_distance(exact, result)
                    update += _squared_distance(exact, base)
            return result

        stored.write(folder, merged.model, names, rounded)
    config.architectures, config.dtype = [type(merged.model).__name__], dtype
    config.save_pretrained(folder)
    _companions(folder, merged)
    return float((error / update) ** 0.5) if update else 0.0


def _squared_distance(exact: Tensor, other: Tensor) -> float:
    """In pieces, since a table may be a large part of the memory that is allowed."""
    pieces = zip(*(t.reshape(-1).split(2**22) for t in (exact, other)), strict=True)
    return sum(float((a - b).square().sum()) for a, b in pieces)


def _comes_untied(merged: Merged) -> bool:
    def digest(name: str) -> str:
        return xxhash.xxh3_128_hexdigest(merged[name].float().contiguous().numpy().data)

    return any(
        any(map(merged.is_changed, pair)) and digest(pair[0]) != digest(pair[1])
        for pair in merged.ties.items()
    )


def _companions(folder: Path, merged: Merged) -> None:
    source, tokenizer = merged.source, None
    for name in COMPANIONS:
        if (file := source.folder_with(name) / name).is_file():
            shutil.copyfile(file, folder / name)
    for file in source.root.folder.glob("*.py") if merged.trust_remote_code else ():
        shutil.copyfile(file, folder / file.name)
    home = source.folder_with("tokenizer_config.json")
    if any(home.glob("tokenizer*")) or any(home.glob("vocab.*")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            home, trust_remote_code=merged.trust_remote_code
        )
        tokenizer.save_pretrained(folder)
    if tokenizer and sentences.is_embedder(source) and merged.model.base_model is merged.model:
        layout = sentences.read(source, merged.config, tokenizer)
        sentences.write(folder, layout, sentences.Head(layout).state_dict())
