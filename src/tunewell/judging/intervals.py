"""95% intervals for a score, and for the difference between two scores on the same rows."""

import math
from collections.abc import Callable

import numpy as np

from tunewell.tasks.row_scores import RowScores

Interval = tuple[float, float]
Z = 1.959964
RESAMPLES = 1000
MIN_RESAMPLES = 200
VALUES_TO_RESAMPLE = 10**8  # in all, so that a large evaluation takes a second or two
RANGES: dict[str, Interval] = {  # by formula
    "share": (0, 1),
    "macro_f1": (0, 1),
    "pearson": (-1, 1),
    "spearman": (-1, 1),
    "chrf": (0, 100),
    "bleu": (0, 100),
    "perplexity": (1, math.inf),
}
ERRORS = ("loss", "mse", "mae")  # means that have no upper bound, however small they are


def of_score(rows: RowScores, metric: str = "") -> Interval | None:
    """Returns an interval within the range of the `metric`, or None if there is only one row."""
    if rows.formula == "share":
        return _wilson(rows.score(), len(rows))
    interval = bootstrap(lambda chosen: rows.take(chosen).score(), len(rows), _resamples(rows))
    return within(interval, _range(rows, metric))


def within(interval: Interval | None, bounds: Interval) -> Interval | None:
    """Cuts an interval off at the bounds."""
    if interval is None:
        return None
    low, high = np.clip(interval, *bounds).tolist()
    return low, high


def _range(rows: RowScores, metric: str) -> Interval:
    """Returns the values that a score can take.

    A mean's are told from its rows, since a reward or a task's own loss can have any sign or scale.
    It gets the narrowest of the usual ranges that holds every row.
    """
    if rows.formula in RANGES:
        return RANGES[rows.formula]
    if metric == "margin":
        return -math.inf, math.inf
    values = rows.columns["values"]
    weights = rows.columns.get("weights", np.ones(len(rows)))
    means = values[weights > 0] / weights[weights > 0]
    lowest = means.min(initial=0)
    highest = means.max(initial=0)
    if lowest < 0 < highest:
        return (-1, 1) if max(-lowest, highest) <= 1 else (-math.inf, math.inf)
    if lowest < 0:  # such as a loss that is minus a reward
        return (-1 if lowest >= -1 else -math.inf), 0
    return 0, (1 if highest <= 1 and metric not in ERRORS else math.inf)


def of_difference(first: RowScores, second: RowScores, metric: str = "") -> Interval | None:
    """For the second's score minus the first's. Both have the same rows, in one order."""
    if first.formula == second.formula == "share":
        return _paired_shares(first.columns["values"] > 0, second.columns["values"] > 0)

    def difference(chosen: np.ndarray) -> float:
        return second.take(chosen).score() - first.take(chosen).score()

    first_low, first_high = _range(first, metric)
    second_low, second_high = _range(second, metric)
    widest = max(first_high, second_high) - min(first_low, second_low)
    return within(bootstrap(difference, len(first), _resamples(first)), (-widest, widest))


def bootstrap(score: Callable[[np.ndarray], float], rows: int, resamples: int) -> Interval | None:
    """The percentile interval, moved to lie around the score of all rows.

    A macro-F1 of resampled rows is lower on average, as rare classes lose their few hits.
    """
    if rows < 2:
        return None
    random = np.random.default_rng(0)
    scores = [score(random.integers(rows, size=rows)) for _ in range(resamples)]
    if np.isfinite(scores).mean() < 0.9:
        return None
    low, middle, high = np.nanpercentile(scores, [2.5, 50, 97.5])
    whole = score(np.arange(rows))
    widening = math.sqrt(rows / (rows - 1)) * (1 + 1.3 / (rows - 1))  # close to Student's t over z
    return float(whole + widening * (low - middle)), float(whole + widening * (high - middle))


def _resamples(rows: RowScores) -> int:
    values = sum(column.size for column in rows.columns.values())
    return int(np.clip(VALUES_TO_RESAMPLE // max(1, values), MIN_RESAMPLES, RESAMPLES))


def _wilson(share: float, rows: int) -> Interval:
    middle = (share + Z**2 / (2 * rows)) / (1 + Z**2 / rows)
    half = Z * math.sqrt(share * (1 - share) / rows + Z**2 / (4 * rows**2)) / (1 + Z**2 / rows)
    return max(0.0, min(share, middle - half)), min(1.0, max(share, middle + half))


def _paired_shares(first: np.ndarray, second: np.ndarray) -> Interval:
    """Bonett and Price's (2012), which holds also where only a few rows differ."""
    rows = len(first) + 2
    gained, lost = ((second & ~first).sum() + 1) / rows, ((first & ~second).sum() + 1) / rows
    half = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / rows)
    return max(-1.0, float(gained - lost - half)), min(1.0, float(gained - lost + half))
