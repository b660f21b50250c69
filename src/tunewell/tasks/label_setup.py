"""Infers the label type and the classes of a classifier or a tagger from its training rows."""

from operator import attrgetter

import numpy as np

from tunewell.console import say, warn
from tunewell.data.cache import Cache
from tunewell.data.columns import Roles
from tunewell.data.examples import Examples
from tunewell.data.labels import out_of_scope, soft_labels, targets
from tunewell.data.labels.label_names import Naming
from tunewell.data.labels.targets import Targets
from tunewell.errors import Refused, listed
from tunewell.job.schema import Job, LabelType
from tunewell.job.unused_keys import useless
from tunewell.metrics.entities import complete_tags

MIN_CLASSES = {"single": 2, "multiple": 1, "number": 0}


def infer(job: Job, roles: Roles, train: Cache, title: str, kind: str | None = None) -> Targets:
    """Work out the classes from the training rows, and record them in the job.

    `kind` is the kind of label, if the head fixes it. Otherwise it is worked out and recorded too.
    """
    if kind == "tags":
        return _infer_tags(job, train, title)
    data = job.data
    label_columns = roles.get("label") or roles.get("score") or []
    assert not isinstance(data.labels, str)
    naming = data.labels or _names_in_files(train, label_columns)
    texts = targets.spell(train.label_cells, naming)
    if data.out_of_scope:
        data.out_of_scope, texts, naming = out_of_scope.take_out(data.out_of_scope, texts, naming)
        if soft_labels.are_soft(texts, naming):
            raise useless("data.out_of_scope", "the labels are probabilities")
    if data.label_type is None:
        data.label_type = "number" if "score" in roles else _guess_kind(job, texts, train, naming)
    _require_useful_keys(job)
    inferred = targets.infer(data.label_type, texts, naming, data.label_separator)
    inferred.out_of_scope = data.out_of_scope
    data.labels = inferred.naming or None
    if isinstance(job.eval.threshold, float):
        inferred.thresholds = [job.eval.threshold] * len(inferred.names)
    if len(train) and len(inferred.naming) < MIN_CLASSES[inferred.kind]:
        raise Refused(
            f"{title}: the column {label_columns[0]} has only the label "
            f"{listed(inferred.naming or texts)}, and a classifier needs two. "
            "Add rows of another, or check data.columns.label."
        )
    return inferred


def _infer_tags(job: Job, train: Cache, title: str) -> Targets:
    """Infer a tagger's classes, and record them in the job. `title` names the data in messages."""
    assert not isinstance(job.data.labels, str)
    texts = [cell.text for cell in train.label_cells]
    inferred = targets.infer("tags", texts, job.data.labels, None)
    if not job.data.labels:
        inferred = Targets("tags", complete_tags(inferred.names))
    if len(train) and len(inferred.names) < 2:
        raise Refused(
            f"{title}: every word has the tag {listed(inferred.names)}, so there is nothing to "
            "learn. Add rows with entities, or check data.columns."
        )
    job.data.labels = inferred.naming
    return inferred


def names_in(job: Job, roles: Roles, train: Cache, kind: str) -> list[str]:
    """Return the names of the classes that the training rows use, if read as labels of `kind`."""
    naming = _names_in_files(train, roles.get("label", []))
    texts = targets.spell(train.label_cells, naming)
    if job.data.out_of_scope:
        _, texts, naming = out_of_scope.take_out(job.data.out_of_scope, texts, naming)
    return targets.infer(kind, texts, naming, job.data.label_separator).names


def _names_in_files(train: Cache, label_columns: list[str]) -> Naming | None:
    """Return the class names that the files declare, as columns or in their metadata, if any."""
    if len(label_columns) > 1:  # There is one column for each class.
        return label_columns
    namings = dict.fromkeys(cell.class_names for cell in train.label_cells)
    names = dict.fromkeys(name for naming in namings for name in naming)
    return {name: number for number, name in enumerate(names)} or None


def _guess_kind(job: Job, texts: list[str], train: Cache, naming: Naming | None) -> LabelType:
    """Guess `data.label_type` from the distinct label `texts`, and say so unless it is plain."""
    if job.data.label_separator:
        return "multiple"
    kind = targets.guess_kind(texts, len(train), naming)
    if kind == "multiple" and targets.have_one_each(texts):
        say("Guessed data.label_type=single, since each row lists exactly one label.")
        return "single"
    if kind == "multiple" and not naming and targets.may_be_decimals(texts):
        warn(
            "Guessed data.label_type=multiple, so a cell such as 3,5 holds two labels. "
            "If it is a fraction, set data.label_type=number."
        )
    elif kind == "number":
        say("Guessed data.label_type=number. If these are codes, set data.label_type=single.")
    elif kind == "multiple":
        say("Guessed data.label_type=multiple")
    return kind


def _require_useful_keys(job: Job) -> None:
    """Refuse a job key that would have no effect with the job's label type."""
    kind = job.data.label_type
    keys = [] if kind == "multiple" else ["data.label_separator"]
    if kind != "single":
        keys.append("data.out_of_scope")
    if kind == "number":
        keys += ["data.labels", "train.class_weights", "train.label_smoothing"]
        keys += ["eval.threshold", "eval.calibrate"]
    unused = [key for key in keys if attrgetter(key)(job)]
    if unused:
        raise Refused(f"{unused[0]} has no use with data.label_type={kind}. Change either.")


def priors(train: Examples, kind: str, class_weights: list[float] | None) -> list[float] | None:
    """Return the best constant outputs, which become the bias of a new head.

    A head that starts from zero makes the whole model learn that most labels are absent, and the
    model is then slow to tell texts apart again. A single-label head needs no priors.
    """
    if kind == "single" or not len(train):
        return None
    if kind == "number":
        return [float(train.labels.mean(dtype=np.float64))]
    counts = train.labels.sum(0)
    odds = (counts + 0.5) / (len(train) - counts + 0.5)
    return list(np.log(odds * (class_weights or 1)).tolist())
