import json

import pytest

import manual
import tiny
import tunewell

LEARNS = "train={steps: 30, batch_size: 16, learning_rate: 0.005}"


def test_two_runs_are_compared_on_the_same_rows_with_or_without_their_models(model):
    test = tiny.labelled(90, 1)
    job = tiny.labelled(60), f"data.test={tiny.write('test.jsonl', test)}"
    weak = tiny.train(model("bert"), *job, "train.steps=1", "name=weak")
    strong = tiny.train(model("distilbert"), *job, LEARNS, "name=strong")
    result = json.loads(manual.run("compare", "weak", "strong", "--json").stdout)
    a, b = (
        [
            r["label"] == row["label"]
            for r, row in zip(tunewell.predict(run, test), test, strict=True)
        ]
        for run in (weak, strong)
    )
    assert (result["metric"], result["winner"]) == ("accuracy", "strong")
    assert result["difference"] == pytest.approx((sum(b) - sum(a)) / 90)
    assert 0 < result["interval"][0] < result["difference"] < result["interval"][1]
    assert result["rows_better"] == sum(y and not x for x, y in zip(a, b, strict=True))
    assert result["rows_worse"] == sum(x and not y for x, y in zip(a, b, strict=True))
    assert result["keys"]["train.steps"] == ["1", "30"] and "name" not in result["keys"]
    assert result["classes"] and all(
        row["b"] == row["label"] != row["a"] for row in result["better"]
    )

    anew = tunewell.compare(weak, strong, test[::-1])
    assert (anew["difference"], anew["interval"]) == (result["difference"], result["interval"])
    assert tunewell.compare(strong, weak, "eval.metric=loss")["winner"] == "strong"
    assert "strong is better." in manual.run("compare", "weak", "strong").stdout
    page = tunewell.report(weak, strong).read_text()
    assert (
        all(line in page for line in result["conclusion"]) and result["better"][0]["text"] in page
    )


def test_noise_is_called_noise(model):
    job = model("llama"), tiny.exchanges(30), "train.steps=2", "data.holdout=10"
    first, second = tiny.train(*job), tiny.train(*job)
    result = tunewell.compare(first, second)
    assert (result["difference"], result["winner"]) == (0, None) and "noise" in result[
        "conclusion"
    ][2]


def test_runs_without_common_rows_need_data(model):
    first = tiny.train(model("bert"), tiny.labelled(30), "train.steps=1", "data.holdout=6")
    second = tiny.train(model("bert"), tiny.labelled(30, 5), "train.steps=1", "data.holdout=6")
    with pytest.raises(tunewell.Refused, match=r"different rows\. Name a file"):
        tunewell.compare(first, second)
    assert "compared row by row" in tunewell.report(first, second).read_text()
    result = tunewell.compare(first, second, "train.jsonl")
    assert (result["rows"], result["trained_on"]) == (6, 24)
