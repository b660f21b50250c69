"""`data.out_of_scope`, from the rows of a job to `predict`, `eval`, `compare` and `audit`."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from sklearn import metrics

import tiny
import tunewell

KEY = "data.out_of_scope=oos"
NAMES = sorted(tiny.TOPICS)


def outside(count, seed=0):
    return tiny.labelled(count, seed, {"oos": tiny.FILLERS})


def test_one_file_fits_a_threshold_that_every_command_uses(model):
    test = outside(10, 1) + tiny.labelled(30, 1)
    keys = KEY, "data.holdout=15", f"data.test={tiny.write('test.jsonl', test)}"
    keys += "train.fit_head=true", "train.steps=4", "eval.calibrate=true"
    run = tiny.train(model("bert"), outside(12) + tiny.labelled(75), *keys)
    summary = run.summary
    counts = [summary[f"rows/{name}"] for name in ("train", "eval", "eval_out_of_scope", "skipped")]
    assert counts == [60, 27, 12, 0] and summary["verdict/rows"] == 30
    assert "baseline/tfidf" in summary and "baseline/frozen" in summary
    assert "of 10 out-of-scope rows" in summary["verdict/findings"][0]

    plain = transformers.pipeline("text-classification", str(run.path / "model"), device="cpu")
    answers = plain([row["text"] for row in test], function_to_apply="none")
    logits = np.array([answer["score"] for answer in answers])
    assert plain.model.config.least_logit == summary["least_logit"]
    is_kept = logits >= summary["least_logit"]
    assert 0 < is_kept.sum() < len(test)
    labels = [answer["label"] for answer in answers]
    predicted = tunewell.predict(run, test)
    assert [each["label"] for each in predicted] == np.where(is_kept, labels, None).tolist()
    assert [each["logit"] for each in predicted] == pytest.approx(logits, abs=1e-4)
    assert tunewell.eval(run, test, "eval.threshold=0.01")["out_of_scope_rejected"] == 0
    expected = {
        "accuracy": metrics.accuracy_score([row["label"] for row in test[10:]], labels[10:]),
        "out_of_scope_auroc": metrics.roc_auc_score(np.arange(40) >= 10, logits),
        "out_of_scope_rejected": 1 - is_kept[:10].mean(),
        "in_scope_kept": is_kept[10:].mean(),
    }
    scores = tunewell.eval(run, "test.jsonl")
    assert (scores["rows"], scores["out_of_scope_rows"]) == (30, 10)
    for name, value in expected.items():
        assert scores[name] == pytest.approx(value) == summary[f"test/{name}"]
    errors = map(json.loads, (run.path / "errors.jsonl").read_text().splitlines())
    missed = [row["line"] for row in errors if (row["split"], row["label"]) == ("test", "oos")]
    assert sorted(missed) == (np.flatnonzero(is_kept[:10]) + 1).tolist()

    assert "out_of_scope_auroc" not in tunewell.eval(run, test[10:])
    assert tunewell.eval(run, test[:10])["out_of_scope_rejected"] == (~is_kept[:10]).mean()
    assert tunewell.compare(run, run)["rows"] == 30
    assert tunewell.compare(run, run, None, "eval.metric=out_of_scope_rejected")["rows"] == 10
    with_new_class = tunewell.compare(run, run, [*test, {"text": "teal", "label": "new"}])
    assert with_new_class["scores"][0] == pytest.approx(expected["accuracy"] * 30 / 31)
    assert tunewell.audit(run)["rows"] == 75


def test_training_on_keeps_the_threshold_and_the_gate_notices_its_loss(model, caplog):
    rows = tiny.labelled(30)
    tiny.write("test.jsonl", outside(40, 1) + tiny.labelled(12, 1))
    keys = KEY, "data.test=test.jsonl", "train={steps: 1, learning_rate: 0}"
    first = tiny.train(model("bert"), rows, *keys, "train.fit_head=true", "data.eval=test.jsonl")
    further = tiny.train(first.path, rows, *keys)
    assert "keeps that threshold" in caplog.text
    for key in ("least_logit", "test/out_of_scope_rejected"):
        assert further.summary[key] == first.summary[key]
    assert tunewell.compare(first, further, fail_if_worse=True)["passed"]

    refitted = tiny.train(first.path, rows, *keys, "train.fit_head=true")
    assert "will reject nothing" in caplog.text and "least_logit" not in refitted.summary
    for data in (None, "test.jsonl"):
        with pytest.raises(tunewell.GateFailed, match="worse than A at rejecting"):
            tunewell.compare(first, refitted, data, fail_if_worse=True)


def test_a_model_without_a_threshold_is_measured_and_says_that_it_rejects_nothing(
    model, caplog, monkeypatch
):
    monkeypatch.setattr("tunewell.tasks.classify.calibration.fit_abstention", lambda *_: 0.0)
    rows = tiny.labelled(30)
    keys = "data.eval=train.jsonl", "train.fit_head=true", "train.steps=1"
    run = tiny.train(model("bert"), rows, "eval.threshold=auto", *keys)
    assert any("auto rejects nothing" in line for line in run.summary["verdict/findings"])
    caplog.clear()
    rows += outside(9)
    scores = tunewell.eval(run, rows, KEY, "eval.threshold=auto")
    assert (scores["out_of_scope_rejected"], scores["in_scope_kept"]) == (0, 1)
    assert "auto rejects nothing" in caplog.text and "would do best" in caplog.text
    with pytest.raises(tunewell.Refused, match=r"no row has the label 'ooss'\. Did you mean oos"):
        tunewell.eval(run, rows, "data.out_of_scope=ooss")
    with pytest.raises(tunewell.Refused, match="has learned 'low' as one of its classes"):
        tunewell.eval(run, rows, "data.out_of_scope=low")


def test_folds_score_every_out_of_scope_row_and_train_on_none(model):
    rows = [row | {"source": "chat"} for row in outside(10) + tiny.labelled(60)]
    keys = KEY, "eval.folds=2", "eval.slices=[source]", "train.fit_head=true", "train.steps=1"
    run = tiny.train(model("bert"), rows, *keys)
    summary = run.summary
    counts = [summary[f"rows/{name}"] for name in ("train", "eval", "eval_out_of_scope", "skipped")]
    assert counts == [60, 70, 10, 0] and "verdict/repeats_left_out" not in summary
    assert summary["verdict/rows"] == summary["slices"][0]["rows"] == 60
    assert "least_logit" in summary and "baseline/tfidf" in summary
    assert tunewell.audit(run)["rows"] == 60


@pytest.mark.parametrize("key", ["data.holdout=0", "data.eval=eval.jsonl"])
def test_training_rows_that_no_holdout_takes_are_listed_as_skipped(model, caplog, key):
    tiny.write("eval.jsonl", tiny.labelled(6, 1))
    ready = tiny.prepared(model("bert"), tiny.labelled(9) + outside(2), KEY, key)
    assert len(ready.splits["train"]) == 9 and ready.job.eval.threshold is None
    assert [row["line"] for row in ready.skipped] == [10, 11]
    assert "out-of-scope rows are never trained on" in caplog.text


def test_an_out_of_scope_text_that_is_also_trained_on_is_not_scored(model):
    rows = tiny.labelled(30)
    rows += [row | {"label": "oos"} for row in rows]
    ready = tiny.prepared(model("bert"), rows, KEY, "data.holdout=6", "eval.repeats=leave_out")
    assert ready.facts["rows"]["eval_out_of_scope"] == 6 and ready.division.repeats["eval"] == 24


def test_a_source_of_only_out_of_scope_rows_and_numbered_labels(model):
    names = ["high", "oos", "low", "mid"]
    for file, rows in [("a.jsonl", outside(5)), ("b.jsonl", tiny.labelled(30))]:
        tiny.write(file, [row | {"label": names.index(row["label"])} for row in rows])
    keys = KEY, f"data.labels={json.dumps(names)}", "data.holdout=6", "train.steps=1"
    run = tiny.train(model("bert"), "[a.jsonl, b.jsonl]", *keys)
    config = json.loads(Path(run.path, "model", "config.json").read_text())
    assert list(config["id2label"].values()) == NAMES
    assert run.summary["rows/eval_out_of_scope"] == 5


@pytest.mark.parametrize(
    ("rows", "key", "message"),
    [
        (tiny.labelled(9), "data.out_of_scope=oss", r"label 'oss'\. Did you mean oos\?"),
        (tiny.labelled(9), KEY, "every usable test row is out of scope"),
        (tiny.tagged(9), KEY, "data.out_of_scope has no use with data.label_type=multiple"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(model, rows, key, message):
    column = list(rows[0])[1]
    tiny.write("test.jsonl", [{"text": "teal", column: "oos"}])
    with pytest.raises(tunewell.Refused, match=message):
        tiny.prepared(model("bert"), rows, key, "data.test=test.jsonl")
