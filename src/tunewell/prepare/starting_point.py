"""Decides whether a new run starts from a fitted head, and how it chooses its best model.

A fitted head is a linear probe: it is fitted on the frozen model's features before fine-tuning.
"""

from collections.abc import Callable

from tunewell.console import say
from tunewell.data.examples import Examples
from tunewell.errors import Refused
from tunewell.hardware.memory import LARGE
from tunewell.job import defaults
from tunewell.job.schema import Job
from tunewell.models.loading import pooling_layer
from tunewell.prepare import folds
from tunewell.prepare.lineage import Lineage
from tunewell.tasks.base import Task, own_keys

KEY = "train.fit_head"
# Narrower models are only made for tests, and their features are random.
MIN_WIDTH = 128
# With more classes, the fit would take longer than it saves.
MAX_CLASSES = 500
# With fewer evaluation rows, a row or two would decide between steps by accuracy or F1.
ROWS_TO_CHOOSE_BY_METRIC = 200
# A smaller holdout tells almost nothing, and its rows are missed in training.
SMALLEST_USEFUL_HOLDOUT = 50
DEFAULT_FOLDS = 3
# The folds triple a run's time, so they are a default only if the training tokens times the weights
# in the model's layers stay below this. For MiniLM that is about 47,000 tokens.
MOST_WORK_FOR_FOLDS = 5e11


def resolve(task: Task, splits: dict[str, Examples], find_ancestors: Callable[[], Lineage]) -> None:
    """Decide whether a new run starts by fitting its head as a linear probe (`train.fit_head`).

    A requested fit that can't be done is refused. This comes before any rows are held out, and may
    decide that none are, or that the run is cross-validated instead.
    """
    job = task.job
    obstacle = _obstacle(task)
    if job.train.fit_head and obstacle:
        raise Refused(f"{KEY}: {obstacle}. Remove the key.")
    if job.train.fit_head is None and not obstacle and _is_default(task, splits["train"]):
        job.train.fit_head = True
    has_default_holdout = "eval" not in splits and job.data.holdout is None and not job.eval.folds
    if not job.train.fit_head or task.head.media or not has_default_holdout:
        return
    if _can_spare_holdout(task, splits):
        job.data.holdout = 0
        say("It trains on all rows, since they are few and data.test gives the score.")
    elif _is_worth_folds(task, splits["train"]) and folds.are_possible(
        splits["train"], task, DEFAULT_FOLDS, find_ancestors().trained
    ):
        job.eval.folds = DEFAULT_FOLDS
        job.data.holdout = 0
        say(
            f"The rows are few, so {DEFAULT_FOLDS} folds give the score, and the final model "
            "trains on all of them. data.holdout=10% would take a third of the time."
        )


def resolve_best_by(job: Job, splits: dict[str, Examples]) -> None:
    """Select the best checkpoint by loss, if the head is fitted first and eval rows are few."""
    has_few_rows = "eval" in splits and len(splits["eval"].in_scope()) < ROWS_TO_CHOOSE_BY_METRIC
    if job.train.fit_head and has_few_rows and job.eval.metric is None:
        job.eval.best_by = job.eval.best_by or "loss"


def _can_spare_holdout(task: Task, splits: dict[str, Examples]) -> bool:
    """Return whether a text classifier's holdout would cost more than it is of use.

    That is so if the test rows give the score, the holdout would be too small to choose between
    steps by the metric, and nothing else in the job needs it.
    """
    job = task.job
    if "test" not in splits:
        return False
    settings = job.eval.model_dump(exclude_defaults=True, exclude={"repeats", "slices"})
    fits_thresholds = task.targets.kind == "multiple" or job.data.out_of_scope
    if settings or fits_thresholds or job.trial or job.sweep:
        return False
    return 0 < defaults.holdout(len(splits["train"])) < ROWS_TO_CHOOSE_BY_METRIC


def _is_worth_folds(task: Task, train: Examples) -> bool:
    """Return whether the rows are too few for a holdout, and cheap enough to train on again."""
    settings = task.job.eval
    if settings.patience or settings.best_by or settings.every != "epoch":
        return False  # These ask for evaluations during training, which only a holdout gives.
    work = int(train.lengths.sum()) * task.spec.size.layer_weights
    return 0 < defaults.holdout(len(train)) < SMALLEST_USEFUL_HOLDOUT and work < MOST_WORK_FOR_FOLDS


def _obstacle(task: Task) -> str | None:
    """Return why this job's head can't be fitted as a linear probe, or None if it can."""
    spec = task.spec
    if KEY not in own_keys(type(task)):
        return "it is for rows that have a label or a score"
    if task.head.media:
        return None
    if "text" not in task.roles or "text_pair" in task.roles:
        return "it is for single texts, and these rows are pairs or token ids"
    if not pooling_layer.is_supported(spec.config) or spec.size.weights > LARGE:
        families = ", ".join([*pooling_layer.FAMILIES, *pooling_layer.STOCK_FAMILIES])
        return f"it is for encoders of up to a billion weights, of the types {families}"
    return None


def _is_default(task: Task, train: Examples) -> bool:
    """Return whether the head is fitted as a linear probe when `train.fit_head` is unset."""
    config, names = task.spec.config, task.targets.names
    if task.head.media:
        return not task.scores_untuned_model and bool(train.has_label.any())
    if task.job.distill or len(names) > MAX_CLASSES or config.hidden_size < MIN_WIDTH:
        return False
    if not task.head.is_named_in(config):
        return True
    # A trained head is kept. But if it was fitted, and the rows add a class, it is fitted anew.
    adds_class = not set(names) <= set(config.id2label.values())
    return bool(pooling_layer.pooling_of(config)) and adds_class and _has_every_class(task, train)


def _has_every_class(task: Task, train: Examples) -> bool:
    """Return whether each class has a training row, so that a new fit would forget none."""
    if task.targets.kind == "single":
        return len(set(train.labels.tolist())) == len(task.targets.names)
    return task.targets.kind == "number" or bool(train.labels.any(0).all())
