import json
import re
from html.parser import HTMLParser

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tiny
import tunewell
from tunewell import errors
from tunewell.tracking.report import charts

HOSTILE = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_run_leaves_a_page_in_which_its_text_stays_text_and_two_are_compared(model):
    rows = [row | {"label": row["label"] + HOSTILE} for row in tiny.labelled(30)]
    runs = [
        tiny.train(
            model("bert"), rows, "data.holdout=6", f"train.steps={steps}", name=f"<i>{steps}"
        )
        for steps in (3, 5)
    ]
    page = Page(runs[0].path / "report.html")
    assert not {"script", "i", "link", "img"} & {tag for tag, _ in page.tags}
    assert {"<i>3", f"low{HOSTILE}", "eval/accuracy", "tokens a second", "Confusions"} <= set(
        page.texts
    )
    assert "succeeded, step 3 of 3" in page.texts
    both = Page(tunewell.report(*runs))
    losses = [a["points"].split() for tag, a in both.tags if tag == "polyline"][:2]
    for run, points in zip(runs, losses, strict=True):
        heights = [-float(point.split(",")[1]) for point in points]
        assert heights.index(max(heights)) == tiny.steps(run).index(max(tiny.steps(run)))
    assert [len(points) for points in losses] == [3, 5]


@pytest.mark.parametrize("kind", ["single", "multiple", "number"])
def test_the_most_confident_errors_are_those_of_the_plain_model(model, kind):
    rows = tiny.tagged(40) if kind == "multiple" else tiny.labelled(40)
    if kind == "number":
        rows = [{"text": row["text"], "score": index / 7} for index, row in enumerate(rows)]
    run = tiny.train(
        model("bert"),
        rows,
        "train.steps=1",
        "data.eval=train.jsonl",
        *["eval.threshold=0.5"] * (kind == "multiple"),
    )
    plain, expected = (
        transformers.pipeline("text-classification", run.path / "model", top_k=None),
        {},
    )
    for line, row in enumerate(rows, 1):
        (found,) = plain([row["text"]], function_to_apply="none" if kind == "number" else None)
        if kind == "number":
            expected[line] = abs(found[0]["score"] - row["score"])
        elif kind == "single":
            expected[line] = found[0]["score"] * (found[0]["label"] != row["label"])
        else:
            off = max(abs(each["score"] - (each["label"] in row["labels"])) for each in found)
            expected[line] = off * (off > 0.5)
    listed = json.loads((run.path / "evaluation.json").read_text())["confident_errors"]
    confidence = [row.get("confidence", row.get("error")) for row in listed]
    assert confidence == pytest.approx(sorted(filter(None, expected.values()))[::-1][:20], abs=1e-4)
    for row, value in zip(listed, confidence, strict=True):
        line = int(row["where"].split()[-1])
        assert row["text"] == rows[line - 1]["text"] and value == pytest.approx(
            expected[line], abs=1e-4
        )


def test_answers_before_tuning_are_the_base_models(model):
    rows = tiny.exchanges(4)
    run = tiny.train(
        model("llama"), rows, "data.eval=train.jsonl", "eval.samples=4", "train.learning_rate=0.01"
    )
    base = tunewell.eval(
        model("llama"), "train.jsonl", "eval.samples=4", "compute.precision=fp32", details=True
    )
    assert run.summary["before/eval/loss"] == pytest.approx(base["loss"], rel=1e-5)
    assert json.loads((run.path / "before.json").read_text())["samples"] == base["samples"]
    assert {"Before and after", "Sample answers"} <= set(Page(run.path / "report.html").texts)


@given(st.lists(st.floats(-1e30, 1e30).map(lambda y: round(y, 12)), min_size=1, max_size=900))
def test_any_curve_lies_within_its_picture(values):
    chart = charts.chart("loss", [list(enumerate(values, 1))])
    assert len(chart.lines[0]) <= charts.MAX_POINTS and 2 <= len(chart.y_ticks) <= 8
    assert all(0 <= x <= charts.WIDTH and 0 <= y <= charts.HEIGHT for x, y in chart.lines[0])


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_a_trackers_missing_extra_is_named_before_training(model, monkeypatch, name):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(tunewell.Refused, match=re.escape(f"pip install '{name}>=")):
        tiny.train(model("bert"), tiny.labelled(6), f"track.{name}=true")
    assert not tunewell.list()
