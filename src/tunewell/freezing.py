"""The last checks of a job, and the run folder that then holds all that a worker needs."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from tunewell.data.steps import StepPlan
from tunewell.errors import Refused
from tunewell.job import zero
from tunewell.job.loading import dump
from tunewell.prepare.examples import Prepared
from tunewell.runs.folder import RunFolder, create
from tunewell.storage import remove_folder, write_text


def frozen(prepared: Prepared) -> RunFolder:
    """A new run's folder, which holds all that a worker needs to know."""

    def fill(draft: RunFolder) -> None:
        job = prepared.job.model_copy(deep=True, update={"name": draft.path.name})
        for source in job.data.sources().values():
            if source.title:  # rows from Python move in, so that the run can be resumed
                source.path = [Path(shutil.copy(source.path[0], draft.path)).name]
        if (settings := job.compute.deepspeed) and settings.file:
            settings.file = shutil.copyfile(settings.file, draft.path / "deepspeed.json").name
        write_text(draft.job, dump(job))
        draft.write("setup", {"fingerprints": prepared.fingerprints})
        if prepared.skipped:
            lines = (json.dumps(row) + "\n" for row in prepared.skipped)
            write_text(draft.path / "skipped.jsonl", "".join(lines))

    return create(Path(prepared.job.output), prepared.job.name, prepared.job.model, fill)


@contextmanager
def removed_if_refused(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Refused:
        remove_folder(folder.path)
        raise


def require_engine(
    prepared: Prepared, workers: int, overrides: Sequence[str] | None = None
) -> None:
    """`overrides` are those of a run that is being resumed, whose DeepSpeed file has passed."""
    job = prepared.job
    if job.compute.engine_asked != "deepspeed":
        return
    if find_spec("deepspeed") is None:
        raise Refused("The deepspeed engine needs an extra: pip install 'tunewell[deepspeed]'.")
    if job.train.optimizer == "adafactor":
        raise Refused(
            "DeepSpeed flattens the weights, and so loses Adafactor's factoring. "
            "Set compute.engine=fsdp2, or train.optimizer=adamw."
        )
    if overrides is None or any("deepspeed" in word.partition("=")[0] for word in overrides):
        zero.require_agreement(
            job, StepPlan(prepared.splits["train"].lengths, job.train).steps, workers
        )
