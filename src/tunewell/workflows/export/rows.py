"""Samples rows of a run's own data, on which its exported model is checked."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tunewell.console import muted
from tunewell.data.examples import Examples
from tunewell.data.order import permutation
from tunewell.errors import Refused
from tunewell.inference.predictor import Predictor
from tunewell.job import code
from tunewell.job.schema import Job
from tunewell.prepare.examples import prepare
from tunewell.prepare.inputs import open_inputs
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder
from tunewell.tasks.base import Task

NO_ROWS = "No rows of the run are at hand, so a few made-up inputs are checked."


class OwnRows(NamedTuple):
    """Some examples of the run that made a model."""

    task: Task  # the task that trained the model
    examples: Examples
    split: str


def own_rows(predictor: Predictor, most: int) -> OwnRows | None:
    """Read up to `most` examples of the run that made a model, or return None if none can be."""
    request = predictor.request
    if request.trained and request.folder and request.trained.task == predictor.task_name:
        with suppress(Refused), muted():
            job = _job_for_rows(request.folder, predictor)
            prepared = prepare(open_inputs(job))
            split = next(name for name in ("eval", "test", "train") if name in prepared.splits)
            examples = prepared.splits[split]
            chosen = np.sort(permutation(len(examples), "export")[:most])
            return OwnRows(prepared.task, examples.subset(chosen), split)
    return None


def _job_for_rows(folder: RunFolder, predictor: Predictor) -> Job:
    """Return the run's job without the metric, rewards and callbacks, which its rows don't need."""
    request = predictor.request
    job = consent.job_of(folder, *consent.answers_in(request.overrides), needs=["task", "data"])
    if request.base:
        job.model = request.base
        job.revision = "main"
    job.lora = None
    job.trial = None
    job.eval.calibrate = None
    job.train.callbacks = None
    if job.grpo or code.is_reference(job.eval.metric):
        job.eval.metric = None
    if job.grpo:
        job.grpo.rewards = ["length"]
        job.grpo.weights = None
    return job
