"""The records that a task's `evaluate` and `baseline` return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunewell.metrics.row_scores import RowScores


@dataclass
class Cases:
    """The model's result on each scored row, from which the worst mistakes are listed."""

    positions: np.ndarray  # The position of each row's example in its split.
    badness: np.ndarray  # This is 0 for a row that is right. The highest is listed first.
    describe: Callable[[int], dict[str, Any]]  # Returns a row's `label`, `predicted` and so on.
    title: str | None = None  # If set, the worst rows are added to the details under this key.


@dataclass
class Evaluation:
    """The metrics of one model on one set of examples, which `Task.evaluate` returns.

    Args:
        scores: Each metric's value by its name. It must include `loss`.
        details: Lists for a person to read, such as each class's precision and recall.
        predictions: One prediction for each row, which a user's metric function is given.
        references: The true answer for each of those predictions.
    """

    scores: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)
    predictions: list[Any] = field(default_factory=list)
    references: list[Any] = field(default_factory=list)

    # Only the built-in tasks set the fields below.
    # Each metric's per-row values, from which its confidence interval is computed.
    row_scores: dict[str, RowScores] = field(default_factory=dict)
    cases: Cases | None = None
    # The full length of each list in `details` that has been shortened.
    totals: dict[str, int] = field(default_factory=dict)
    # Sentences for the verdict, about anything that is plainly wrong with the model.
    findings: list[str] = field(default_factory=list)
    # The model's raw outputs, on which a task may calibrate.
    outputs: np.ndarray | None = None

    @classmethod
    def of(cls, row_scores: dict[str, RowScores], **details: Any) -> "Evaluation":
        """Build an evaluation by computing each metric from its per-row values."""
        scores = {name: each.score() for name, each in row_scores.items()}
        return cls(scores, details, row_scores=row_scores)


@dataclass
class Baseline:
    """The score of a method that uses no model, such as always giving the commonest label."""

    method: str  # It starts a sentence in the verdict, as in "Always answering 'spam'".
    score: float
