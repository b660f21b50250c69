"""The metric that chooses the best model: one of the task's own, or a user's function."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunewell.errors import Failed, Refused, listed, nearest, quoted
from tunewell.job import code
from tunewell.metrics.evaluation import Evaluation
from tunewell.tasks.base import Task


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool
    function: Callable[[list[Any], list[Any]], Any] | None = None  # if it is the user's

    def gain(self, score: float, earlier: float) -> float:
        return score - earlier if self.higher_is_better else earlier - score

    def score_of(self, evaluation: Evaluation) -> float:
        return self.compute(evaluation) if self.function else evaluation.scores[self.name]

    def compute(self, evaluation: Evaluation) -> float:
        """Calls the user's function."""
        assert self.function is not None
        fix = "Correct the function"
        try:
            result = self.function(list(evaluation.predictions), list(evaluation.references))
        except Exception as error:
            cause = code.describe_error(error)
            raise Failed(f"eval.metric: {self.name} failed ({cause}). {fix}.") from error
        try:
            score = math.nan if isinstance(result, str) else float(result)
        except (TypeError, ValueError):
            score = math.nan
        if not math.isfinite(score):
            raise Failed(
                f"eval.metric: {self.name} returned {quoted(result)}, not a finite number. {fix}."
            )
        return score


def choose_metric(asked: str | None, task: Task) -> Metric:
    """`asked` is the job's `eval.metric`. A user's file is executed."""
    if asked and code.is_reference(asked):
        return _users_metric(asked, task)
    name = (asked or next(iter(task.metrics))).removeprefix("eval/")
    if name not in task.metrics:
        raise Refused(
            f"eval.metric: this task has no {name}.{nearest(name, task.metrics)} "
            f"Choose one of {listed(task.metrics)}, or your own as FILE.py:NAME."
        )
    return Metric(name, task.metrics[name])


def _users_metric(reference: str, task: Task) -> Metric:
    name = code.name_of(reference)
    if not task.has_predictions:
        raise Refused(
            f"eval.metric: this task makes no prediction for each row that {name} could judge. "
            f"Choose one of {listed(task.metrics)}."
        )
    if name == "loss":
        raise Refused("eval.metric: loss is the name of the task's own loss. Rename the function.")
    function = code.load(reference, "eval.metric")
    try:
        inspect.signature(function).bind([], [])
    except TypeError:
        raise Refused(
            f"eval.metric: {name} can't be called as {name}(predictions, references). "
            "Give it those two arguments."
        ) from None
    return Metric(name, True, function)
