"""What `plan` reports: how the data was read, and what the model would see."""

from typing import Any

from tunewell.data.steps import StepPlan
from tunewell.models.blueprint import quiet_libraries
from tunewell.prepare.examples import prepare
from tunewell.prepare.inputs import Inputs


def preview(inputs: Inputs) -> dict[str, Any]:
    with quiet_libraries():
        prepared = prepare(inputs)
    job, train = prepared.job, prepared.splits["train"]
    (first,) = train.take([0])
    example = prepared.task.describe(first) | train.cache.place(first.id)
    return {
        "task": job.task,
        **prepared.facts,
        "steps": StepPlan(train.lengths, job.train).steps,
        "example": example,
        "job": job.model_dump(exclude_none=True),
    }
