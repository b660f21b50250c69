"""Scores a simple rival of a text classifier on the same rows, and in the same way, as the run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tunewell.data import originals
from tunewell.data.examples import Examples
from tunewell.data.folds import Folds
from tunewell.data.rows import joined
from tunewell.metrics.evaluation import Evaluation
from tunewell.tasks.base import Task, with_data
from tunewell.tasks.protocols import Calibrates

FEWEST_ROWS = 50  # With fewer to learn from, a baseline says little about what the data allows.
MOST_CHARACTERS = 10_000  # of one text
Texts = list[tuple[str, ...]]  # Each row has one text, or a pair.
# Given training rows and sets of rows to score, it fits a baseline. It returns each set's
# [rows, outputs] logits or numbers, and how many rows it has learned from, if not from all.
FitAndPredict = Callable[[Examples, list[Examples]], tuple[list[np.ndarray], int | None]]


class LeftOut(Exception):
    """A baseline has no score for this run. The message completes "It is left out, since"."""


@dataclass
class Result:
    """A baseline's score, and the evaluation that it comes from."""

    score: float
    evaluation: Evaluation
    sample_size: int | None  # None if it has learned from all labelled training rows


def apply_to(task: Task, train: Examples) -> bool:
    """Tell whether a run classifies texts, and has enough labelled rows to fit a baseline."""
    if not isinstance(task, Calibrates) or not task.head.scores_labels or task.head.media:
        return False
    return int(train.has_label.sum()) >= FEWEST_ROWS


def measure(
    task: Task, splits: dict[str, Examples], split: str, fit: FitAndPredict, folds: Folds | None
) -> Result:
    """Fit a baseline on the training rows, and score it on a split.

    With `folds`, the `eval` split is scored by cross-validation.

    Raises:
        LeftOut: For any failure at all, since a baseline must never cost a user a finished run.
    """
    try:
        return _measure(task, splits, split, fit, folds)
    except LeftOut:
        raise
    except Exception as error:
        # The error's own text may quote a row, and the verdict is sent to trackers.
        raise LeftOut(f"it could not be scored ({type(error).__name__})") from error


def _measure(
    task: Task, splits: dict[str, Examples], split: str, fit: FitAndPredict, folds: Folds | None
) -> Result:
    train = splits["train"].labelled()
    # Thresholds and a temperature are fitted on the evaluation rows, as the run's own are.
    is_calibrated = task.job.eval.calibrate or task.job.eval.threshold == "auto"
    names = ["eval", split] if is_calibrated and "eval" in splits else [split]
    scored = {name: splits[name] for name in names}
    if folds and "eval" in scored:
        pooled, sample_size = _cross_validate(fit, train, folds)
        outputs = [pooled]
        if split != "eval":
            (of_test,), sample_size = fit(train, [scored[split]])
            outputs.append(of_test)
    else:
        outputs, sample_size = fit(train, list(scored.values()))
    evaluation = _evaluate(task, scored, outputs)
    score = task.metric.score_of(evaluation)
    if not np.isfinite(score):
        raise LeftOut("its score is not finite")
    return Result(score, evaluation, sample_size)


def _cross_validate(
    fit: FitAndPredict, train: Examples, folds: Folds
) -> tuple[np.ndarray, int | None]:
    """Return the outputs for all rows that the folds score, and the size of any sample."""
    parts = []
    ids = []
    for others, held in folds.splits(train):
        (outputs,), sample_size = fit(others, [held])
        parts.append(outputs)
        ids.append(held.ids)
    return np.concatenate(parts)[np.argsort(np.concatenate(ids))], sample_size


def stratified_order(labels: np.ndarray, kind: str, seed: int) -> np.ndarray:
    """Order the rows so that any first part has each class, in about its share of all rows.

    A multi-label row counts for the rarest of its labels. Rows with numbers are only shuffled.
    """
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    if kind == "number":
        return shuffled
    if kind == "multiple":
        rarest_first = labels[:, np.argsort(labels.sum(0), kind="stable")]
        labels = np.where(labels.any(1), rarest_first.argmax(1), labels.shape[1])
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)
    classes = labels[by_class]
    rank_in_class = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[classes]
    return by_class[np.argsort(rank_in_class / sizes[classes], kind="stable")]


def original_texts(task: Task, parts: list[Examples]) -> list[Texts] | None:
    """Return the texts of each set of examples as their file has them, before any truncation.

    Returns None if the rows are token ids, or if a file has changed or gone.
    """
    roles: list[str] = [role for role in ("text", "text_pair") if role in task.roles]
    if not roles:
        return None
    cells = [[originals.cells_of(part, row) for row in range(len(part))] for part in parts]
    if not all(map(all, cells)):
        return None
    return [[_text_of(row, roles) for row in part if row] for part in cells]


def _text_of(cells: dict[str, Any], roles: list[str]) -> tuple[str, ...]:
    return tuple(joined(cells[role], role)[:MOST_CHARACTERS] for role in roles)


def decoded_texts(task: Task, parts: list[Examples]) -> list[Texts]:
    """Decode the tokens of each set of examples. A pair becomes a single text."""
    decode = task.tokenizer.decode
    return [
        [(decode(each.tokens.tolist(), skip_special_tokens=True),) for each in part.all()]
        for part in parts
    ]


def _evaluate(task: Task, scored: dict[str, Examples], outputs: list[np.ndarray]) -> Evaluation:
    """Score the baseline's outputs for each split as a model's, and return the last evaluation."""
    unfitted = replace(task.targets, temperature=1.0, thresholds=None, least_logit=None)
    scorer = with_data(task, targets=unfitted)
    assert isinstance(scorer, Calibrates)
    evaluations = []
    for (split, examples), logits in zip(scored.items(), outputs, strict=True):
        evaluation = scorer.evaluate(_Outputs(scorer, logits), examples)
        evaluations.append(
            scorer.calibrate(evaluation, examples) if split == "eval" else evaluation
        )
    return evaluations[-1]


@dataclass
class _Outputs:
    """Stands in for the model when a task evaluates."""

    task: Task
    logits: np.ndarray

    def __call__(self, objective: Any, examples: list[Any]) -> np.ndarray:
        if objective != self.task.outputs or len(examples) != len(self.logits):
            raise LeftOut("the task evaluates in a way of its own")
        return self.logits
