"""What `plan` reports: how the data was read, and what the model would see."""

from typing import Any

from tunewell.job import code
from tunewell.prepare.examples import Prepared


def preview(prepared: Prepared) -> dict[str, Any]:
    job, train = prepared.job, prepared.splits["train"]
    (first,) = train.take([0])
    example = prepared.task.describe(first) | train.cache.place(first.id)
    return {
        "task": code.name_of(str(job.task)),
        **prepared.facts,
        "steps": prepared.plan.steps,
        "example": example,
        "job": job.model_dump(exclude_none=True),
    }
