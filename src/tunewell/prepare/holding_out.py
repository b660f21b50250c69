"""Divides a job's training examples into those to train on and those to evaluate."""

import numpy as np

from tunewell.console import warn
from tunewell.data.examples import Examples
from tunewell.data.holdout import families, held_out, with_every_label
from tunewell.data.targets import label_counts, strata
from tunewell.errors import Refused, plural
from tunewell.job import defaults
from tunewell.job.values import count_of
from tunewell.tasks.base import Task

# A run whose holdout had rows exchanged for rare labels records that among its fingerprints.
RARE_LABELS = "data.holdout rare labels"
MAX_DEFAULT_SHARE = 0.2  # of the rows, up to which the default grows to have room for every label


def hold_out(
    examples: Examples, task: Task, fingerprints: dict[str, str], expected: dict[str, str]
) -> dict[str, Examples]:
    """Returns the train and eval splits, or nothing if no row is held out.

    Only a row with a label can be evaluated. A copy of it without one is not trained on.

    Args:
        examples: All of the training data.
        task: The job's task. Its `data.holdout` is filled in.
        fingerprints: This attempt's, to which `RARE_LABELS` may be added.
        expected: The fingerprints of the run that is resumed, or nothing for a new run. A resumed
            run exchanges rows only if it did so when it began, and so keeps its holdout.
    """
    data = task.job.data
    labelled = examples.labelled()
    if len(examples) and not len(labelled):
        data.holdout = 0
        return {}
    was_asked = data.holdout is not None
    wanted = _count(labelled, task)
    if not wanted:
        return {}
    mask, family_hashes = _stratified(labelled, task, wanted)
    if not mask.any():
        cause = "No row can be held out without splitting copies or a group, or emptying a label."
        if was_asked:
            raise Refused(f"data.holdout: {cause} Give data.eval, or set data.holdout=0.")
        warn(f"{cause} Nothing is evaluated.")
        data.holdout = 0
        return {}

    if _has_classes(task) and (not expected or RARE_LABELS in expected):
        even = mask
        mask = with_every_label(even, family_hashes, labelled.labels, wanted, task.job.train.seed)
        if (mask != even).any():
            fingerprints[RARE_LABELS] = plural(int((mask & ~even).sum()), "row")

    train, held = labelled.subset(~mask), labelled.subset(mask)
    if len(labelled) < len(examples):
        unlabelled = examples.subset(~examples.has_label)
        is_copy = np.isin(unlabelled.column("texts"), held.column("texts"))
        train = train.joined(unlabelled.subset(~is_copy))
    return {"train": train, "eval": held}


def _has_classes(task: Task) -> bool:
    return task.targets.kind in ("single", "multiple", "tags")


def _count(examples: Examples, task: Task) -> int:
    """Returns how many rows to hold out, and writes the default into the job."""
    data, rows = task.job.data, len(examples)
    if data.holdout is None:
        default = defaults.holdout(rows)
        if default and _has_classes(task):
            labels = int((label_counts(examples.labels, len(task.targets.names)) > 1).sum())
            default = max(default, min(labels, int(MAX_DEFAULT_SHARE * rows)))
        data.holdout = default
    wanted = count_of(data.holdout, rows)
    if wanted >= rows:
        raise Refused(
            f"data.holdout={data.holdout} leaves none of the {plural(rows, 'row')} "
            "for training. Lower it."
        )
    return wanted


def _stratified(examples: Examples, task: Task, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """Takes an even share of each source and label. Returns a mask, and each example's family."""
    data, seed = task.job.data, task.job.train.seed
    identities = task.input_identities(examples)
    kinds = strata(examples.labels) * len(examples.cache.sources) + examples.column("sources")
    if len(examples.cache.sources) > 1:
        kinds = np.unique(kinds, return_inverse=True)[1]

    def by_families(family_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return held_out(family_hashes, None, kinds, wanted, seed), family_hashes

    if data.group_by:
        return by_families(families(identities, examples.column("groups")))
    rows = examples.column("rows")
    if (np.diff(rows) == 0).any():  # The examples of one row stay together, if rows are many.
        mask, family_hashes = by_families(families(identities, rows))
        if wanted / 2 <= mask.sum() <= 2 * wanted or data.on_too_long != "split":
            return mask, family_hashes
    return by_families(identities)
