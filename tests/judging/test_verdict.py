import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy import optimize, stats
from sklearn.dummy import DummyClassifier
from sklearn.metrics import f1_score, log_loss

import manual
import tiny
import tunewell
from interruptions import stop_after

LEARNS = "train={steps: 30, batch_size: 16, learning_rate: 0.005}"


def findings(run):
    return " ".join(run.summary["verdict/findings"])


def noisy(count, seed):
    rows = tiny.labelled(count, seed)
    return [row | {"label": "low"} if index % 7 == 1 else row for index, row in enumerate(rows)]


def test_the_last_lines_give_the_score_its_interval_the_baseline_and_the_rows(model):
    rows, test = noisy(90, 0), noisy(200, 1)
    run = tiny.train(
        model("bert"),
        rows,
        LEARNS,
        "data.holdout=15",
        f"data.test={tiny.write('test.jsonl', test)}",
    )
    accuracy, labels = run.summary["test/accuracy"], [row["label"] for row in test]
    low, high = stats.binomtest(round(200 * accuracy), 200).proportion_ci(method="wilson")
    baseline = DummyClassifier().fit(rows, [row["label"] for row in rows]).score(test, labels)
    score = f"accuracy {accuracy:.4f} (95% interval {low:.4f} to {high:.4f}) on 200 test rows of test.jsonl."
    ending = (run.path / "log.txt").read_text().partition("Done:")[2]
    assert score in ending and f"Always answering 'low' gets {baseline:.4f}." in ending
    assert "baseline" not in findings(run) and "too small" not in findings(run)
    page = (run.path / "report.html").read_text()
    assert page.index(score) < page.index("<svg")

    errors = [json.loads(line) for line in (run.path / "errors.jsonl").read_text().splitlines()]
    errors = [row for row in errors if row["split"] == "test"]
    assert len(errors) == round(200 * (1 - accuracy)) > 20
    assert all(row["text"] == test[row["line"] - 1]["text"] for row in errors)
    manual.run("eval", run.path, "test.jsonl", "--errors", "errors.csv")
    written = list(csv.DictReader(Path("errors.csv").read_text("utf-8-sig").splitlines()))
    assert {int(row["line"]) for row in written} == {row["line"] for row in errors}


def test_errors_are_in_the_users_own_text(model):
    rows = [
        row | {"text": f"  Ünïcode \U0001f600  {row['text']}" + " long" * 40}
        for row in tiny.labelled(12)
    ]
    run = tiny.train(model("bert"), rows, "train.steps=1", "data.holdout=6", "data.max_length=8")
    errors = json.loads((run.path / "evaluation.json").read_text())["confident_errors"]
    assert errors and all(
        e["text"] == rows[int(e["where"].split()[-1]) - 1]["text"] for e in errors
    )


@pytest.mark.parametrize(
    ("kind", "rows", "keys", "expected"),
    [
        ("bert", tiny.labelled(60), ["train={steps: 1, learning_rate: 0}"], "no better than the baseline"),
        ("bert", tiny.labelled(60), [LEARNS, "data.holdout=6"], "too small to tell much. Raise data.holdout"),
        ("llama", tiny.exchanges(200), ["train={steps: 8, learning_rate: 0.003, schedule: constant}", "eval.every=4"], "still improving when it ended. Try more train.epochs"),
        ("llama", tiny.exchanges(38), ["train={steps: 60, learning_rate: 0.02}", "eval.every=10"], "It overfits"),
        ("bert", [row | {"labels": row["labels"][:1] * (n % 5 == 0)} for n, row in enumerate(tiny.tagged(90))], ["train.steps=1", "eval.threshold=0.9", "data.label_type=multiple"], "predicts no label at all. Try eval.threshold=auto"),
    ],
)  # fmt: skip
def test_what_is_plainly_wrong_is_named_with_a_key(model, kind, rows, keys, expected):
    run = tiny.train(model(kind), rows, "data.holdout=30", *keys)
    assert expected in findings(run) and expected in (run.path / "log.txt").read_text()


def test_a_language_model_stands_beside_its_untuned_self(model):
    rows = tiny.exchanges(20)
    run = tiny.train(model("llama"), rows, "train.steps=2", "data.eval=train.jsonl")
    untuned = tunewell.eval(model("llama"), rows, "compute.precision=fp32")["loss"]
    assert run.summary["verdict/untuned"] == pytest.approx(untuned, rel=1e-5)


def test_an_embedder_lists_the_queries_that_failed(model):
    rows = tiny.pairs(12)
    run = tiny.train(model("bert"), rows, "train.steps=1", "data.eval=train.jsonl")
    queries, passages = (
        torch.nn.functional.normalize(
            torch.tensor([r["embedding"] for r in tunewell.predict(run, rows, side=side)])
        )
        for side in ("query", "passage")
    )
    first = (queries @ passages.T).argmax(1).tolist()
    expected = {
        (rows[n]["anchor"], rows[found]["positive"]) for n, found in enumerate(first) if found != n
    }
    failed = tunewell.eval(run, rows, details=True)["failed_queries"]
    assert expected and {(row["text"], row["predicted"]) for row in failed} == expected


