"""Upgrades a job of an earlier version when it is loaded. No other module knows a job's version.

Where one of today's keys can say what the old job did, the upgrade writes that key. Keys that the
old version ignored are dropped, since today they are refused. In all other respects the job gets
today's behaviour. `runs.old_checkpoints` lets a stopped run go on from there.
"""

import glob
import os
from contextlib import suppress
from pathlib import Path

from tunewell.errors import Refused
from tunewell.files import read_json
from tunewell.job import text, unused_keys
from tunewell.job.schema import VERSION, Data, Job, Source

# Version 1 read none of these columns, and accepted texts that refer to them.
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_TASKS_WITHOUT_TEMPLATE = ("classify", "embed", "tag", "mlm")
_TASKS_WITHOUT_LABELS = ("sft", "dpo", "embed", "kto", "grpo", "mlm")
_DEFAULT_TARGET_LENGTH = 512  # of version 2


def upgrade(job: Job) -> Job:
    """Return the job in today's version. A job that is already in it is returned as it is."""
    if job.version == VERSION:
        return job
    upgraded = job.model_copy(deep=True)
    upgraded._before_upgrade = job
    _write_old_defaults(upgraded)
    _drop_ignored_keys(upgraded)
    upgraded.version = VERSION
    return upgraded


def before_upgrade(job: Job) -> Job | None:
    """Return the job as its file had it, or None if it needed no upgrade."""
    return job._before_upgrade


def drop_ignored_sheets(job: Job) -> None:
    """Remove `sheet` from an upgraded job's sources that are no workbooks, before a new run.

    `upgrade` leaves this key alone, because it is part of a stored run's data fingerprint.
    """
    if before_upgrade(job):
        for source in job.data.all_sources():
            if unused_keys.has_unused_sheet(source):
                source.sheet = None


def stop_ignoring_media(job: Job) -> None:
    """Restore an upgraded job's original `data.ignore_columns`, before reading new rows.

    `upgrade` adds the media columns to that key, which is right only for the training data.
    """
    original = before_upgrade(job)
    if original and job.data.ignore_columns:
        job.data.ignore_columns = original.data.ignore_columns


def upgrade_fingerprints(fingerprints: dict[str, str], job_file: Path) -> None:
    """Remove the template's hash from a run's input hashes if `upgrade` drops its template."""
    if "data.template" not in fingerprints:
        return
    with suppress(OSError, Refused, AttributeError):  # Loading the job reports a damaged file.
        keys = text.parse(job_file.read_bytes(), str(job_file))
        if str(keys.get("version")) == "1" and keys.get("task") in _TASKS_WITHOUT_TEMPLATE:
            del fingerprints["data.template"]


def _write_old_defaults(job: Job) -> None:
    """Write out the defaults of version 1 that differ from today's, where a key can say them."""
    data = job.data
    data.on_too_long = data.on_too_long or "truncate"

    for source in data.all_sources():
        if source.each is None and _may_be_glob_of_documents(source, job):
            source.each = "line"

    if data.label_type == "multiple" and job.task == "classify" and job.eval.threshold is None:
        job.eval = job.eval.model_copy(update={"threshold": 0.5})

    # A target could be as long as `data.max_length`.
    allowed_long_targets = (data.max_length or 0) > _DEFAULT_TARGET_LENGTH
    if allowed_long_targets and job.task == "sft" and _is_encoder_decoder(job):
        data.max_target_length = data.max_target_length or data.max_length

    all_columns = [data.columns, *(source.columns for source in data.all_sources())]
    if not any(columns and columns.image for columns in all_columns):
        data.ignore_columns = list(dict.fromkeys([*(data.ignore_columns or []), *_MEDIA_COLUMNS]))


def _may_be_glob_of_documents(source: Source, job: Job) -> bool:
    """Return whether today's default might read each of the source's files as one document."""
    roles = (source.columns or job.data.columns).roles()
    if job.task == "tag" or roles not in ({}, {"text": ["text"]}):
        return False
    return all(glob.escape(path) != path and not os.path.lexists(path) for path in source.path)


def _is_encoder_decoder(job: Job) -> bool:
    """Return whether the job's model is an encoder-decoder, or False without a local config."""
    if Path(job.model).is_absolute():
        configs = [Path(job.model, "config.json"), Path(job.model, "model/config.json")]
    else:
        from huggingface_hub import try_to_load_from_cache

        configs = []
        with suppress(ValueError):  # The name is no Hub id.
            cached = try_to_load_from_cache(job.model, "config.json", revision=job.revision)
            if isinstance(cached, str):
                configs.append(Path(cached))
    for config in configs:
        with suppress(OSError, ValueError, AttributeError):
            return bool(read_json(config).get("is_encoder_decoder"))
    return False


def _drop_ignored_keys(job: Job) -> None:
    """Reset the keys that had no effect in version 1, and that are refused today."""
    data = job.data
    for source in data.all_sources():
        if unused_keys.has_unused_revision(source):
            source.revision = None
    if data.eval:
        data.group_by = None
    if Path(job.model).is_absolute():
        job.revision = "main"
    if job.track.mlflow is None:
        job.track.experiment = None
        job.track.registered_name = None
    drop_other_tasks_keys(job)


def drop_other_tasks_keys(job: Job) -> None:
    """Reset an upgraded job's keys that its task ignores. Call it again once a task is guessed."""
    if not before_upgrade(job):
        return
    data = job.data
    if job.task in _TASKS_WITHOUT_TEMPLATE:
        for key in ("template", "template_args", "loss_on"):
            setattr(data, key, Data.model_fields[key].get_default(call_default_factory=True))
    if job.task in _TASKS_WITHOUT_LABELS:
        data.labels = None
