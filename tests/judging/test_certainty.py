"""No interval or finding claims more than its rows allow."""

import json

import numpy as np
import pytest
from scipy import stats

import manual
import tiny
import tunewell
from tunewell.judging import intervals
from tunewell.metrics.row_scores import RowScores


def scored(metric, right):
    """Returns rows that have the best value of a metric where `right`, and otherwise a bad one."""
    true = np.arange(len(right)) % 2
    if metric in ("macro_f1", "pearson"):
        return RowScores.of(metric, true=true, predicted=np.where(right, true, 1 - true))
    if metric == "loss":
        return RowScores.of("mean", values=np.where(right, 0.5, 3.0))
    return RowScores.of("share" if metric == "accuracy" else "mean", values=right.astype(float))


@pytest.mark.parametrize("metric", ["macro_f1", "ndcg@10", "pearson"])
@pytest.mark.parametrize("rows", [2, 6, 50])
def test_a_perfect_score_is_no_surer_than_a_perfect_share(metric, rows):
    low, high = intervals.of_score(scored(metric, np.ones(rows, bool)), metric)
    assert low <= stats.binomtest(rows, rows).proportion_ci().low + 1e-9
    assert high == pytest.approx(1)


def test_a_users_perfect_score_is_no_surer_either():
    expected = stats.binomtest(6, 6).proportion_ci()
    assert intervals.of_function(lambda _: 1.0, np.arange(6)) == pytest.approx(expected)


def test_one_right_row_of_a_rare_class_leaves_macro_f1_open():
    true = (np.arange(500) == 0).astype(int)
    assert intervals.of_score(RowScores.of("macro_f1", true=true, predicted=true))[0] < 0.6


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1", "ndcg@10", "loss"])
@pytest.mark.parametrize("rows", [2, 4, 5, 6, 12])
def test_a_winner_takes_as_many_rows_as_a_sign_test(metric, rows):
    right = np.ones(rows, bool)
    low, high = intervals.of_difference(scored(metric, right), scored(metric, ~right), metric)
    assert low < high
    assert (low <= 0 <= high) == (stats.binomtest(rows, rows).pvalue > 0.05)


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1", "ndcg@10", "loss"])
def test_copies_leave_an_interval_as_it_was(metric):
    first, second = scored(metric, np.arange(10) < 6), scored(metric, np.arange(10) > 1)
    copied = np.tile(np.arange(10), 20)
    assert intervals.of_score(first.take(copied), metric, copied) == pytest.approx(
        intervals.of_score(first, metric)
    )
    assert intervals.of_difference(
        first.take(copied), second.take(copied), metric, copied
    ) == pytest.approx(intervals.of_difference(first, second, metric))


def test_the_verdict_eval_and_compare_count_copies_once_and_say_so(model):
    ten = tiny.labelled(10, 3)
    keys = "train.steps=1", f"data.test={tiny.write('test.jsonl', ten * 20)}"
    run = tiny.train(model("bert"), tiny.labelled(20), *keys)
    right = round(10 * run.summary["test/accuracy"])
    expected = pytest.approx(stats.binomtest(right, 10).proportion_ci(method="wilson"), abs=1e-6)
    note = "200 scored rows hold only 10 different rows"
    findings = " ".join(run.summary["verdict/findings"])
    assert run.summary["verdict/interval"] == expected
    assert note in findings and "With 10 different rows, the evaluation is too small" in findings
    assert tunewell.eval(run, "test.jsonl", details=True)["interval"] == expected
    assert note in manual.run("eval", run.path, "test.jsonl").stderr

    once = tunewell.compare(run, run, ten)["interval"]
    result = tunewell.compare(run, run)
    assert result["interval"] == pytest.approx(once) and note in result["conclusion"][-1]
    kept = json.loads((run.path / "outcomes.json").read_text())
    del kept["test"]["originals"]  # which the runs of earlier releases lack
    (run.path / "outcomes.json").write_text(json.dumps(kept))
    assert tunewell.compare(run, run)["interval"] == pytest.approx(once)


def test_eval_keeps_the_runs_metric_with_another_number_of_samples(model):
    keys = "train.steps=1", "eval={metric: chrf, samples: 2}", "data.holdout=2"
    run = tiny.train(model("llama"), tiny.exchanges(8), *keys)
    rows = tiny.exchanges(4)
    result = tunewell.eval(run, rows, "eval.samples=3", details=True)
    assert (result["metric"], result["answered"]) == ("chrf", 3)
    assert tunewell.eval(run, rows, "eval.samples=null", details=True)["metric"] == "loss"


def test_a_perfect_base_model_calls_for_harder_rows_and_no_other_training(model):
    rows = [{"anchor": row["positive"], "positive": row["positive"]} for row in tiny.pairs(24)]
    keys = "train={steps: 8, learning_rate: 0.001, schedule: constant}", "eval.every=4"
    run = tiny.train(model("bert"), rows, "data.holdout=6", *keys)
    findings = " ".join(run.summary["verdict/findings"])
    assert run.summary["verdict/score"] == run.summary["verdict/untuned"] == 1
    assert "Give harder rows" in findings and "train." not in findings
