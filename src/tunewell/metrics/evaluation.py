"""What a task's `evaluate` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunewell.metrics.row_scores import RowScores


@dataclass
class Cases:
    """What the model made of each row that it was scored on."""

    positions: np.ndarray  # of each row's example in its split
    badness: np.ndarray  # 0 for a row that is right; the worst is listed first
    describe: Callable[[int], dict[str, Any]]  # a row's `label`, `predicted` and the like
    title: str | None = None  # under which the worst join the details


@dataclass
class Evaluation:
    """What `Task.evaluate` returns.

    Args:
        scores: By metric. It must hold `loss`.
        details: Lists for a person to read, such as the figures of each class.
        predictions: What a user's metric is given, with `references`: one of each for a row.
    """

    scores: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)
    predictions: list[Any] = field(default_factory=list)
    references: list[Any] = field(default_factory=list)
    # Only the built-in tasks set these.
    row_scores: dict[str, RowScores] = field(default_factory=dict)  # for the scores' intervals
    cases: Cases | None = None
    totals: dict[str, int] = field(default_factory=dict)  # the full length of a list that is cut
    findings: list[str] = field(default_factory=list)  # what is plainly wrong, for the verdict
    outputs: np.ndarray | None = None  # the model's, from which `Task.calibrate` may fit something

    @classmethod
    def of(cls, row_scores: dict[str, RowScores], **details: Any) -> "Evaluation":
        scores = {name: each.score() for name, each in row_scores.items()}
        return cls(scores, details, row_scores=row_scores)


@dataclass
class Baseline:
    """What can be scored without any model."""

    method: str  # as the subject of a sentence: "Always answering 'spam'"
    score: float
