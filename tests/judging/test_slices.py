"""Scores for the values of a column, and the user's other columns beside mistakes."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

import contract
import manual
import tiny
import tunewell
from tunewell import Refused
from tunewell.judging import slices
from tunewell.metrics import standard
from tunewell.runs.folder import RunFolder
from tunewell.tasks.metric_choice import Metric
from tunewell.tracking import public
from tunewell.tracking.report import page

LEARNS = "train={steps: 20, batch_size: 16, learning_rate: 0.005}"


def measured(monkeypatch, cells, true, predicted, metric="accuracy"):
    monkeypatch.setattr(slices.originals, "columns_of", lambda *_: [{"c": c} for c in cells])
    monkeypatch.setattr(slices.verdict, "observations_of", lambda *_: np.arange(len(cells)))
    evaluation = standard.single_label(true, predicted, list("abcdefgh"))
    return slices.measure(Metric(metric, True), None, evaluation, ["c"])


def test_a_weak_slice_is_named_everywhere_but_in_what_trackers_get(model):
    test = [
        row | {"id": n, "city": ["<b>Oslo", "Rome", " "][n // 20], "split": "x"}
        for n, row in enumerate(tiny.labelled(60, 1))
    ]
    for row in test[:20]:
        row["label"] = "mid" if row["label"] == "low" else "low"
    keys = (LEARNS, f"data.test={tiny.write('test.jsonl', test)}", "eval.slices=[City, label]")
    run = tiny.train(model("bert"), tiny.labelled(48), *keys)
    found = run.summary["slices"]
    predicted = [each["label"] for each in tunewell.predict(run, test)]
    for each in found:
        column = each["column"].lower()
        own = [
            n for n, row in enumerate(test) if (row[column].strip() or "(blank)") == each["value"]
        ]
        expected = accuracy_score([test[n]["label"] for n in own], [predicted[n] for n in own])
        assert (each["rows"], each["score"]) == (len(own), expected)
        assert each["interval"][0] <= expected <= each["interval"][1]
    assert len(found) == 6 and found[0]["value"] == "<b>Oslo" and found[0]["is_worse"]
    assert any("City '<b>Oslo'" in finding for finding in run.summary["verdict/findings"])
    report = (run.path / "report.html").read_text()
    assert "Slices by City" in report and "<b>Oslo" not in report
    shared = page.render_to_share(RunFolder(run.path), "succeeded", with_rows=False)
    assert "Oslo" not in shared + json.dumps(public.summary(run.summary))

    words = ("eval", run.path, "test.jsonl")
    asked = manual.run(*words, "eval.slices=[label]", "--json", "--errors", "errors.csv")
    assert json.loads(asked.stdout)["slices"][0]["column"] == "label"
    assert "By City, the weakest first" in manual.run(*words).stdout
    assert "slices" in tunewell.eval(run, tiny.labelled(6, 2), details=True)
    own_mistakes = list(map(json.loads, (run.path / "errors.jsonl").read_text().splitlines()))
    written = list(csv.DictReader(Path("errors.csv").read_text("utf-8-sig").splitlines()))
    for row in own_mistakes + written:
        source = test[int(row["line"]) - 1]
        assert (int(row["id"]), row["city"], row["input_split"]) == (
            source["id"],
            source["city"],
            "x",
        )
    with pytest.raises(Refused, match=r"test.jsonl has no column 'town' for eval.slices"):
        tunewell.eval(run, "test.jsonl", "eval.slices=[town]")


def test_slices_that_differ_by_chance_are_rarely_called_worse(monkeypatch):
    rng, true, alarms = np.random.default_rng(0), np.zeros(400, int), 0
    for _ in range(100):
        found = measured(
            monkeypatch, rng.integers(30, size=400).tolist(), true, rng.binomial(1, 0.15, 400)
        )
        alarms += any(each["is_worse"] for each in found)
    assert alarms <= 8


def test_a_slice_with_one_class_is_not_worse_for_its_macro_f1_alone(monkeypatch):
    true = np.repeat(np.arange(4), 100)
    predicted = np.where(np.arange(400) % 100 < 6, (true + 1 + np.arange(400) % 3) % 4, true)
    for each in measured(monkeypatch, (true == 0).tolist(), true, predicted, "macro_f1"):
        own = (true == 0) == (each["value"] == "true")
        assert each["score"] == pytest.approx(f1_score(true[own], predicted[own], average="macro"))
        assert not each["is_worse"]


def test_rare_values_share_a_slice_and_a_list_counts_for_each_item(monkeypatch):
    cells = [["a", "b"]] * 6 + [None] * 5 + list(range(3000))
    true = np.zeros(len(cells), int)
    found = {each["value"]: each["rows"] for each in measured(monkeypatch, cells, true, true)}
    assert found == {"a": 6, "b": 6, "(blank)": 5, "(other values)": 3000}


@pytest.mark.parametrize(
    ("names", "sliced", "roles"),
    [
        (("text", "category"), "[category]", {"text": ["text"], "label": ["category"]}),
        (("text", "intent", "category"), "[category]", {"text": ["text"], "label": ["intent"]}),
        (("text", "label", "aspect"), "[label, aspect]", {"text": ["text"], "label": ["label"]}),
        (("mail", "label", "weight"), "[label, weight]", {"text": ["mail"], "label": ["label"]}),
    ],
)
def test_a_column_to_slice_by_is_no_input_and_gets_no_warning(model, names, sliced, roles):
    rows = [
        dict(zip(names, (row["text"], row["label"], "xy"[n % 2]), strict=False))
        for n, row in enumerate(tiny.labelled(12))
    ]
    ready = tiny.prepared(model("bert"), rows, f"eval.slices={sliced}", "data.holdout=3")
    assert ready.task.roles == roles and not ready.facts["unread_columns"]
    assert not any("not read" in warning for warning in ready.facts["warnings"])


def test_slices_that_cant_be_scored_are_refused_before_training(model):
    with pytest.raises(Refused, match=r"no column 'city' for eval.slices"):
        tiny.prepared(model("bert"), tiny.labelled(12), "eval.slices=city", "data.holdout=3")
    with pytest.raises(Refused, match="needs rows to evaluate"):
        tiny.prepared(model("bert"), tiny.labelled(12), "eval.slices=label")
    keys = ("task=embed", "eval.metric=loss", "eval.slices=anchor", "data.holdout=3")
    with pytest.raises(Refused, match="computed on groups of rows"):
        tiny.prepared(model("bert"), contract.CASES["embed"].rows(12, 0), *keys)


@pytest.mark.integration
@pytest.mark.parametrize("name", sorted(set(contract.CASES) - {"counts"}))
def test_every_task_scores_slices(model, tmp_path, name):
    case = contract.CASES[name]
    rows = [row | {"part": "ab"[n % 2], "all": 1} for n, row in enumerate(case.rows(8, 1))]
    keys = ("train.steps=1", f"data.eval={tiny.write('eval.jsonl', rows)}", *case.keys(tmp_path))
    summary = tiny.train(
        model(case.kind), case.rows(8, 0), *keys, "eval.slices=[part, all]"
    ).summary
    *parts, whole = summary["slices"]
    assert whole["score"] == pytest.approx(summary["verdict/score"])
    assert sum(each["rows"] for each in parts) == whole["rows"] == summary["verdict/rows"]
