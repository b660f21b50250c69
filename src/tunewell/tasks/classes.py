"""Settles what a classifier gives for a row, and what each class weighs."""

from operator import attrgetter

import numpy as np

from tunewell.console import say
from tunewell.data import targets
from tunewell.data.cache import Cache
from tunewell.data.columns import Roles
from tunewell.data.examples import Examples
from tunewell.data.rows import folded
from tunewell.data.targets import Targets
from tunewell.errors import Refused, listed
from tunewell.job.schema import Job

MIN_CLASSES = {"single": 2, "multiple": 1, "number": 0}


def settle(job: Job, roles: Roles, train: Cache, title: str) -> Targets:
    """Works out the kind of label and the classes, and records both in the job."""
    data, (column,) = job.data, roles.get("label") or roles["score"]
    assert not isinstance(data.labels, str)
    naming = data.labels
    class_names = train.class_names.get(folded(column))
    if naming is None and class_names:
        naming = {name: number for number, name in enumerate(class_names)}
    if data.label_type is None:
        guess = targets.guess_kind(train.label_texts, len(train), naming)
        data.label_type = "number" if "score" in roles else guess
        if data.label_type != "single":
            say(f"Guessed data.label_type={data.label_type}")
    _require_useful_keys(job)
    settled = targets.settle(data.label_type, train.label_texts, naming)
    data.labels = settled.naming or None
    if len(train) and len(settled.naming) < MIN_CLASSES[settled.kind]:
        raise Refused(
            f"{title}: the column {column} has only the label "
            f"{listed(settled.naming or train.label_texts)}, and a classifier needs two. "
            "Add rows of another, or check data.columns.label."
        )
    return settled


def _require_useful_keys(job: Job) -> None:
    kind = job.data.label_type
    keys = [] if kind == "multiple" else ["eval.threshold"]
    if kind == "number":
        keys = ["data.labels", "train.class_weights", "train.label_smoothing", *keys]
    useless = [key for key in keys if attrgetter(key)(job)]
    if useless:
        raise Refused(f"{useless[0]} has no use with data.label_type={kind}. Change either.")


def priors(train: Examples, kind: str, class_weights: list[float] | None) -> list[float] | None:
    """The best constant outputs, from which a new head starts.

    One that starts from zero has the whole model learn that most labels are absent, and it is then
    slow to tell texts apart again.
    """
    if kind == "single":
        return None
    if kind == "number":
        return [float(train.labels.mean(dtype=np.float64))]
    counts = train.labels.sum(0)
    odds = (counts + 0.5) / (len(train) - counts + 0.5)
    return list(np.log(odds * (class_weights or 1)).tolist())
