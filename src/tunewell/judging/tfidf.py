"""The TF-IDF baseline of a text classifier: which rows it learns from, and how it is scored.

Costs are estimated from counts and never timed, so that a run always gets the same baseline. They
are in seconds of one slow core.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tunewell.data import originals
from tunewell.data.examples import Examples
from tunewell.data.folds import Folds
from tunewell.data.labels.targets import class_weights
from tunewell.data.rows import joined
from tunewell.metrics.evaluation import Evaluation
from tunewell.tasks.base import Task, with_data
from tunewell.tasks.protocols import Calibrates

FEWEST_ROWS = 50  # With fewer to learn from, its score says little about what the data allows.
SHARE_OF_RUN = 0.03
SECONDS = (2, 60)  # the least and the most that fitting is allowed
# The operations a second by which a run's length is estimated. They are those of fast machines.
CPU_SPEED = 2e12
ACCELERATOR_SPEED = 5e14
SECONDS_TO_PARSE = 4e-6  # for each row of a file
SECONDS_TO_READ = 1.2e-6  # for each character
# These are the seconds for each character and output.
SECONDS_TO_FIT = {"single": 0.14e-6, "multiple": 0.4e-6, "number": 0.5e-6}
SECONDS_A_LABEL = 0.005  # Each label of multi-label data gets a model of its own.
MOST_CHARACTERS = 10_000  # of one text
CHARACTERS_A_TOKEN = 3  # a low guess, for rows that have not been read yet


class LeftOut(Exception):
    """TF-IDF has no score for this run. The message completes "TF-IDF is left out, since"."""


@dataclass
class Result:
    """The TF-IDF baseline's score, and the evaluation that it comes from."""

    score: float
    evaluation: Evaluation
    sample_size: int | None  # None if it has learned from all labelled training rows


def applies_to(task: Task, train: Examples) -> bool:
    """Tell whether a run classifies texts, and has enough labelled rows for this baseline."""
    if not isinstance(task, Calibrates) or not task.head.scores_labels or task.head.media:
        return False
    return int(train.has_label.sum()) >= FEWEST_ROWS


def allowance(weights: int, tokens: int, device: str) -> float:
    """Return the seconds that fitting TF-IDF may take: a small share of the run's estimated time.

    The estimate is for a model with this many `weights` that trains on `tokens` tokens on `device`.
    """
    speed = CPU_SPEED if device == "cpu" else ACCELERATOR_SPEED
    return float(np.clip(SHARE_OF_RUN * 6 * weights * tokens / speed, *SECONDS))


def measure(
    task: Task, splits: dict[str, Examples], split: str, seconds: float, folds: Folds | None = None
) -> Result:
    """Fit the baseline on the training rows for about `seconds`, and score it on a split.

    With `folds`, the `eval` split is scored by cross-validation, and each fit gets that time.

    Raises:
        LeftOut: For any failure at all, since a baseline must never cost a user a finished run.
    """
    try:
        return _measure(task, splits, split, seconds, folds)
    except LeftOut:
        raise
    except Exception as error:
        # The error's own text may quote a row, and the verdict is sent to trackers.
        raise LeftOut(f"it could not be scored ({type(error).__name__})") from error


def _measure(
    task: Task, splits: dict[str, Examples], split: str, seconds: float, folds: Folds | None
) -> Result:
    train = splits["train"].labelled()
    # Thresholds and a temperature are fitted on the evaluation rows, as the run's own are.
    is_calibrated = task.job.eval.calibrate or task.job.eval.threshold == "auto"
    names = ["eval", split] if is_calibrated and "eval" in splits else [split]
    scored = {name: splits[name] for name in names}
    if folds and "eval" in scored:
        pooled, sample_size = _cross_validate(task, train, folds, seconds)
        outputs = [pooled]
        if split != "eval":
            (of_test,), sample_size = _predict(task, train, [scored[split]], seconds)
            outputs.append(of_test)
    else:
        outputs, sample_size = _predict(task, train, list(scored.values()), seconds)
    evaluation = _evaluate(task, scored, outputs)
    score = task.metric.score_of(evaluation)
    if not np.isfinite(score):
        raise LeftOut("its score is not finite")
    return Result(score, evaluation, sample_size)


