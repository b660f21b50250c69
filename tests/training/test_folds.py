"""Cross-validation by `eval.folds`."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, log_loss

import contract
import manual
import tiny
import tunewell
from tunewell import Refused
from tunewell.data.folds import assign
from tunewell.tasks.classify import calibration
from tunewell.training import folds, trainer

BRIEF = "train={epochs: 2, batch_size: 16, learning_rate: 0.005}"
FITTED = "train.fit_head=true"
DEFAULT_SPLIT = "data.holdout=null"


@given(st.lists(st.integers(0, 3), min_size=5, max_size=60), st.integers(2, 5), st.integers(0, 9))
def test_each_class_and_all_rows_are_spread_evenly(labels, count, seed):
    labels = np.array(labels)
    numbers = assign(np.arange(len(labels)), labels, count, seed)
    for rows in (numbers, *(numbers[labels == label] for label in range(4))):
        assert np.ptp(np.bincount(rows, minlength=count)) <= 1


def test_copies_and_groups_stay_in_one_fold(model):
    rows = [row | {"user": n // 3} for n, row in enumerate(tiny.labelled(30))]
    rows.append(rows[0] | {"text": f" {rows[0]['text']} ", "user": 9})
    ready = tiny.prepared(model("bert"), rows, "eval.folds=4", "data.group_by=user")
    numbers = ready.division.folds.numbers
    assert set(numbers) == {0, 1, 2, 3} and numbers[0] == numbers[27] == numbers[30]
    assert (np.ptp(numbers[:30].reshape(10, 3), axis=1) == 0).all()


@pytest.mark.integration
def test_the_scores_are_those_of_separate_runs_and_the_model_trains_on_all_rows(model):
    bert, rows = model("bert"), tiny.labelled(60)
    keys = (BRIEF, FITTED, "train.dropout=0")
    run = tiny.train(bert, rows, *keys, "eval.folds=2")
    numbers = tiny.prepared(bert, rows, "eval.folds=2").division.folds.numbers
    parts = [[rows[n] for n in np.flatnonzero(numbers == fold)] for fold in (0, 1)]
    labels = f"data.labels={json.dumps(sorted({row['label'] for row in rows}))}"
    alone = [
        tiny.train(
            bert, others, *keys, labels, f"data.test={tiny.write('held.jsonl', held)}"
        ).summary
        for held, others in (parts, parts[::-1])
    ]
    summary, sizes = run.summary, list(map(len, parts))
    for own, theirs in (("eval/loss", "test/loss"), ("baseline/frozen", "baseline/frozen")):
        expected = np.average([each[theirs] for each in alone], weights=sizes)
        assert summary[own] == pytest.approx(expected, rel=1e-4)
    assert summary["folds/scores"] == [each["test/accuracy"] for each in alone]
    assert summary["rows/train"] == summary["rows/eval"] == summary["verdict/rows"] == 60
    assert "baseline/tfidf" in summary and summary["verdict/interval"]
    assert summary["best_step"] == summary["steps"]
    assert tiny.relative_error(tiny.weights(run), tiny.weights(tiny.train(bert, rows, *keys))) == 0

    page = (run.path / "report.html").read_text()
    assert "60 training rows, by 2-fold cross-validation" in page and "out-of-fold rows" in page
    wrong = (run.path / "errors.jsonl").read_text().splitlines()
    assert len(wrong) == round(60 * (1 - summary["eval/accuracy"]))


def test_few_rows_get_folds_by_default_unless_the_job_needs_a_holdout(model, monkeypatch):
    def chosen(*keys, rows=30):
        ready = tiny.prepared(model("bert"), tiny.labelled(rows), FITTED, DEFAULT_SPLIT, *keys)
        return ready.job.eval.folds, len(ready.splits["train"])

    assert chosen() == chosen("eval.calibrate=true") == (3, 30)
    assert chosen("eval.folds=5") == (5, 30)
    assert chosen(f"data.test={tiny.write('test.jsonl', tiny.labelled(6, 1))}") == (None, 30)
    for key in ("eval.patience=2", "eval.every=2", "data.holdout=3", "train.fit_head=false"):
        assert chosen(key) == (None, 27)
    assert chosen(rows=500)[0] is None
    monkeypatch.setattr("tunewell.prepare.starting_point.MOST_WORK_FOR_FOLDS", 1000)
    assert chosen() == (None, 27)


def test_the_start_is_kept_if_training_harms_the_folds_and_a_template_chooses_anew(model):
    job = model("bert"), tiny.labelled(30), FITTED
    ruined = tiny.train(*job, DEFAULT_SPLIT, "train={steps: 2, learning_rate: 1.0, warmup: 0}")
    start = tiny.train(*job, "train={steps: 1, learning_rate: 0}")
    summary = ruined.summary
    assert (summary["verdict/folds"], summary["best_step"]) == (3, 0)
    assert summary["eval/accuracy"] == summary["baseline/frozen"]
    assert tiny.relative_error(tiny.weights(ruined), tiny.weights(start)) == 0

    again = tunewell.train(ruined.path / "job.yaml", "name=again", "eval.patience=1").summary
    assert "verdict/folds" not in again and again["rows/eval"] == 3


@pytest.mark.integration
def test_the_temperature_comes_from_the_pooled_outputs_and_test_rows_give_the_verdict(model):
    rows, test = tiny.labelled(54), tiny.write("test.jsonl", tiny.labelled(9, 1))
    keys = (BRIEF, FITTED, "eval.folds=3", "eval.calibrate=true", f"data.test={test}")
    run = tiny.train(model("bert"), rows, *keys)
    ready = tiny.prepared(model("bert"), rows)
    true = ready.splits["train"].labels
    pooled = folds.stored_outputs(folds.RunFolder(run.path), 3)
    logits, summary = pooled(ready.task.outputs, tiny.examples(ready)), run.summary
    assert summary["temperature"] == calibration.fit_temperature(logits, true, "single")
    probs = calibration.probabilities(logits / summary["temperature"], "single")
    assert summary["eval/loss"] == pytest.approx(log_loss(true, probs))
    assert summary["verdict/cross_validated"] == accuracy_score(true, logits.argmax(1))
    assert summary["verdict/split"] == "test" and "baseline/tfidf" in summary
    assert tunewell.eval(run, test)["loss"] == pytest.approx(summary["test/loss"], rel=1e-4)


def test_a_run_that_stops_within_a_fold_resumes_exactly(model, monkeypatch):
    job = model("bert"), tiny.tagged(24), "train={steps: 3, batch_size: 8}", "eval.folds=2"
    unbroken = tiny.train(*job)
    steps, train_step = [], trainer.Trainer.train_step

    def counting(self, step):
        steps.append(step)
        if len(steps) in (4, 7):  # in the second fold, and in the final model
            self.folder.request_stop("cancel")
        train_step(self, step)

    monkeypatch.setattr(trainer.Trainer, "train_step", counting)
    with pytest.raises(tunewell.Interrupted, match="progress of the folds is saved"):
        tiny.train(*job, "name=broken")
    with pytest.raises(tunewell.Interrupted):
        tunewell.resume("broken")
    resumed = tunewell.resume("broken")
    assert steps == [1, 2, 3] * 3
    for key in ("eval/loss", "thresholds", "folds/scores"):
        assert resumed.summary[key] == unbroken.summary[key]
    assert tiny.relative_error(tiny.weights(resumed), tiny.weights(unbroken)) == 0
    assert {file.suffix for file in (resumed.path / "folds").iterdir()} == {".safetensors"}


@pytest.mark.integration
@pytest.mark.parametrize("name", ["tag", "qa", "mlm", "sft", "reward"])
def test_pooling_changes_no_score_of_a_model_that_learns_nothing(model, tmp_path, name):
    case = contract.CASES[name]
    rows, keys = case.rows(9, 0), ("train={steps: 1, learning_rate: 0}", *case.keys(tmp_path))
    run = tiny.train(model(case.kind), rows, *keys, "eval.folds=3")
    whole = tiny.train(model(case.kind), rows, *keys, "data.eval=train.jsonl").summary
    expected = {k: v for k, v in whole.items() if k.startswith(("eval/", "before/eval/"))}
    assert {key: run.summary[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.integration
def test_rows_that_an_earlier_run_trained_on_are_not_scored(model):
    rows = tiny.labelled(24)
    first = tiny.train(model("bert"), rows[:12], "train.steps=1")
    keys = ("train.steps=1", "eval.folds=2", "eval.repeats=leave_out")
    summary = tiny.train(first.path, rows, *keys).summary
    assert summary["verdict/rows"] == summary["verdict/repeats_left_out"] == 12
    with pytest.raises(Refused, match="a fold has no row to score"):
        tiny.train(first.path, rows[:12], *keys)


@pytest.mark.parametrize(
    ("kind", "rows", "key", "message"),
    [
        ("bert", tiny.labelled(9), "data.holdout=3", "combined with data.holdout.*holdout=null"),
        ("bert", tiny.labelled(9), "data.eval=train.jsonl", "combined with data.eval"),
        ("bert", tiny.labelled(9), "eval.patience=2", "combined with eval.patience"),
        ("bert", tiny.labelled(3) * 3, "train.steps=1", "only 3 different inputs"),
        ("bert", contract.CASES["embed"].rows(9, 0), "task=embed", "compares rows"),
        ("llama", tiny.exchanges(9), "eval.metric=chrf", "generated answers"),
        ("llama", contract.CASES["dpo"].rows(9, 0), "task=dpo", "reference model"),
    ],
)
def test_what_cant_be_cross_validated_is_refused_with_the_reason(model, kind, rows, key, message):
    with pytest.raises(Refused, match=message):
        tiny.train(model(kind), rows, "eval.folds=4", key)
    assert not list(Path().glob("runs/*/job.yaml"))


@pytest.mark.integration
def test_plan_counts_the_folds_steps(model):
    source = f"data.train={tiny.write('train.jsonl', tiny.labelled(48))}"
    shown = manual.run("plan", f"model={model('bert')}", source, BRIEF, "eval.folds=3").stdout
    assert "3 more models, with 12 steps in all" in shown and "48 train, 48 eval" in shown
