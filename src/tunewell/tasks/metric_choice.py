"""The metric that chooses the best model: one of the task's own, or a user's function."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunewell.console import say
from tunewell.errors import Failed, Refused, listed, nearest, quoted
from tunewell.job import code
from tunewell.metrics.evaluation import Evaluation


@dataclass(frozen=True)
class Metric:
    """A metric by which evaluations are compared."""

    name: str
    higher_is_better: bool
    function: Callable[[list[Any], list[Any]], Any] | None = None  # if it is the user's
    # The key of the first entry that the function has returned in a dict, once it has.
    _first_key: list[str] = field(default_factory=list, compare=False, repr=False)

    def gain(self, score: float, earlier: float) -> float:
        """Return how much better `score` is than `earlier`. A worse score gives less than zero."""
        return score - earlier if self.higher_is_better else earlier - score

    def score_of(self, evaluation: Evaluation) -> float:
        """Return this metric's value for an evaluation."""
        return self.compute(evaluation) if self.function else evaluation.scores[self.name]

    def compute(self, evaluation: Evaluation) -> float:
        """Call the user's function, and return its number, or the first entry of its dict."""
        name, value = next(iter(self._call(evaluation).items()))
        return self._number(name, value)

    def compute_all(self, evaluation: Evaluation) -> dict[str, float]:
        """Call the user's function, and return the scores to log.

        The score that chooses the best model has the function's name. Each entry of a dict is
        also there as `NAME/KEY`, so that none can replace a score of the task's own.
        """
        return {name: self._number(name, value) for name, value in self._call(evaluation).items()}

    def _call(self, evaluation: Evaluation) -> dict[str, Any]:
        """Return what the user's function gives, by the names under which it is logged."""
        assert self.function is not None
        try:
            result = self.function(list(evaluation.predictions), list(evaluation.references))
        except Exception as error:
            raise self._failure(f"failed ({code.describe_error(error)})") from error
        if not isinstance(result, Mapping):
            return {self.name: result}
        if not result or not all(isinstance(key, str) and key for key in result):
            raise self._failure(f"returned {quoted(result)}, and a dict needs entries with names")
        first = next(iter(result))
        if not self._first_key:
            self._first_key.append(first)
            say(f"eval.metric: the score of {self.name} is its first entry, {quoted(first)}.")
        if first != self._first_key[0]:
            raise self._failure(
                f"returned {quoted(first)} first, and earlier {quoted(self._first_key[0])}, but "
                "the first entry chooses the best model and must stay the same"
            )
        entries = {f"{self.name}/{key}": value for key, value in result.items()}
        return {self.name: result[first]} | entries

    def _number(self, name: str, value: Any) -> float:
        """Convert one of `_call`'s values to a float, and fail unless it is a finite number."""
        try:
            score = math.nan if isinstance(value, str) else float(value)
        except (TypeError, ValueError, RuntimeError):
            score = math.nan
        if not math.isfinite(score):
            if isinstance(value, Mapping):
                raise self._failure(
                    "returned a dict within a dict, and each entry must be a number"
                )
            entry = "" if name == self.name else f" as {quoted(name.partition('/')[2])}"
            raise self._failure(f"returned {quoted(value)}{entry}, not a finite number")
        return score

    def _failure(self, cause: str) -> Failed:
        return Failed(f"eval.metric: {self.name} {cause}. Correct the function.")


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
