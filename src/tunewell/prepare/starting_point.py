"""Decides whether a new run starts from a fitted head, and how it chooses its best model."""

from tunewell.data.examples import Examples
from tunewell.errors import Refused
from tunewell.hardware.memory import LARGE
from tunewell.models.loading import pooling_layer
from tunewell.tasks.base import Task, own_keys

KEY = "train.fit_head"
# Narrower models are only made for tests, and their features are random.
MIN_WIDTH = 128
# With more classes, the fit would take longer than it saves.
MAX_CLASSES = 500
# With fewer evaluation rows, a row or two would decide between steps by accuracy or F1.
ROWS_TO_CHOOSE_BY_METRIC = 200


def resolve(task: Task, splits: dict[str, Examples], *, names_metric: bool) -> None:
    """Fill in a new job's `train.fit_head` and `eval.best_by`, and refuse a fit that can't be done.

    Args:
        task: The job's task, which knows its classes.
        splits: The examples to train on, and any to evaluate.
        names_metric: Whether the user has set `eval.metric`.
    """
    job = task.job
    obstacle = _obstacle(task)
    if job.train.fit_head and obstacle:
        raise Refused(f"{KEY}: {obstacle}. Remove the key.")
    if job.train.fit_head is None and not obstacle and _is_default(task, splits["train"]):
        job.train.fit_head = True
    has_few_rows = "eval" in splits and len(splits["eval"]) < ROWS_TO_CHOOSE_BY_METRIC
    if job.train.fit_head and has_few_rows and not names_metric:
        job.eval.best_by = job.eval.best_by or "loss"


def _obstacle(task: Task) -> str | None:
    """Return why no head can be fitted for this job, or None if one can."""
    job, spec = task.job, task.spec
    if KEY not in own_keys(type(task)):
        return "it is for rows that have a label or a score"
    if task.head.media:
        return None
    if "text" not in task.roles or "text_pair" in task.roles:
        return "it is for single texts, and these rows are pairs or token ids"
    if job.lora or spec.source.base:
        return "an adapter can't add the layer that pools the tokens"
    if not pooling_layer.is_supported(spec.config) or spec.size.weights > LARGE:
        families = ", ".join(pooling_layer.FAMILIES)
        return f"it is for encoders of up to a billion weights, of the types {families}"
    return None


def _is_default(task: Task, train: Examples) -> bool:
    """Tell whether a job that could fit its head does so without being asked."""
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
    """Tell whether each class has a training row, so that a new fit would forget none."""
    if task.targets.kind == "single":
        return len(set(train.labels.tolist())) == len(task.targets.names)
    return task.targets.kind == "number" or bool(train.labels.any(0).all())
