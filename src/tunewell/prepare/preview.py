"""What `plan` reports: how the data was read, and what the model would see."""

from typing import Any

from tunewell.data.examples import Examples
from tunewell.job import code
from tunewell.prepare.examples import Prepared


def preview(prepared: Prepared) -> dict[str, Any]:
    job, train = prepared.job, prepared.splits["train"]
    facts = dict(prepared.facts)
    if "sources" in facts:
        parts = zip(facts["sources"], train.by_source().values(), strict=True)
        facts["sources"] = [entry | {"example": _first(prepared, part)} for entry, part in parts]
    return {
        "task": code.name_of(str(job.task)),
        **facts,
        "steps": prepared.plan.steps,
        "example": _first(prepared, train),
        "job": job.model_dump(exclude_none=True),
    }


def _first(prepared: Prepared, examples: Examples) -> dict[str, Any]:
    (first,) = examples.take([0])
    return prepared.task.describe(first) | examples.cache.place(first.id)