def plain_probabilities(folder, rows):
    plain = transformers.pipeline("text-classification", folder, top_k=None)
    results = plain([row["text"] for row in rows])
    return np.array(
        [[each["score"] for each in sorted(r, key=lambda e: e["label"])] for r in results]
    )


@pytest.mark.parametrize("lora", [[], ["lora.rank=4"]], ids=["full", "lora"])
@pytest.mark.integration
def test_the_temperature_is_the_best_for_the_evaluation_rows_and_lies_in_the_head(model, lora):
    held_out = noisy(60, 1)
    job = (
        model("bert"),
        tiny.labelled(60),
        LEARNS,
        f"data.eval={tiny.write('eval.jsonl', held_out)}",
        *lora,
    )
    raw = tiny.train(*job)
    run = tiny.train(
        *job, "eval.calibrate=true", f"data.test={tiny.write('test.jsonl', tiny.labelled(30, 2))}"
    )
    folders = [(tunewell.merge(each) if lora else each).path / "model" for each in (raw, run)]
    before, after = (plain_probabilities(folder, held_out) for folder in folders)
    labels = [row["label"] for row in held_out]

    def loss(temperature):
        return log_loss(labels, torch.tensor(np.log(before) / temperature).softmax(1).numpy())

    best = optimize.minimize_scalar(loss, bounds=(0.05, 20))
    assert (
        run.summary["temperature"] == pytest.approx(best.x, rel=1e-2) != pytest.approx(1, rel=0.02)
    )
    assert log_loss(labels, after / after.sum(1, keepdims=True)) == pytest.approx(
        best.fun, rel=1e-3
    )
    assert run.summary["eval/loss"] == pytest.approx(best.fun, rel=1e-3)
    assert [r["confidence"] for r in tunewell.predict(run, held_out)] == pytest.approx(
        after.max(1), abs=1e-4
    )
    assert tunewell.eval(run, "test.jsonl")["loss"] == pytest.approx(
        run.summary["test/loss"], rel=1e-4
    )


def test_a_threshold_for_one_label_abstains(model):
    rows = noisy(60, 0)
    run = tiny.train(model("bert"), rows, LEARNS, "data.eval=train.jsonl")
    always = tunewell.predict(run, rows)
    threshold = float(np.mean(sorted(result["confidence"] for result in always)[19:21]))
    results = tunewell.predict(run, rows, f"eval.threshold={threshold}")
    assert results == [r | {"label": None} if r["confidence"] < threshold else r for r in always]
    answered = [
        r["label"] == row["label"] for r, row in zip(results, rows, strict=True) if r["label"]
    ]
    scores = tunewell.eval(run, rows, f"eval.threshold={threshold}")
    assert (scores["coverage"], scores["accuracy_when_answering"]) == pytest.approx(
        (2 / 3, np.mean(answered))
    )
    assert "accuracy by coverage" in (run.path / "report.html").read_text()


@pytest.mark.parametrize("lora", [[], ["lora.rank=4"]], ids=["full", "lora"])
def test_thresholds_are_chosen_on_the_evaluation_rows_alone_and_saved(model, lora):
    held_out, test = tiny.tagged(60, 1), tiny.tagged(30, 2)
    job = (
        model("bert"),
        tiny.tagged(60),
        "train={steps: 6, learning_rate: 0.003}",
        "eval.every=2",
        *lora,
    )
    job += (f"data.eval={tiny.write('eval.jsonl', held_out)}",)
    run = tiny.train(*job, f"data.test={tiny.write('test.jsonl', test)}")
    with pytest.raises(tunewell.Interrupted):
        tiny.train(*job, "name=stopped", train={"callbacks": [stop_after(6)]})
    assert tunewell.resume("stopped").summary["thresholds"] == run.summary["thresholds"]

    whole = tunewell.merge(run) if lora else run
    thresholds = transformers.AutoConfig.from_pretrained(whole.path / "model").thresholds
    names = sorted(thresholds)

    def score(rows, bars):
        true = [[name in row["labels"] for name in names] for row in rows]
        return f1_score(
            true, plain_probabilities(whole.path / "model", rows) >= bars, average="macro"
        )

    chosen = [thresholds[name] for name in names]
    assert run.summary["eval/macro_f1"] == pytest.approx(score(held_out, chosen))
    assert run.summary["eval/macro_f1"] >= max(score(held_out, bar) for bar in (0.3, 0.5, 0.7))
    assert run.summary["test/macro_f1"] == pytest.approx(score(test, chosen))
    assert tunewell.eval(whole, test)["macro_f1"] == pytest.approx(score(test, chosen))


@pytest.mark.parametrize("key", ["eval.threshold=auto", "eval.calibrate=true"])
def test_nothing_is_fitted_without_evaluation_rows(model, key):
    with pytest.raises(tunewell.Refused, match="needs rows to evaluate"):
        tiny.train(model("bert"), tiny.labelled(9), key, "data.test=train.jsonl")
