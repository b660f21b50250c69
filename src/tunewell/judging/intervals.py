"""95% intervals for a score, and for the difference between two scores on the same rows.

`observed` gives each row the number of its observation, from 0 up. A row and its copies share one.
Without it, every row is an observation of its own.
"""

import math
from collections.abc import Callable

import numpy as np

from tunewell.metrics.row_scores import RowScores, f1_by_class

Interval = tuple[float, float]
Z = 1.959964
RESAMPLES = 1000
MIN_RESAMPLES = 200
# All resamples together hold about this many values, so a large evaluation takes a second or two.
VALUES_TO_RESAMPLE = 10**8
RANGES: dict[str, Interval] = {  # by formula
    "share": (0, 1),
    "macro_f1": (0, 1),
    "pearson": (-1, 1),
    "spearman": (-1, 1),
    "chrf": (0, 100),
    "bleu": (0, 100),
    "perplexity": (1, math.inf),
}
ERRORS = ("loss", "mse", "mae")  # These have no upper bound, however small their values are.


def of_score(
    rows: RowScores, metric: str = "", observed: np.ndarray | None = None
) -> Interval | None:
    """Return a 95% confidence interval for a score, or None if the rows can't give one.

    It is a Wilson interval for a proportion, and otherwise a bootstrap interval within the range of
    the `metric`. `observed` numbers the independent observation that each row belongs to.
    """
    observed = np.arange(len(rows)) if observed is None else observed
    count = _effective_count(observed, rows)
    score = rows.score()
    if rows.formula == "share":
        return _wilson(score, count)
    interval = bootstrap(lambda chosen: rows.take(chosen).score(), observed, _resamples(rows))
    if interval is None:
        return None
    bounds = range_of(rows, metric)
    if rows.formula in ("pearson", "spearman") and count <= 3:  # too few to bound a correlation
        return bounds
    if rows.formula == "macro_f1":
        below, above = _unseen_by_class(rows, count)
        interval = min(interval[0], score - below), max(interval[1], score + above)
    low, high = _allowing_for_unseen_rows(interval, score, bounds, count)
    return (low, high) if low < high else None


def of_function(score: Callable[[np.ndarray], float], observed: np.ndarray) -> Interval | None:
    """Return a 95% confidence interval for any score, such as a user's metric, or None.

    `score` takes row indices, and rows with the same number in `observed` are resampled together.
    The score's range is unknown, so it is taken to be the narrowest usual range that holds every
    value seen.
    """
    values = []

    def recorded(chosen: np.ndarray) -> float:
        values.append(score(chosen))
        return values[-1]

    whole = recorded(np.arange(len(observed)))
    interval = bootstrap(recorded, observed, MIN_RESAMPLES)
    if interval is None:
        return None
    seen = float(np.nanmin(values)), float(np.nanmax(values))
    bounds = _usual_range(*seen)
    if seen[0] >= 0 and seen[1] == 100:  # a score in percent
        bounds = 0, 100
    count = _effective_count(observed)
    return _allowing_for_unseen_rows(within(interval, seen), whole, bounds, count)


def _effective_count(observed: np.ndarray, rows: RowScores | None = None) -> float:
    """Returns Kish's effective sample size, which is lower if a few rows have most copies."""
    if rows is not None and "weights" in rows.columns:
        observed = observed[rows.columns["weights"] > 0]
    sizes = np.bincount(observed).astype(np.float64)
    return float(sizes.sum() ** 2 / (sizes @ sizes)) if len(observed) else 1.0


def _unseen_share(count: float | np.ndarray) -> np.ndarray:
    """Return the Clopper-Pearson upper bound on the rate of an event unseen in `count` rows."""
    return 1 - np.power(0.025, 1 / count)


def _allowing_for_unseen_rows(
    interval: Interval, score: float, bounds: Interval, count: float
) -> Interval:
    """Widen an interval to allow for a kind of row that the sample happens to lack.

    A bootstrap knows only the rows that it has, so six right answers would give the interval 1 to
    1. The missing rows may score at either bound. If one bound is infinite, they may lie as far on
    that side as on the other. If both are, they may have the negative of the score, so that it
    takes six rows to establish a sign, as in a sign test.
    """
    below = score - bounds[0]
    above = bounds[1] - score
    if math.isinf(below) and math.isinf(above):
        below = above = 2 * abs(score)
    elif math.isinf(below) or math.isinf(above):
        below = above = min(below, above)
    share = float(_unseen_share(count))
    widened = min(interval[0], score - share * below), max(interval[1], score + share * above)
    return within(widened, bounds)


def _unseen_by_class(rows: RowScores, count: float) -> Interval:
    """Return how far below and above its value a macro-F1 could lie, given its classes' sizes."""
    scores, sizes = f1_by_class(**rows.columns)
    occurs = sizes > 0
    shares = _unseen_share(sizes[occurs] * count / len(rows))
    below = np.linalg.norm(shares * scores[occurs]) / len(scores)
    above = np.linalg.norm(shares * (1 - scores[occurs])) / len(scores)
    return float(below), float(above)


