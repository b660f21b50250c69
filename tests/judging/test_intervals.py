"""Intervals against SciPy's, and by how often they cover the truth."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from tunewell.judging import intervals
from tunewell.metrics.row_scores import RowScores


def shares(rng, rows, quality):
    return RowScores.of("share", values=rng.random(rows) < quality)


def losses(rng, rows, quality):
    tokens = rng.integers(1, 40, rows)
    return RowScores.of(
        "mean", values=rng.gamma(tokens, 2 - quality) * rng.gamma(4, 0.25, rows), weights=tokens
    )


def classes(rng, rows, quality):
    true = rng.choice(6, rows, p=[0.4, 0.2, 0.15, 0.1, 0.1, 0.05])
    predicted = np.where(rng.random(rows) < quality, true, rng.integers(6, size=rows))
    return RowScores.of("macro_f1", true=true, predicted=predicted)


def numbers(rng, rows, quality):
    true = rng.normal(size=rows)
    return RowScores.of("pearson", true=true, predicted=quality * true + rng.normal(size=rows) / 2)


CASES = [(shares, 20), (shares, 300), (losses, 150), (classes, 200), (numbers, 80)]


@pytest.mark.parametrize(("draw", "rows"), CASES)
@pytest.mark.integration
def test_95_of_100_intervals_cover_the_truth(monkeypatch, draw, rows):
    monkeypatch.setattr(intervals, "RESAMPLES", 200)
    rng = np.random.default_rng(0)
    worse, better = (draw(rng, 400_000, quality).score() for quality in (0.8, 0.85))
    alone = paired = 0
    for seed in range(150):
        first, second = (
            draw(np.random.default_rng(seed), rows, quality) for quality in (0.8, 0.85)
        )
        low, high = intervals.of_score(first)
        alone += low <= worse <= high
        low, high = intervals.of_difference(first, second)
        paired += low <= better - worse <= high
    # A correlation's interval also allows for a few unseen rows that run against the trend.
    most = 0.995 if draw is numbers else 0.99
    assert 0.9 <= alone / 150 <= most and paired / 150 >= 0.88


@pytest.mark.parametrize(("right", "rows"), [(0, 7), (45, 50), (3080, 3080)])
def test_a_shares_interval_is_wilsons(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert intervals.of_score(
        RowScores.of("share", values=np.arange(rows) < right)
    ) == pytest.approx(expected, abs=1e-6)


def test_a_paired_interval_is_scipys_and_far_narrower_than_either_scores():
    first, second = (classes(np.random.default_rng(1), 1000, quality) for quality in (0.8, 0.82))
    columns = first.columns["true"], first.columns["predicted"], second.columns["predicted"]

    def difference(true, a, b):
        return f1_score(true, b, average="macro") - f1_score(true, a, average="macro")

    expected = stats.bootstrap(
        columns, difference, paired=True, n_resamples=300, method="percentile", rng=0
    )
    low, high = intervals.of_difference(first, second)
    assert (low, high) == pytest.approx(tuple(expected.confidence_interval), abs=0.004)
    assert high - low < np.diff(intervals.of_score(first))[0] / 2


def test_an_interval_ends_where_its_metric_does():
    low, high = intervals.of_score(RowScores.of("mean", values=np.array([1.0] * 13 + [0.4, 0.3])))
    assert 0.7 < low < 0.9 and high == 1


@pytest.mark.parametrize("seed", range(5))
def test_no_interval_leaves_its_metrics_range(seed):
    random = np.random.default_rng(seed)
    skewed, ones = random.random(4) ** 6, np.ones(4)
    classes = random.integers(3, size=(2, 4))
    cases = [
        ("loss", RowScores.of("mean", values=5 * skewed), 0, np.inf),
        ("mse", RowScores.of("mean", values=skewed), 0, np.inf),
        ("perplexity", RowScores.of("perplexity", values=5 * skewed, weights=ones), 1, np.inf),
        ("rouge_l", RowScores.of("mean", values=1 - skewed), 0, 1),
        ("micro_f1", RowScores.of("mean", values=3 * skewed, weights=3 * ones), 0, 1),
        ("loss", RowScores.of("mean", values=skewed - 1), -1, 0),  # GRPO's
        ("macro_f1", RowScores.of("macro_f1", true=classes[0], predicted=classes[1]), 0, 1),
        ("pearson", RowScores.of("pearson", true=skewed, predicted=random.random(4)), -1, 1),
    ]
    for metric, rows, lowest, highest in cases:
        low, high = intervals.of_score(rows, metric)
        assert lowest <= low <= rows.score() <= high <= highest, metric


def test_a_metric_without_a_bound_is_not_given_one():
    values = np.array([0.01, 0.02, 0.03, 0.99])
    assert intervals.of_score(RowScores.of("mean", values=values), "margin")[0] < 0
    assert intervals.of_score(RowScores.of("mean", values=1 - values), "loss")[1] > 1
