"""What `plan` reports: how the data was read, and what the model would see."""

from typing import Any

import numpy as np

from tunewell.data.examples import Examples
from tunewell.job import code
from tunewell.models import adapters, freezing
from tunewell.prepare.examples import Prepared

MAX_EXAMPLES = 8


def preview(prepared: Prepared) -> dict[str, Any]:
    """Return what `plan` shows: statistics of the data, the steps, one example and the full job."""
    job = prepared.job
    train = prepared.splits["train"]
    facts = dict(prepared.facts)
    if "sources" in facts:
        parts = zip(facts["sources"], train.by_source().values(), strict=True)
        facts["sources"] = [entry | {"example": _first(prepared, part)} for entry, part in parts]
    if job.lora:
        layers = adapters.adapted(job.lora, prepared.spec.meta_model).short_names()
        facts["adapted"] = {"layers": layers, "weights": prepared.workload.trained}
    if frozen := freezing.marked(prepared.spec.meta_model):
        facts["frozen"] = {
            "layers": frozen.layers,
            "all_layers": frozen.all_layers,
            "trained_weights": prepared.workload.trained,
        }
    return {
        "task": code.name_of(str(job.task)),
        **facts,
        "steps": prepared.plan.steps,
        "example": _first(prepared, train),
        "job": job.model_dump(exclude_none=True),
    }


def _first(prepared: Prepared, examples: Examples) -> dict[str, Any]:
    """Describe the first example, and under `more` the next few that come from its row."""
    rows = examples.column("rows")[:MAX_EXAMPLES]
    first, *more = map(prepared.task.describe, examples.take(np.flatnonzero(rows == rows[0])))
    if more and prepared.task.head.is_generative and prepared.job.data.on_too_long != "split":
        # A conversation's earlier replies come later.
        in_order = [*reversed(more), first]
        first |= {"more": more, "supervised": "".join(each["supervised"] for each in in_order)}
    return first | examples.cache.place(examples.ids[0])
