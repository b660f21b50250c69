"""A sweep's identity: a hash of all that decides its results, by which the same command finds it.

Stored sweeps hold this hash, so it must not change with tunewell's defaults or with new job keys.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunewell.job import migrate
from tunewell.job.schema import Job, Section

# These may change when a sweep is resumed.
_HOW_IT_RUNS = {"name", "output", "save", "compute", "env", "slurm", "ray", "track", "hub", "sweep"}
# A key that the job leaves unset is hashed with its value here, or else not at all. These were the
# defaults when the first sweeps were stored. Never update them.
_UNSET: dict[str, Any] = {
    "version": 2,
    "revision": "main",
    "trust_remote_code": False,
    "data": {
        "columns": {}, "template": "auto", "template_args": {}, "loss_on": "response",
        "on_bad_row": "refuse",
    },
    "lora": {"rank": 8, "dropout": 0.0, "targets": "all-linear", "variant": "plain"},
    "distill": {"temperature": 2.0, "weight": 0.5},
    "grpo": {"samples": 8, "max_new_tokens": 256, "temperature": 1.0, "kl": 0.0, "timeout": "5m"},
    "train": {
        "schedule": "cosine", "warmup": "10%", "weight_decay": 0.01, "clip": 1.0,
        "optimizer": "adamw", "seed": 0,
    },
    "eval": {"every": "epoch"},
}  # fmt: skip
_OPTIONAL_SECTIONS = ("lora", "distill", "grpo")  # Their defaults count only if the job has them.


def of_job(job: Job) -> str:
    """Return the hash that identifies a job's sweep, from the settings that decide its results."""
    return of_description(describe(job))


def of_description(description: str) -> str:
    """Hash the JSON text from `describe` into a sweep's identity."""
    return hashlib.sha256(description.encode()).hexdigest()


def describe(job: Job) -> str:
    """Return the settings that decide a sweep's results as JSON, with hashes for data files."""
    assert job.sweep
    written = (migrate.before_upgrade(job) or job).model_copy(deep=True)
    written.eval.metric = job.eval.metric  # The sweep may have chosen it after loading the job.
    for source in written.data.all_sources():
        source.path = [_content(Path(path)) or path for path in source.path]
    dumped = written.model_dump(exclude=_HOW_IT_RUNS, exclude_none=True)
    return json.dumps([_without_defaults(written, dumped, _UNSET), job.sweep.space], sort_keys=True)


def _without_defaults(
    section: Section, dumped: Mapping[str, Any], unset: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a dumped section with the values in `unset` in place of the schema's defaults."""
    keys: dict[str, Any] = {}
    for name, value in section:
        if isinstance(value, Section):
            if name in dumped and (name in section.model_fields_set or name in unset):
                keys[name] = _without_defaults(value, dumped[name], unset.get(name, {}))
        elif name not in section.model_fields_set or value is None:
            if name in unset and name not in _OPTIONAL_SECTIONS:
                keys[name] = unset[name]
        elif isinstance(value, list) and value and isinstance(value[0], Section):  # several sources
            pairs = zip(value, dumped[name], strict=True)
            keys[name] = [_without_defaults(source, each, {}) for source, each in pairs]
        elif name in dumped:
            keys[name] = dumped[name]
    return keys


def _content(path: Path) -> str | None:
    """Hash a local file's content. Return None for a Hub id, a folder or a glob."""
    if not path.is_absolute() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
