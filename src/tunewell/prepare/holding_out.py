"""Divides a job's training examples into those to train on and those to evaluate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tunewell.console import warn
from tunewell.data.examples import Examples
from tunewell.data.holdout import families, held_out, with_every_label
from tunewell.data.labels.targets import label_counts, strata
from tunewell.errors import Refused, plural
from tunewell.job import defaults
from tunewell.job.values import count_of
from tunewell.tasks.base import Task

# A run whose holdout had rows exchanged for rare labels records that among its fingerprints.
RARE_LABELS = "data.holdout rare labels"
MAX_DEFAULT_SHARE = 0.2  # The default holdout grows up to this share to cover every label.


@dataclass
class History:
    """Masks of the labelled examples that the runs behind a model trained on, or held out."""

    was_trained_on: np.ndarray
    was_held_out: np.ndarray


def hold_out(
    examples: Examples,
    task: Task,
    fingerprints: dict[str, str],
    expected: dict[str, str],
    history: History | None = None,
    chosen: np.ndarray | None = None,
) -> dict[str, Examples]:
    """Split the examples into "train" and "eval", or return {} if no row is held out.

    Only a row with a label can be evaluated. Its unlabelled duplicates are not trained on.

    Args:
        examples: All of the training data.
        task: The job's task. Its `data.holdout` is filled in.
        fingerprints: The hashes that the run will store, to which `RARE_LABELS` may be added.
        expected: The fingerprints of the run that is resumed, or nothing for a new run. A resumed
            run exchanges rows only if it did so when it began, and so keeps its holdout.
        history: The examples that earlier runs of the model used. None they trained on is held out.
        chosen: A mask over the labelled examples, if the holdout is already decided.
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

    def choose(candidates: Examples, count: int) -> np.ndarray:
        even, family_hashes = _stratified(candidates, task, count)
        exchanges = _has_classes(task) and (not expected or RARE_LABELS in expected)
        if not (exchanges and even.any()):
            return even
        mask = with_every_label(even, family_hashes, candidates.labels, count, task.job.train.seed)
        if (mask != even).any():
            fingerprints[RARE_LABELS] = plural(int((mask & ~even).sum()), "row")
        return mask

    cause = "No row can be held out without splitting copies or a group, or emptying a label."
    if chosen is not None:
        mask = chosen
    elif history and history.was_trained_on.any():
        mask = _among_unseen(labelled, task, wanted, history, choose)
        cause = (
            "No row can be held out, since the runs that made the model or the teacher have "
            "trained on all or nearly all of them. Give new rows in data.eval."
        )
    else:
        mask = choose(labelled, wanted)
        if was_asked and not mask.any():
            raise Refused(f"data.holdout: {cause} Give data.eval, or set data.holdout=0.")
    if not mask.any():
        warn(f"{cause} Nothing is evaluated.")
        data.holdout = 0
        return {}

    train = labelled.subset(~mask)
    held = labelled.subset(mask)
    if len(labelled) < len(examples):
        unlabelled = examples.subset(~examples.has_label)
        is_copy = np.isin(unlabelled.column("texts"), held.column("texts"))
        train = train.joined(unlabelled.subset(~is_copy))
    return {"train": train, "eval": held}


def _among_unseen(
    examples: Examples,
    task: Task,
    wanted: int,
    history: History,
    choose: Callable[[Examples, int], np.ndarray],
) -> np.ndarray:
    """Return a holdout mask that avoids the rows on which earlier runs trained the model.

    It takes those runs' holdout again, and a share of the rows that are new. Most new rows stay for
    training even if the holdout is then smaller than `wanted`, since they are why the model is
    trained further.
    """
    family_hashes = examples.column("texts")
    if task.job.data.group_by:
        family_hashes = families(family_hashes, examples.column("groups"))
    is_unseen = ~np.isin(family_hashes, family_hashes[history.was_trained_on])
    mask = is_unseen & np.isin(family_hashes, family_hashes[history.was_held_out])
    candidates = is_unseen & ~mask
    if mask.sum() > wanted:
        candidates = is_unseen
        count = wanted
    else:
        new_rows = int(candidates.sum())
        missing = min(wanted - int(mask.sum()), int(MAX_DEFAULT_SHARE * new_rows))
        count = max(missing, round(wanted * new_rows / len(examples)))
    if count:
        mask[candidates] = choose(examples.subset(candidates), count)
    return mask


def _has_classes(task: Task) -> bool:
    return task.targets.kind in ("single", "multiple", "tags")


def _count(examples: Examples, task: Task) -> int:
    """Return how many rows to hold out, and write the default into the job."""
    data = task.job.data
    rows = len(examples)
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


def strata_of(examples: Examples) -> np.ndarray:
    """Return a number for each example that stands for its label and its source."""
    kinds = strata(examples.labels) * len(examples.cache.sources) + examples.column("sources")
    if len(examples.cache.sources) > 1:
        return np.unique(kinds, return_inverse=True)[1]
    return kinds


def _stratified(examples: Examples, task: Task, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose about `wanted` examples to hold out, stratified by source and label.

    Return their mask, and each example's family: a hash shared by the examples that must stay on
    one side of the split.
    """
    data = task.job.data
    seed = task.job.train.seed
    identities = task.input_identities(examples)
    kinds = strata_of(examples)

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
