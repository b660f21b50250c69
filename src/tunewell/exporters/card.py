"""The model card. It names no local path, since it may be published."""

import html
from pathlib import Path
from typing import Any

import yaml

from tunewell.job.loading import dump
from tunewell.job.schema import Job

PIPELINES = {"classify": "text-classification", "embed": "sentence-similarity"}
MAX_LABELS = 100


def write_card(
    folder: Path,
    job: Job | None,
    base: str,
    figures: dict[str, float],
    facts: dict[str, Any] | None = None,
    *,
    merged: bool = False,
) -> None:
    on_hub, adapter = not Path(base).is_absolute(), bool(job and job.lora) and not merged
    header: dict[str, Any] = {"library_name": "peft" if adapter else "transformers"}
    if job:
        header["pipeline_tag"] = PIPELINES.get(str(job.task), "text-generation")
        header |= {"library_name": "sentence-transformers"} if job.task == "embed" else {}
        if sets := [path for path in job.data.train.path if not Path(path).is_absolute()]:
            header["datasets"] = sets
    header |= {"tags": ["tunewell"]} | ({"base_model": base} if on_hub else {})
    kind = "An adapter merged into" if merged else "Fine-tuned from"
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        "# Fine-tuned model",
        f"{'A LoRA adapter for' if adapter else kind} "
        f"{f'`{base}`' if on_hub else 'a local model'}, made with tunewell.",
    ]
    if figures:
        parts += ["## Metrics", _table("metric", "value", figures)]
    if job:
        parts += ["## Data", *_data(job, facts or {})]
        public = job.model_copy(update={"train": job.train.model_copy(update={"callbacks": None})})
        parts += ["## Settings", f"```yaml\n{dump(public, {'task', 'lora', 'train'})}```"]
    text = "\n\n".join(parts) + "\n"
    (folder / "README.md").write_text(text, encoding="utf-8", errors="backslashreplace")


def _data(job: Job, facts: dict[str, Any]) -> list[str]:
    rows, about = facts.get("rows", {}), {}
    for split in ("train", "eval", "test"):
        source = getattr(job.data, split)
        names = (
            [Path(p).name if Path(p).is_absolute() else p for p in source.path] if source else []
        )
        if names or rows.get(split):
            count = f"{rows[split]:,} rows of " if rows.get(split) else ""
            about[split] = count + (", ".join(names[:3]) or "the training data, held out")
    counts = dict(list(facts.get("label_counts", {}).items())[:MAX_LABELS])
    labels = [_table("label", "training rows", counts)] if counts else []
    return [_table("split", "source", about), *labels]


def _table(first: str, second: str, rows: dict[str, Any]) -> str:
    lines = [f"| {_cell(name)} | {_cell(value)} |" for name, value in rows.items()]
    return "\n".join([f"| {first} | {second} |", "|---|---|", *lines])


def _cell(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    return html.escape(text, quote=False).translate({ord(c): f"\\{c}" for c in "\\|[]*`"})