def _cross_validate(
    task: Task, train: Examples, folds: Folds, seconds: float
) -> tuple[np.ndarray, int | None]:
    """Return the outputs for all rows that the folds score, and the size of any sample."""
    parts = []
    ids = []
    for others, held in folds.splits(train):
        (outputs,), sample_size = _predict(task, others, [held], seconds)
        parts.append(outputs)
        ids.append(held.ids)
    return np.concatenate(parts)[np.argsort(np.concatenate(ids))], sample_size


def _predict(
    task: Task, train: Examples, scored: list[Examples], seconds: float
) -> tuple[list[np.ndarray], int | None]:
    """Fit the baseline, and return its outputs for each set, and the size of any sample."""
    from tunewell.judging import ngrams

    targets = task.targets
    tokens = sum(int(examples.lengths.sum()) for examples in scored)
    _require_few_to_score(tokens * CHARACTERS_A_TOKEN, seconds)

    order = stratified_order(train.labels, targets.kind, task.job.train.seed)
    guessed = np.minimum(train.lengths[order] * CHARACTERS_A_TOKEN, MOST_CHARACTERS)
    sample = train.subset(order[: _affordable_rows(task, guessed, seconds)])
    texts, *others = _texts(task, [sample, *scored], seconds)
    _require_few_to_score(
        sum(len(text) for rows in others for row in rows for text in row), seconds
    )
    count = _affordable_rows(task, np.array([sum(map(len, row)) for row in texts]), seconds)
    if count < min(len(train), max(FEWEST_ROWS, 2 * len(targets.names))):
        raise LeftOut("it would take too long with so many classes")

    asked = task.job.train.class_weights
    outputs = ngrams.fit_and_predict(
        texts[:count],
        sample.labels[:count],
        targets.kind,
        len(targets.names),
        class_weights(asked, targets.names, train.labels) if asked else None,
        [row for rows in others for row in rows],
    )
    ends = np.cumsum([len(rows) for rows in others])
    return np.split(outputs, ends[:-1]), count if count < len(train) else None


def _require_few_to_score(characters: int, seconds: float) -> None:
    """Raise `LeftOut` if scoring this many characters would take too long.

    Scoring may take longer than the `seconds` for fitting, since it must cover the same rows as the
    model's score, and not a sample.
    """
    if characters * SECONDS_TO_READ > 5 * seconds:
        raise LeftOut("there is too much text to score")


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


def _affordable_rows(task: Task, characters: np.ndarray, seconds: float) -> int:
    """Return how many of the first rows can be fitted in the time, given each row's length."""
    kind = task.targets.kind
    outputs = len(task.targets.names)
    if kind == "multiple":
        seconds -= SECONDS_A_LABEL * outputs
    costs = np.cumsum(characters) * (SECONDS_TO_READ + SECONDS_TO_FIT[kind] * outputs)
    return int(np.searchsorted(costs, seconds))


def _texts(task: Task, parts: list[Examples], seconds: float) -> list[list[tuple[str, ...]]]:
    """Return the texts of each set of examples as their file has them, before any truncation.

    All are decoded from their tokens instead if the rows are token ids, if a file has changed or
    gone, or if a pass over the training file would take more than `seconds`.
    """
    roles: list[str] = [role for role in ("text", "text_pair") if role in task.roles]
    if roles and len(parts[0].cache) * SECONDS_TO_PARSE <= seconds:
        cells = [[originals.cells_of(part, row) for row in range(len(part))] for part in parts]
        if all(map(all, cells)):
            return [[_text_of(row, roles) for row in part if row] for part in cells]
    decode = task.tokenizer.decode
    return [
        [(decode(each.tokens.tolist(), skip_special_tokens=True),) for each in part.all()]
        for part in parts
    ]


def _text_of(cells: dict[str, Any], roles: list[str]) -> tuple[str, ...]:
    return tuple(joined(cells[role], role)[:MOST_CHARACTERS] for role in roles)


def _evaluate(task: Task, scored: dict[str, Examples], outputs: list[np.ndarray]) -> Evaluation:
    """Score the baseline's outputs for each split as a model's, and return the last evaluation."""
    scorer = with_data(task, targets=replace(task.targets, temperature=1.0, thresholds=None))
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
