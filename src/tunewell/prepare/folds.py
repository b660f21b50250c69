"""Checks that a job can be cross-validated (`eval.folds`), and gives each row its fold."""

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.folds import Folds, assign
from tunewell.data.holdout import families
from tunewell.data.identities import Identities, among
from tunewell.errors import Refused, plural
from tunewell.prepare.holding_out import strata_of
from tunewell.tasks.base import CoupledTask, Task, has_reference
from tunewell.tasks.evaluating import has_own_evaluation
from tunewell.tasks.protocols import SamplesRollouts


def require_supported(task: Task) -> None:
    """Refuse `eval.folds` for a job whose scores can't be pooled from several models."""
    job = task.job
    fix = "Remove the key, and use data.holdout or data.eval"
    if job.sweep or job.trial:
        cause = "a sweep ranks and prunes its trials by evaluations during training"
    elif isinstance(task, CoupledTask):
        cause = "this task compares rows with each other, so one model must score them all"
    elif isinstance(task, SamplesRollouts):
        cause = "this task is scored on answers that it samples, which are not kept for each fold"
    elif job.eval.samples:
        cause = "generated answers are not kept for each fold"
        fix = "Remove the key, or score by the loss alone, without eval.samples and eval.metric"
    elif has_reference(task):
        cause = "this loss needs a reference model, which is not scored for each fold"
    elif job.distill:
        cause = "a student is compared with its teacher on held-out rows"
    elif has_own_evaluation(task):
        cause = "this task has an `evaluate` of its own, whose outputs can't be pooled"
    else:
        return
    raise Refused(f"eval.folds can't be used, since {cause}. {fix}.")


def are_possible(examples: Examples, task: Task, count: int, trained: np.ndarray) -> bool:
    """Return whether `eval.folds` with this `count` would be accepted for these examples."""
    try:
        require_supported(task)
        require_filled(divide(examples, task, count, trained), examples, task)
    except Refused:
        return False
    return True


def families_of(examples: Examples, task: Task, identities: Identities) -> np.ndarray:
    """Return a hash for each example, shared by copies, by parts of one row and within a group."""
    hashes = families(task.input_identities(examples), identities.of(examples))
    if task.job.data.group_by:
        return families(hashes, examples.column("groups"))
    return hashes


def divide(examples: Examples, task: Task, count: int, trained: np.ndarray) -> Folds:
    """Give each example one of `count` folds, and flag those that their fold's model has seen.

    `trained` has the sorted hashes of the inputs on which earlier runs trained the model.
    """
    identities = Identities(examples.cache)
    family_hashes = families_of(examples, task, identities)
    was_seen = np.isin(family_hashes, family_hashes[among(identities.of(examples), trained)])
    numbers = np.zeros(len(examples.cache), np.int64)
    strata = 2 * strata_of(examples) + was_seen
    numbers[examples.ids] = assign(family_hashes, strata, count, task.job.train.seed)
    is_repeat = np.zeros(len(examples.cache), bool)
    is_repeat[examples.ids] = was_seen
    folds = Folds(count, numbers, is_repeat, scores_repeats=task.job.eval.repeats == "keep")
    # The start of a conversation is a repeat too, if another fold has the whole of it.
    for train, held in folds.splits(examples):
        is_repeat[held.ids] |= among(identities.of(held), identities.taught_by(train))
    return folds


def require_filled(folds: Folds, examples: Examples, task: Task) -> None:
    """Refuse folds of which one has nothing to score, or trains without a weighted source."""
    key = f"eval.folds={folds.count}"
    filled = len(np.unique(folds.numbers[examples.ids]))
    if filled < folds.count:
        kind = "group" if task.job.data.group_by else "different input"
        raise Refused(
            f"{key}: the rows have only {plural(filled, kind)}, and each fold needs one. "
            "Lower it, or add rows."
        )
    is_weighted = any(source.weight for source in task.job.data.sources("train"))
    for train, held in folds.splits(examples):
        if not len(held):
            raise Refused(
                f"{key}: a fold has no row to score, since the runs that made the model have "
                "trained on all or nearly all of them. Start from a model that has not, or remove "
                "the key and give new rows in data.eval."
            )
        if is_weighted and len(train.by_source()) < len(examples.by_source()):
            raise Refused(
                f"{key}: all rows of a weighted source fall into one fold, which then can't train "
                "on it. Add rows to it, or remove the weights."
            )
