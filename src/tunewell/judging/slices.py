"""Scores the rows that share a value of a column (`eval.slices`), and finds the weak ones."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from tunewell.data import originals
from tunewell.data.examples import Examples
from tunewell.data.rows import BadRow, as_text
from tunewell.errors import Failed, plural, quoted
from tunewell.judging import intervals, verdict
from tunewell.metrics.evaluation import Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.runs.records import WEAK_SLICES
from tunewell.tasks.metric_choice import Metric

Slice = dict[str, Any]  # `column`, `value`, `rows`, `score`, `interval` and `is_worse`
BLANK = "(blank)"
OTHERS = "(other values)"
MOST_VALUES = 100  # The rarer values of a column share one slice.
FEWEST_ROWS = 5  # A smaller slice is never called worse.
MOST_NAMED = 3
MOST_CHARACTERS = 100  # of a value


class LeftOut(Exception):
    """No slice has a score. The message is a whole sentence that says why."""


def measure(
    metric: Metric, examples: Examples, evaluation: Evaluation, columns: Sequence[str]
) -> list[Slice]:
    """Score each value of these columns. Within a column, the weakest slices come first.

    Raises:
        LeftOut: If the columns can't be read again, or the predictions be matched to rows.
    """
    positions = verdict.positions_of(metric, examples, evaluation)
    if positions is None:
        raise LeftOut("eval.slices has no scores, since the task gives none for single rows.")
    cells = originals.columns_of(examples, columns)
    if cells is None:
        raise LeftOut("eval.slices has no scores, since the rows' file has changed or gone.")

    scorer = _Scorer(metric, evaluation, verdict.observations_of(metric, examples, evaluation))
    by_column = {
        column: _rows_by_value([cells[position].get(column) for position in positions.tolist()])
        for column in columns
    }
    # Bonferroni's correction keeps many slices from giving more false alarms than one would.
    tested = sum(len(rows) >= FEWEST_ROWS for each in by_column.values() for rows in each.values())
    needed = NormalDist().inv_cdf(1 - 0.025 / max(1, tested))
    slices = []
    for column, by_value in by_column.items():
        own = [
            {"column": column, "value": value[:MOST_CHARACTERS]} | scorer.describe(rows, needed)
            for value, rows in by_value.items()
        ]
        slices += sorted(own, key=lambda each: _weakest_first(each, metric))
    return slices


def _weakest_first(entry: Slice, metric: Metric) -> tuple[bool, float]:
    """Return a sort key that puts slices that are worse beyond noise first, then low scores."""
    score = entry["score"]
    return not entry["is_worse"], math.inf if score is None else metric.gain(score, 0)


def finding(slices: list[Slice], metric: Metric) -> str | None:
    """Return a sentence for the verdict that names the weakest slices, if any is beyond noise."""
    worse = [each for each in slices if each["is_worse"]]
    if not worse:
        return None
    worse.sort(key=lambda each: _weakest_first(each, metric))
    named = ", ".join(
        f"{each['column']} {quoted(each['value'])} "
        f"({verdict.figure(each['score'])} on {plural(each['rows'], 'row')})"
        for each in worse[:MOST_NAMED]
    )
    if len(worse) > MOST_NAMED:
        named += f" and {len(worse) - MOST_NAMED:,} more"
    return f"{WEAK_SLICES}{named}. Read those mistakes, and add such rows."


def as_cells(entry: Slice, metric: str) -> dict[str, Any]:
    """Return a slice as a row of a table for a person to read."""
    return {
        "value": entry["value"],
        "rows": entry["rows"],
        metric: "undefined" if entry["score"] is None else verdict.figure(entry["score"]),
        "95% interval": " to ".join(map(verdict.figure, entry["interval"] or ())),
        "beside the other rows": "worse" if entry["is_worse"] else "",
    }


def _rows_by_value(cells: list[Any]) -> dict[str, np.ndarray]:
    """Group rows by their cell. A row whose cell is a list belongs to each of its items."""
    groups = defaultdict(list)
    for row, cell in enumerate(cells):
        items = cell if isinstance(cell, list) and cell else [cell]
        for value in dict.fromkeys(map(_text_of, items)):
            groups[value].append(row)
    values = sorted(groups, key=lambda value: (-len(groups[value]), value))
    if len(values) <= MOST_VALUES:
        return {value: np.array(groups[value]) for value in values}
    common = [value for value in values[:MOST_VALUES] if len(groups[value]) >= FEWEST_ROWS]
    others = np.unique([row for value in values[len(common) :] for row in groups[value]])
    return {value: np.array(groups[value]) for value in common} | {OTHERS: others}


def _text_of(cell: Any) -> str:
    try:
        return as_text(cell, "slice").strip() or BLANK
    except BadRow:
        return json.dumps(cell, default=str)


@dataclass
class _Scorer:
    """Computes one metric, and its interval, on any selection of an evaluation's rows."""

    metric: Metric
    evaluation: Evaluation
    observed: np.ndarray  # each row's observation number, which copies share

    def __post_init__(self) -> None:
        self._all_rows = np.arange(len(self.observed))
        self._whole = self.score(self._all_rows), self.interval(self._all_rows)
        # Macro-F1 is low on any slice that has few of the classes, so accuracy must agree with it.
        self._second_opinion = None
        if self.metric.name == "macro_f1" and not self.metric.function:
            accuracy = Metric("accuracy", higher_is_better=True)
            self._second_opinion = _Scorer(accuracy, self.evaluation, self.observed)

    def describe(self, rows: np.ndarray, needed: float) -> Slice:
        """Score a slice. It is worse if it trails the other rows by `needed` standard errors."""
        score = self.score(rows)
        interval = None if score is None else self.interval(rows)
        is_worse = self._lag(rows, score, interval) > needed
        if is_worse and self._second_opinion:
            is_worse = self._second_opinion.describe(rows, needed)["is_worse"]
        return {
            "rows": len(rows),
            "score": score,
            "interval": list(interval) if interval else None,
            "is_worse": is_worse,
        }

    def score(self, rows: np.ndarray) -> float | None:
        """Return the metric on these rows, or None if it is undefined there."""
        part = self._part(rows)
        if not self.metric.function:
            own = part.row_scores[self.metric.name]
            return own.score() if _is_defined(own) else None
        try:
            return self.metric.compute(part)
        except Failed:  # The rows may lack a class that the user's function needs.
            return None

    def interval(self, rows: np.ndarray) -> intervals.Interval | None:
        """Return the metric's 95% interval on these rows, or None if there is none."""
        _, observed = np.unique(self.observed[rows], return_inverse=True)
        return verdict.interval_of(self.metric, self._part(rows), observed)

    def _part(self, rows: np.ndarray) -> Evaluation:
        """Return as much of the evaluation of these rows as the metric needs."""
        whole = self.evaluation
        if not self.metric.function:
            name = self.metric.name
            return Evaluation({}, row_scores={name: whole.row_scores[name].take(rows)})
        predictions = [whole.predictions[row] for row in rows]
        return Evaluation({}, {}, predictions, [whole.references[row] for row in rows])

    def _lag(
        self, rows: np.ndarray, score: float | None, interval: intervals.Interval | None
    ) -> float:
        """Return by how many standard errors a slice trails all other rows, or 0 if unknown.

        The errors come from the two intervals' facing sides, as in Newcombe's method. That of the
        other rows is scaled from the interval of all rows, which spares a bootstrap for each slice.
        """
        rest = np.setdiff1d(self._all_rows, rows, assume_unique=True)
        whole, whole_interval = self._whole
        if score is None or whole is None or not (interval and whole_interval):
            return 0.0
        if min(len(rows), len(rest)) < FEWEST_ROWS or (of_rest := self.score(rest)) is None:
            return 0.0
        own_margin = max(self.metric.gain(end, score) for end in interval)
        rest_margin = max(self.metric.gain(whole, end) for end in whole_interval)
        rest_margin *= math.sqrt(len(self._all_rows) / len(rest))
        error = math.hypot(own_margin, rest_margin) / intervals.Z
        return self.metric.gain(of_rest, score) / error if error else 0.0


def _is_defined(rows: RowScores) -> bool:
    """Tell whether rows have a score: a correlation needs two values, and F1 needs an entity."""
    if rows.formula in ("pearson", "spearman"):
        return len(np.unique(rows.columns["true"])) > 1
    return "weights" not in rows.columns or bool(rows.columns["weights"].any())
