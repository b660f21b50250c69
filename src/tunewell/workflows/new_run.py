"""The last checks of a job, and the run folder that then holds all that a worker needs."""

import json
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tunewell import tracking
from tunewell.errors import Refused, require_extra
from tunewell.files import write_text
from tunewell.job import code, zero
from tunewell.job.loading import dump
from tunewell.prepare.examples import Prepared
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder, create


def frozen(prepared: Prepared) -> RunFolder:
    """A new run's folder, which holds all that a worker needs to know."""
    job = prepared.job
    folder = create(Path(job.output), job.name, job.model, partial(fill, prepared))
    consent.remember_started(folder)
    return folder


def fill(prepared: Prepared, folder: RunFolder) -> None:
    def within(path: str) -> str:
        return path.removeprefix(f"{folder.path}/")

    job = prepared.job.model_copy(deep=True, update={"name": folder.path.name})
    for source in job.data.sources().values():
        if source.title:  # rows from Python move in, so that the run can be resumed
            source.path = [shutil.copy(source.path[0], str(folder.path))]
        source.path = [within(path) for path in source.path]
    job.data.template = within(job.data.template)
    if (settings := job.compute.deepspeed) and settings.file:
        settings.file = shutil.copyfile(settings.file, folder.path / "deepspeed.json").name
    code.copy_into(folder.path, job)
    write_text(folder.job, dump(job))
    folder.write("setup", {"fingerprints": prepared.fingerprints, "data": prepared.facts})
    if prepared.skipped:
        lines = (json.dumps(row) + "\n" for row in prepared.skipped)
        write_text(folder.path / "skipped.jsonl", "".join(lines))


def require_means(prepared: Prepared, workers: int, overrides: Sequence[str] | None = None) -> None:
    """The engine, trackers and callbacks. `overrides` are those of a run that is resumed."""
    if prepared.job.compute.engine_asked == "deepspeed":
        _require_deepspeed(prepared, workers, overrides)
    tracking.require(prepared.job)
    for callback in prepared.job.train.callbacks or ():
        code.load(callback, "train.callbacks")


def _require_deepspeed(prepared: Prepared, workers: int, overrides: Sequence[str] | None) -> None:
    job = prepared.job
    require_extra("deepspeed", "The deepspeed engine")
    if job.train.optimizer == "adafactor":
        raise Refused(
            "DeepSpeed flattens the weights, and so loses Adafactor's factoring. "
            "Set compute.engine=fsdp2, or train.optimizer=adamw."
        )
    if overrides is None or any("deepspeed" in word.partition("=")[0] for word in overrides):
        zero.require_agreement(job, prepared.plan.steps, workers)
