"""The rows on which an export is checked: the run's own, as far as they can still be read."""

from contextlib import suppress

import numpy as np

from tunewell.console import muted
from tunewell.data.examples import Examples
from tunewell.data.order import permutation
from tunewell.errors import Refused
from tunewell.inference.predictor import Predictor
from tunewell.job import code
from tunewell.prepare.examples import prepare
from tunewell.prepare.inputs import open_inputs
from tunewell.tasks.base import Task

NO_ROWS = "No rows of the run are at hand, so a few made-up inputs are checked."


def own_rows(predictor: Predictor, most: int) -> tuple[Task, Examples, str] | None:
    """The task that trained the model, up to `most` of its examples, and their split."""
    request = predictor.request
    if request.trained and request.folder and request.trained.task == predictor.task_name:
        job = request.trained.model_copy(deep=True)
        if request.base:
            job.model, job.revision = request.base, "main"
        job.trust_remote_code, job.lora, job.trial = predictor.spec.trust_remote_code, None, None
        job.eval.calibrate = None
        if code.is_reference(job.eval.metric):
            job.eval.metric = None
        # Only the rows are needed, and the run's rewards and callbacks may be code of its own.
        job.train.callbacks = None
        if job.grpo:
            job.grpo.rewards = ["length"]
            job.grpo.weights = None
            job.eval.metric = None
        with suppress(Refused), muted():
            prepared = prepare(open_inputs(job))
            split = next(name for name in ("eval", "test", "train") if name in prepared.splits)
            examples = prepared.splits[split]
            return (
                prepared.task,
                examples.subset(np.sort(permutation(len(examples), "export")[:most])),
                split,
            )
    return None
