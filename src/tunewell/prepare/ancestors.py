"""Finds an earlier model that has not trained on some rows, among those a job's model came from."""

from collections.abc import Sequence

import numpy as np

from tunewell.data.identities import among
from tunewell.errors import Refused
from tunewell.job.schema import Job
from tunewell.models.loading.source import ModelSource, locate
from tunewell.prepare import lineage
from tunewell.prepare.examples import lineage_of
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder

# The keys of `train` that depend on how much the model has yet to learn.
PACE = (
    "batch_size", "batch_tokens", "epochs", "steps", "learning_rate", "schedule", "warmup",
    "optimizer",
)  # fmt: skip


def from_unseen_model(
    job: Job, model: ModelSource, hashes: np.ndarray, overrides: Sequence[str]
) -> Job | None:
    """Return a copy of the job that starts from the latest model not trained on the given rows.

    The search goes back through the runs that made `model`. A run that continues another usually
    has few steps and a low learning rate, and would teach an earlier model too little. So the job
    gets the `PACE` settings of the run that started from that model, or the defaults if that run
    had another task. Return None if `model` itself has seen none of the rows.

    Args:
        job: The job to copy. It is not changed.
        model: The model that the job starts from.
        hashes: The hashes of the rows' inputs, from `data.identities`.
        overrides: The command's overrides, which may permit using an earlier run's stored job.
    """
    earlier = None
    visited = set()
    trusts_code = job.trust_remote_code
    while _may_have_seen(model, hashes):
        path = lineage.run_of(model.folder) or lineage.run_of(model.root.folder)
        assert path is not None
        cause = (
            f"The run {path.name} may have trained on these rows, so it would vouch for their "
            "labels, and the model that it started from can't be used"
        )
        fix = "Or train a run on these rows from a model that has not seen them, and audit that."
        if path in visited:
            raise Refused(f"{cause}: a later run has taken its place. Restore it. {fix}")
        visited.add(path)
        try:
            answers = consent.answers_in(overrides)
            earlier = consent.job_of(RunFolder(path), *answers, needs=[consent.KEY])
            model = locate(earlier.model, earlier.revision)
        except Refused as refusal:
            reason = str(refusal).removesuffix(" Name it, or a Hub id, with model=.")
            raise Refused(f"{cause}: {reason.removeprefix('model: ')} Restore it. {fix}") from None
        trusts_code = trusts_code and earlier.trust_remote_code
    if earlier is None:
        return None

    job = job.model_copy(deep=True)
    job.model = earlier.model
    job.revision = earlier.revision
    job.trust_remote_code = trusts_code
    job.lora = earlier.lora
    pace = earlier.train if earlier.task == job.task else type(job.train).model_validate({})
    job.train = job.train.model_copy(update={key: getattr(pace, key) for key in PACE})
    return job


def _may_have_seen(model: ModelSource, hashes: np.ndarray) -> bool:
    """Return whether the runs behind a model trained on any of these rows, or can't tell."""
    seen = lineage_of([model])
    return bool(seen.unknown) or bool(among(hashes, seen.trained).any())
