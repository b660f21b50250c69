"""A user's function as eval.metric."""

import json
from pathlib import Path

import pytest
from sklearn.metrics import f1_score

import tiny
import tunewell
from tunewell import Failed, Refused
from tunewell.metrics.evaluation import Evaluation
from tunewell.tasks.metric_choice import Metric

SHORT = "train={steps: 4, batch_size: 4, learning_rate: 0.01}", "eval.every=1", "data.holdout=6"
SCORE = """
from sklearn.metrics import f1_score

def score(predictions, references):
    return f1_score(references, predictions, average="macro")
"""


def test_a_files_function_is_reported_under_its_name_and_by_eval_with_consent(model):
    Path("mine.py").write_text(SCORE)
    rows = tiny.labelled(30)
    run = tiny.train(model("bert"), rows, *SHORT, "eval.metric=mine.py:score")
    assert tiny.steps(run, "eval/score") == pytest.approx(tiny.steps(run, "eval/macro_f1"))
    assert run.summary["eval/score"] == max(tiny.steps(run, "eval/score"))
    predicted = [result["label"] for result in tunewell.predict(run, rows)]
    expected = f1_score([row["label"] for row in rows], predicted, average="macro")
    assert "score" not in tunewell.eval(run, rows)
    for way in ("trust_remote_code=true", "eval.metric=mine.py:score"):
        assert tunewell.eval(run, rows, way)["score"] == pytest.approx(expected)


def test_higher_is_better(model):
    scores = [0.2, 0.9, 0.1, 0.3]
    run = tiny.train(
        model("bert"), tiny.labelled(30), *SHORT, eval={"metric": lambda *_: scores.pop(0)}
    )
    assert (run.summary["best_step"], run.summary["eval/lambda"]) == (2, 0.9)


def test_every_entry_of_a_dict_is_logged_and_the_first_picks_the_best_model(model):
    def scores(predictions, references):
        right = sum(p == r for p, r in zip(predictions, references, strict=True)) / len(references)
        return {"wrong": 1 - right, "accuracy": 100 * right, "loss": 7}

    run = tiny.train(model("bert"), tiny.labelled(30), *SHORT, eval={"metric": scores})
    accuracy, summary = tiny.steps(run, "eval/accuracy"), run.summary
    assert tiny.steps(run, "eval/scores/accuracy") == pytest.approx([100 * a for a in accuracy])
    assert tiny.steps(run, "eval/scores") == tiny.steps(run, "eval/scores/wrong")
    assert summary["verdict/score"] == summary["eval/scores"] == pytest.approx(1 - min(accuracy))
    assert summary["eval/scores/loss"] == 7 != summary["eval/loss"]
    low, high = summary["verdict/interval"]
    assert low <= summary["verdict/score"] <= high


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"b": 1, "a": 1}, "returned 'b' first, and earlier 'a'"),
        ({"a": 1, "b": [1, 2]}, r"returned \[1, 2\] as 'b', not a finite number"),
    ],
)
def test_a_faulty_dict_is_named(second, message):
    results = [{"a": 1, "b": 2}, second]
    metric = Metric("mine", True, lambda *_: results.pop(0))
    assert metric.compute_all(Evaluation({})) == {"mine": 1, "mine/a": 1, "mine/b": 2}
    with pytest.raises(Failed, match=message):
        metric.compute_all(Evaluation({}))


def scored_pairs(count):
    return [row | {"score": number % 5} for number, row in enumerate(tiny.pairs(count))]


@pytest.mark.parametrize(
    ("kind", "rows", "column", "predicted"),
    [
        ("bert", tiny.tagged, "labels", list),
        ("bert", lambda n: [r | {"label": 0.1 * i} for i, r in enumerate(tiny.labelled(n))], "label", float),
        ("bert", scored_pairs, "score", float),
        ("llama", tiny.exchanges, "completion", str),
    ],
)  # fmt: skip
def test_what_the_function_is_given(model, kind, rows, column, predicted):
    def spy(predictions, references):
        calls.append((predictions, references))
        return 0.5

    calls, held_out = [], rows(12)[:3]
    keys = "train.steps=1", f"data.eval={tiny.write('eval.jsonl', held_out)}"
    run = tiny.train(model(kind), rows(12), *keys, eval={"metric": spy})
    predictions, references = calls[-1]
    assert [type(prediction) for prediction in predictions] == [predicted] * 3
    for reference, row in zip(references, held_out, strict=True):
        if predicted is list:
            assert sorted(reference) == sorted(row[column])
        else:
            assert reference == pytest.approx(
                row[column].strip() if predicted is str else row[column]
            )
    if predicted is str:
        samples = json.loads((run.path / "evaluation.json").read_text())["samples"]
        assert predictions == [sample["text"] for sample in samples]


@pytest.mark.parametrize(
    ("kind", "rows", "metric", "error", "message"),
    [
        ("bert", tiny.labelled, lambda one: 0, Refused, "Give it those two arguments"),
        ("bert", tiny.labelled, lambda *_: 1 / 0, Failed, r"lambda failed \(ZeroDivisionError"),
        ("bert", tiny.labelled, lambda *_: None, Failed, "returned .*, not a finite number"),
        ("bert", tiny.labelled, lambda *_: float("nan"), Failed, "not a finite number"),
        ("bert", tiny.labelled, lambda *_: {}, Failed, "a dict needs entries with names"),
        ("bert", tiny.pairs, lambda *_: 0, Refused, "judges cosines against data.columns.score"),
        ("llama", tiny.preferences, lambda *_: 0, Refused, "makes no prediction for each row"),
    ],
)
def test_a_function_that_cannot_judge_is_named(model, kind, rows, metric, error, message):
    with pytest.raises(error, match=message):
        tiny.train(model(kind), rows(20), *SHORT, eval={"metric": metric})
