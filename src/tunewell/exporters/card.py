"""Writes the model card. It names no local path, since it may be published."""

import html
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from tunewell.errors import plural
from tunewell.exporters import usage
from tunewell.job import code
from tunewell.job.loading import dump
from tunewell.job.schema import Job
from tunewell.models.heads import Head

MAX_LABELS = 100


def write_card(
    folder: Path,
    job: Job | None,
    head: Head | None,
    base: str,
    metrics: dict[str, float],
    facts: dict[str, Any] | None = None,
    *,
    merged: bool = False,
) -> None:
    """Write the model card, README.md, into a saved model's folder.

    `job` is None for another tool's adapter, and `head` is None if tunewell doesn't know it.
    `facts` are what the run has recorded about its data.
    """
    is_adapter = bool(job and job.lora) and not merged
    metadata = ModelCardData(
        base_model=None if _is_local(base) else base,
        library_name="peft" if is_adapter else "transformers",
        tags=["tunewell"],
    )
    if head:
        metadata.pipeline_tag = head.hub_tag(facts or {})
        if head.library != "transformers":  # such a library loads adapters too
            metadata.library_name = head.library
    if job:
        metadata.datasets = [path for path in _paths(job, "train") if not _is_local(path)] or None

    relation = "Fine-tuned from"
    if merged:
        relation = "An adapter merged into"
    elif is_adapter:
        relation = "A LoRA adapter for"
    origin = "a local model" if _is_local(base) else f"`{base}`"
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        "# Fine-tuned model",
        f"{relation} {origin}, made with tunewell.",
    ]
    if job and head and not code.is_reference(job.task):  # a user's task may read rows otherwise
        parts += ["## Use", *usage.describe(folder, job, head, facts or {})]
    if metrics:
        parts += ["## Metrics", _table("metric", "value", metrics)]
    if job:
        parts += ["## Data", *_data(job, facts or {})]
        parts += ["## Settings", f"```yaml\n{_settings(job)}```"]
    text = "\n\n".join(parts) + "\n"
    (folder / "README.md").write_text(text, encoding="utf-8", errors="backslashreplace")


def _paths(job: Job, split: str) -> list[str]:
    return [path for source in job.data.sources(split) for path in source.path]


def _is_local(name: str) -> bool:
    return Path(name).is_absolute()  # any other name is a Hub id


def _settings(job: Job) -> str:
    """Return the job's task and training settings as YAML, without the paths of the user's code."""
    public = job.model_copy(deep=True)
    public.task = job.task and code.name_of(job.task)
    public.train.callbacks = None
    return dump(public, {"task", "lora", "train"})


def _data(job: Job, facts: dict[str, Any]) -> list[str]:
    """Return the tables of the splits' sources and of the labels' counts."""
    row_counts = facts.get("rows", {})
    sources = {}
    for split in ("train", "eval", "test"):
        paths, rows = _paths(job, split), row_counts.get(split)
        if paths:
            names = ", ".join(Path(p).name if _is_local(p) else p for p in paths[:3])
            if len(paths) > 3:
                names += f" and {len(paths) - 3:,} more"
        elif rows and job.eval.folds:
            names = f"the training data, by {job.eval.folds}-fold cross-validation"
        elif rows:
            names = "the training data, held out"
        else:
            continue
        sources[split] = f"{plural(rows, 'row')} of {names}" if rows else names
    tables = [_table("split", "source", sources)]
    label_counts = list(facts.get("label_counts", {}).items())
    if label_counts:
        tables.append(_table("label", "training rows", dict(label_counts[:MAX_LABELS])))
    if len(label_counts) > MAX_LABELS:
        tables.append(f"`config.json` has {plural(len(label_counts) - MAX_LABELS, 'more label')}.")
    return tables


def _table(first: str, second: str, rows: dict[str, Any]) -> str:
    lines = [f"| {_cell(name)} | {_cell(value)} |" for name, value in rows.items()]
    return "\n".join([f"| {first} | {second} |", "|---|---|", *lines])


def _cell(value: Any) -> str:
    """Format a value for a Markdown table, escaping any markup in it."""
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    return html.escape(text, quote=False).translate({ord(c): f"\\{c}" for c in "\\|[]*`"})