def within(interval: Interval, bounds: Interval) -> Interval:
    """Clip an interval to the bounds."""
    low, high = np.clip(interval, *bounds).tolist()
    return low, high


def range_of(rows: RowScores, metric: str) -> Interval:
    """Return the lowest and the highest value that a score can take.

    For a mean, this is the narrowest usual range that holds every row's value, since a reward or a
    task's own loss can have any sign or scale.
    """
    if rows.formula in RANGES:
        return RANGES[rows.formula]
    if metric == "margin":
        return -math.inf, math.inf
    values = rows.columns["values"]
    weights = rows.columns.get("weights", np.ones(len(rows)))
    means = values[weights > 0] / weights[weights > 0]
    return _usual_range(means.min(initial=0), means.max(initial=0), metric)


def _usual_range(lowest: float, highest: float, metric: str = "") -> Interval:
    """Return a conventional range that holds both values, such as 0 to 1 or -1 to 1.

    Its ends are among 0, 1, -1 and the infinities. The metrics in `ERRORS` get no upper bound of 1.
    """
    if lowest < 0 < highest:
        return (-1, 1) if max(-lowest, highest) <= 1 else (-math.inf, math.inf)
    if lowest < 0:  # such as a loss that is minus a reward
        return (-1 if lowest >= -1 else -math.inf), 0
    return 0, (1 if highest <= 1 and metric not in ERRORS else math.inf)


def of_difference(
    first: RowScores, second: RowScores, metric: str = "", observed: np.ndarray | None = None
) -> Interval | None:
    """Return a paired 95% confidence interval for the second score minus the first.

    Both must cover the same rows in the same order. `observed` numbers the independent observation
    that each row belongs to.
    """
    observed = np.arange(len(first)) if observed is None else observed
    count = max(_effective_count(observed, first), _effective_count(observed, second))

    def difference(chosen: np.ndarray) -> float:
        return second.take(chosen).score() - first.take(chosen).score()

    interval: Interval | None
    if first.formula == second.formula == "share":
        interval = _paired_shares(first.columns["values"] > 0, second.columns["values"] > 0, count)
    else:
        interval = bootstrap(difference, observed, _resamples(first))
    if interval is None:
        return None
    first_low, first_high = range_of(first, metric)
    second_low, second_high = range_of(second, metric)
    widest = max(first_high, second_high) - min(first_low, second_low)
    whole = second.score() - first.score()
    return _allowing_for_unseen_rows(interval, whole, (-widest, widest), count)


def bootstrap(
    score: Callable[[np.ndarray], float], observed: np.ndarray, resamples: int
) -> Interval | None:
    """Return a 95% bootstrap interval for a score, or None if it can't be estimated.

    `score` takes row indices. Rows with the same number in `observed` are resampled together. The
    percentile interval is shifted to lie around the score of all rows, because resampling biases
    some scores: macro-F1 falls as rare classes lose their few hits.
    """
    count = int(observed.max(initial=-1)) + 1
    if count < 2:
        return None
    random = np.random.default_rng(0)
    rows = np.arange(len(observed))
    scores = []
    for _ in range(resamples):
        draws = np.bincount(random.integers(count, size=count), minlength=count)
        scores.append(score(np.repeat(rows, draws[observed])))
    if np.isfinite(scores).mean() < 0.9:
        return None
    low, middle, high = np.nanpercentile(scores, [2.5, 50, 97.5])
    whole = score(rows)
    # This is close to Student's t over z.
    widening = math.sqrt(count / (count - 1)) * (1 + 1.3 / (count - 1))
    return float(whole + widening * (low - middle)), float(whole + widening * (high - middle))


def _resamples(rows: RowScores) -> int:
    """Return how many bootstrap resamples to draw. A large evaluation gets fewer."""
    values = sum(column.size for column in rows.columns.values())
    return int(np.clip(VALUES_TO_RESAMPLE // max(1, values), MIN_RESAMPLES, RESAMPLES))


def _wilson(share: float, rows: float) -> Interval:
    """Return the 95% Wilson interval for a proportion that was measured on this many rows."""
    middle = (share + Z**2 / (2 * rows)) / (1 + Z**2 / rows)
    half = Z * math.sqrt(share * (1 - share) / rows + Z**2 / (4 * rows**2)) / (1 + Z**2 / rows)
    return max(0.0, min(share, middle - half)), min(1.0, max(share, middle + half))


def _paired_shares(first: np.ndarray, second: np.ndarray, count: float) -> Interval:
    """Return a 95% interval for the second proportion minus the first, on paired rows.

    This is the interval of Bonett and Price (2012), which holds even if only a few rows differ.
    """
    rows = count + 2
    gained = (count * (second & ~first).mean() + 1) / rows
    lost = (count * (first & ~second).mean() + 1) / rows
    half = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / rows)
    return max(-1.0, float(gained - lost - half)), min(1.0, float(gained - lost + half))
