"""Settles what a classifier gives for a row, and what each class weighs."""

import numpy as np

from tunewell.console import say
from tunewell.data import targets
from tunewell.data.cache import Cache
from tunewell.data.columns import Roles
from tunewell.data.examples import Examples
from tunewell.data.rows import folded
from tunewell.data.sources import Rows
from tunewell.data.targets import Targets
from tunewell.errors import Refused, listed
from tunewell.job.schema import Job


def settle(job: Job, roles: Roles, train: Cache, rows: Rows) -> Targets:
    """Also records the outcome in the job."""
    data, (column,) = job.data, roles.get("label") or roles["score"]
    assert not isinstance(data.labels, str)
    given = data.labels
    if given is None and (names := train.class_names.get(folded(column))):
        given = {name: number for number, name in enumerate(names)}
    if data.label_type is None:
        guess = targets.guess_kind(train.label_texts, len(train), given)
        data.label_type = "number" if "score" in roles else guess
        if data.label_type != "single":
            say(f"Guessed data.label_type={data.label_type}")
    unused = {
        "data.labels": data.labels and data.label_type == "number",
        "train.class_weights": job.train.class_weights and data.label_type == "number",
        "eval.threshold": job.eval.threshold and data.label_type != "multiple",
    }
    for key in filter(unused.__getitem__, unused):
        raise Refused(f"{key} has no use with data.label_type={data.label_type}. Change either.")
    found = targets.settle(data.label_type, train.label_texts, given)
    data.labels = found.naming or None
    if len(train) and len(found.naming) < {"single": 2, "multiple": 1, "number": 0}[found.kind]:
        raise Refused(
            f"{rows.title}: the column {column} has only the label "
            f"{listed(found.naming or train.label_texts)}, and a classifier needs two. "
            "Add rows of another, or check data.columns.label."
        )
    return found


def priors(train: Examples, found: Targets, weights: list[float] | None) -> list[float] | None:
    """The best constant outputs. A head that starts from zero instead has the whole model learn
    that most labels are absent, and it is slow to tell texts apart again."""
    if found.kind == "single":
        return None
    if found.kind == "number":
        return [float(train.labels.mean(dtype=np.float64))]
    counts = train.labels.sum(0)
    odds = (counts + 0.5) / (len(train) - counts + 0.5)
    return list(np.log(odds * (weights or 1)).tolist())


def weigh(train: Examples, job: Job, found: Targets) -> list[float] | None:
    """With one label a row, a step's loss is the weighted mean, as in torch."""
    if not job.train.class_weights:
        return None
    weights = targets.class_weights(job.train.class_weights, found.names, train.labels)
    if found.kind == "single":
        train.weights = np.array(weights)[train.labels]
    return weights
