"""Writes a trained model as plain transformers or PEFT loads it."""

import copy
import warnings
from pathlib import Path
from typing import Any

import yaml

from tunewell.job.loading import dump
from tunewell.job.schema import Job
from tunewell.models import hollow, sentences, stored
from tunewell.models.blueprint import Blueprint
from tunewell.models.loading import with_own_stops
from tunewell.models.network import Network

PIPELINES = {"classify": "text-classification", "embed": "sentence-similarity"}


def save(folder: Path, network: Network, blueprint: Blueprint, stop_ids: list[int]) -> None:
    network.unpatch()
    core, tokenizer = network.core, blueprint.tokenizer
    generation = getattr(core, "generation_config", None)
    if generation is not None:
        # transformers refuses to save settings that it loads without complaint, such as a
        # temperature without sampling. They are written below, so that they can't cost the run.
        core.generation_config = type(generation)()
    if network.model is core and any(map(hollow.is_hollow, core.parameters())):
        weights = core.state_dict(keep_vars=True)
        names = [name for name in weights if name not in core.all_tied_weights_keys]
        stored.write(
            folder, core, names, lambda name: hollow.read(weights[name]).to(weights[name].dtype)
        )
        core.config.architectures, core.config.dtype = [type(core).__name__], core.dtype
        core.config.save_pretrained(folder)
    elif network.model is core:
        core.save_pretrained(folder)
    else:
        with warnings.catch_warnings(action="ignore"):
            network.model.save_pretrained(folder, save_embedding_layers=False)
        # PEFT saves no label names. Beside a config.json transformers no longer looks for the
        # base model, so only a classifier's adapter gets one.
        if blueprint.task == "classify":
            config = copy.deepcopy(core.config)
            config.architectures = [type(core).__name__]
            config.get_text_config().vocab_size = blueprint.config.get_text_config().vocab_size
            config.save_pretrained(folder)
    if generation is not None:
        generation.eos_token_id = with_own_stops(stop_ids, generation)
        generation.pad_token_id = tokenizer.pad_token_id
        generation._from_model_config = False
        (folder / "generation_config.json").write_text(generation.to_json_string())
    if network.head is not None:
        sentences.write(folder, blueprint.sentences, network.head.state_dict())
    tokenizer.save_pretrained(folder)


def write_card(
    folder: Path, job: Job | None, base: str, figures: dict[str, float], *, merged: bool = False
) -> None:
    """The model card names no local path, since it may be published."""
    on_hub, adapter = not Path(base).is_absolute(), bool(job and job.lora) and not merged
    header: dict[str, Any] = {"library_name": "peft" if adapter else "transformers"}
    if job:
        header["pipeline_tag"] = PIPELINES.get(str(job.task), "text-generation")
        header |= {"library_name": "sentence-transformers"} if job.task == "embed" else {}
    header |= {"tags": ["tunewell"]} | ({"base_model": base} if on_hub else {})
    kind = (
        "A LoRA adapter for"
        if adapter
        else "An adapter merged into"
        if merged
        else "Fine-tuned from"
    )
    scores = "".join(f"| {name} | {value:.4g} |\n" for name, value in figures.items())
    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump(header)}---\n\n# Fine-tuned model\n\n"
        f"{kind} {f'`{base}`' if on_hub else 'a local model'}, made with tunewell.\n\n"
        + (f"| metric | value |\n|---|---|\n{scores}\n" if scores else "")
        + (f"## Settings\n\n```yaml\n{dump(job, {'task', 'lora', 'train'})}```\n" if job else ""),
        encoding="utf-8",
    )
