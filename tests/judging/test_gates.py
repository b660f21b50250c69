"""The gates of eval and compare, and the comparison of runs whose labels differ."""

import json

import pytest
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from typer.testing import CliRunner

import tiny
import tunewell
from tunewell import GateFailed, Refused
from tunewell.cli.commands import app

LEARNS = "train={steps: 20, batch_size: 16, learning_rate: 0.005}"


def command(*words):
    result = CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout), result.stderr


@pytest.mark.parametrize(
    "written", ["accuracy", "accuracy=0.9", "accuracy=>0.9", "accuracy>=90%", "loss<nan", ">1", ""]
)
def test_a_malformed_requirement_is_refused_before_the_model_is_looked_for(written):
    with pytest.raises(Refused, match=r"--require: .* is not a requirement"):
        tunewell.eval("no-such-run", "no-such.csv", require=written)


@pytest.mark.integration
def test_the_gates_after_adding_a_class(model):
    rows, test = tiny.labelled(60), tiny.labelled(45, 1)
    for name, lacks in (("old", "high"), ("new", None)):
        own_test = tiny.write(f"{name}.jsonl", [row for row in test if row["label"] != lacks])
        own = [row for row in rows if row["label"] != lacks]
        tiny.train(model("bert"), own, LEARNS, f"data.test={own_test}", f"name={name}")
    true = [row["label"] for row in test]
    given = [[each["label"] for each in tunewell.predict(run, test)] for run in ("old", "new")]
    accuracy = [accuracy_score(true, each) for each in given]

    kept = tunewell.compare("old", "new", fail_if_worse=True)
    assert kept["scores"] == pytest.approx(accuracy) and kept["passed"]
    assert kept["missing_labels"] == {"a": {"labels": ["high"], "rows": 15}}
    assert "old lacks the label 'high', which makes 15 rows count" in " ".join(kept["conclusion"])
    words = "compare", "new", "old", "new.jsonl", "eval.metric=macro_f1", "--fail-if-worse"
    status, result, message = command(*words)
    assert (status, result["passed"], result["is_worse"]) == (4, False, True)
    assert result["scores"][::-1] == pytest.approx(
        [f1_score(true, g, average="macro") for g in given]
    )
    assert result["missing_labels"] == {"b": {"labels": ["high"], "rows": 15}}
    assert "B, the candidate, is worse" in message
    with pytest.raises(Refused, match="by loss, since one lacks a label"):
        tunewell.compare("old", "new", "eval.metric=loss")
    for data, why in ((test[:4], "fewer than 6 different rows"), (rows, "has trained on the rows")):
        with pytest.raises(GateFailed, match=f"can't be compared, since .*{why}"):
            tunewell.compare("new", "new", data, fail_if_worse=True)

    bounds = "--require", f"accuracy >= {accuracy[1]}", "--require", f"accuracy>{accuracy[1]}"
    status, result, message = command("eval", "new", "new.jsonl", *bounds)
    assert status == 4 and result["accuracy"] == accuracy[1] and "is required" in message
    assert [each["passed"] for each in result["requirements"]] == [True, False]
    assert tunewell.eval("new", test, require="rows<=45")["passed"]
    with pytest.raises(Refused, match=r"has no acuracy\. Did you mean accuracy"):
        tunewell.eval("new", test, require=["acuracy>=0"])


@pytest.mark.integration
def test_multi_label_runs_are_scored_over_the_labels_of_both(model):
    def rows(seed, extra):
        return [
            row | {"label": [row["label"], *[extra] * (number % 2)]}
            for number, row in enumerate(tiny.labelled(24, seed))
        ]

    runs = [tiny.train(model("bert"), rows(0, extra), "train.steps=1") for extra in ("gone", "new")]
    test = rows(1, "new")
    flags = MultiLabelBinarizer(classes=[*tiny.TOPICS, "gone", "new"]).fit_transform
    expected = [
        f1_score(
            flags(row["label"] for row in test),
            flags(each["labels"] for each in tunewell.predict(run, test, "eval.threshold=0.1")),
            average="macro",
            zero_division=0,
        )
        for run in runs
    ]
    result = tunewell.compare(*runs, test, "eval.threshold=0.1")
    assert result["scores"] == pytest.approx(expected) and min(expected) > 0
    assert result["missing_labels"] == {"a": {"labels": ["new"], "rows": 12}}
