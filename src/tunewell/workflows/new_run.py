"""Makes the last checks of a job, and creates the run folder from which workers train."""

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
from tunewell.prepare import frozen_layers
from tunewell.prepare.examples import Prepared
from tunewell.runs import consent, outputs
from tunewell.runs.folder import RunFolder, create
from tunewell.runs.records import Setup
from tunewell.workflows import zero_check


def create_run(prepared: Prepared) -> RunFolder:
    """Makes a new run's folder, which holds all that a worker needs to know."""
    job = prepared.job
    folder = create(Path(job.output), job.name, job.model, partial(fill, prepared))
    consent.remember(folder)
    outputs.protect(job)
    return folder


def fill(prepared: Prepared, folder: RunFolder) -> None:
    """Write the job, the facts about its data and copies of its files into a run's folder."""
    job = prepared.job.model_copy(deep=True, update={"name": folder.path.name})
    # Paths inside the folder become relative, so that it can be renamed.
    prefix = f"{folder.path}/"
    for source in job.data.all_sources():
        if source.title:  # Rows passed from Python are copied in, so that the run can be resumed.
            source.path = [shutil.copy(source.path[0], str(folder.path))]
        source.path = [path.removeprefix(prefix) for path in source.path]
    job.data.template = job.data.template.removeprefix(prefix)
    deepspeed = job.compute.deepspeed
    if deepspeed and deepspeed.file:
        deepspeed.file = shutil.copyfile(deepspeed.file, folder.path / "deepspeed.json").name
    code.copy_into(folder.path, job)

    write_text(folder.job, dump(job))
    defaulted = job.defaulted_keys()
    folder.save(Setup(fingerprints=prepared.fingerprints, data=prepared.facts, defaulted=defaulted))
    if prepared.division.lineage:
        prepared.division.lineage.save(folder)
    if prepared.skipped:
        lines = (json.dumps(row) + "\n" for row in prepared.skipped)
        write_text(folder.path / "skipped.jsonl", "".join(lines))


def require_runnable(
    prepared: Prepared, world_size: int, overrides: Sequence[str] | None = None
) -> None:
    """Refuses a job whose frozen layers, engine, trackers or code can't be used.

    `overrides` are those of a run that is resumed, and None for a new run.
    """
    frozen_layers.require_possible(prepared.job, prepared.spec)
    if prepared.job.compute.engine_asked == "deepspeed":
        _require_deepspeed(prepared, world_size, overrides)
    tracking.require(prepared.job)
    for key, reference in code.references_in(prepared.job):
        code.load(reference, key)


def _require_deepspeed(
    prepared: Prepared, world_size: int, overrides: Sequence[str] | None
) -> None:
    """Refuse a job if DeepSpeed is not installed, or can't run with the job's settings."""
    job = prepared.job
    require_extra("deepspeed", "The deepspeed engine")
    if job.train.optimizer == "adafactor":
        raise Refused(
            "DeepSpeed flattens the weights, and so loses Adafactor's factoring. "
            "Set compute.engine=fsdp2, or train.optimizer=adamw."
        )
    # A resumed run's settings were checked when it began, unless they are changed now.
    if overrides is None or any("deepspeed" in word.partition("=")[0] for word in overrides):
        zero.require_agreement(job, prepared.plan.steps, world_size)
        zero_check.require_valid(job)
