"""The metric that chooses the best model: one of the task's own, or a user's function."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tunewell.errors import Failed, Refused, listed, nearest, quoted
from tunewell.job import code
from tunewell.metrics.evaluation import Evaluation


@dataclass(frozen=True)
class Metric:
    """A metric by which evaluations are compared."""

    name: str
    higher_is_better: bool
    function: Callable[[list[Any], list[Any]], Any] | None = None  # if it is the user's

    def gain(self, score: float, earlier: float) -> float:
        """Return how much better `score` is than `earlier`. A worse score gives less than zero."""
        return score - earlier if self.higher_is_better else earlier - score

    def score_of(self, evaluation: Evaluation) -> float:
        """Return this metric's value for an evaluation."""
        return self.compute(evaluation) if self.function else evaluation.scores[self.name]

    def compute(self, evaluation: Evaluation) -> float:
        """Call the user's function on the predictions, and check that it returns a number."""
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


def choose_metric(asked: str | None, metrics: Mapping[str, bool], has_predictions: bool) -> Metric:
    """Resolve the job's `eval.metric`, and execute the user's file if it names one.

    Args:
        asked: The value of `eval.metric`, if the job sets it.
        metrics: Whether higher is better, for each of the task's metrics. The first is the default.
        has_predictions: Whether the task makes predictions that a user's function could judge.
    """
    if asked and code.is_reference(asked):
        return _users_metric(asked, metrics, has_predictions)
    name = (asked or next(iter(metrics))).removeprefix("eval/")
    if name not in metrics:
        raise Refused(
            f"eval.metric: this task has no {name}.{nearest(name, metrics)} "
            f"Choose one of {listed(metrics)}, or your own as FILE.py:NAME."
        )
    return Metric(name, metrics[name])


def _users_metric(reference: str, metrics: Mapping[str, bool], has_predictions: bool) -> Metric:
    """Load a user's metric function, and check that it takes the right arguments."""
    name = code.name_of(reference)
    if not has_predictions:
        raise Refused(
            f"eval.metric: this task makes no prediction for each row that {name} could judge. "
            f"Choose one of {listed(metrics)}."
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
