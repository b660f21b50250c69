"""`list`, `status` and the pages say which scores are not held out, and how far a run has got."""

import re

import pytest
from typer.testing import CliRunner

import stored
import tiny
import tunewell
from tunewell.cli import views
from tunewell.cli.commands import app
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import SweepRecord
from tunewell.tracking.report import page, sweep_page

ROWS = [{"text": f"day {number}", "label": "ab"[number % 2]} for number in range(20)]


def header_of(run):
    return tunewell.report(run).read_text().partition("</header>")[0]


def train(model, *keys):
    return tiny.train(model("bert"), ROWS[:12], "train.steps=1", *keys)


def test_a_run_whose_every_row_repeats_says_so_and_gives_its_scores(model):
    run = train(model, "data.eval=train.jsonl", "eval.repeats=null")
    score = f"{tunewell.eval(run, ROWS[:12])['accuracy']:.4f}"
    sentence = f"12 eval rows also trained on, so not held out: with_repeats/eval/accuracy {score}"
    assert any(sentence in line for line in tunewell.logs(run))
    header = header_of(run)
    assert sentence in header and "There is no held-out eval score" in header
    assert "0, without 12 that are also trained on" in tunewell.report(run).read_text()
    status = tunewell.status(run)
    assert f"{score} (not held out" in views.status(status)
    assert views.runs([status]).endswith("none: all rows were trained on")


def test_only_scores_that_include_trained_rows_are_marked(model):
    files = (
        f"data.eval={tiny.write('eval.jsonl', ROWS[9:])}",
        f"data.test={tiny.write('test.jsonl', ROWS[7:])}",
    )
    held_out = train(model, *files, "eval.repeats=null")
    status = tunewell.status(held_out)
    assert "trained row" not in views.runs([status]) + views.status(status)
    assert "not held out" not in header_of(held_out)
    assert "no held-out score" not in header_of(held_out)

    run = train(model, *files, "eval.repeats=keep")
    folder = RunFolder(run.path)
    counted_in_setup_only = {key: v for key, v in run.summary.items() if "repeat" not in key}
    for summary in (run.summary, counted_in_setup_only):
        folder.write("summary", summary)
        status = tunewell.status(run)
        assert (status["trained_on/eval"], status["trained_on/test"]) == (3, 5)
        for text in (views.runs([status]), views.status(status)):
            assert re.search(r"eval/accuracy +\S+ \(includes 3 trained rows\)", text)
            assert re.search(r"test/accuracy +\S+ \(includes 5 trained rows\)", text)
        for html in (header_of(run), page.render_to_share(folder, "succeeded", with_rows=False)):
            assert "no held-out score: the test data has 5 rows" in html
            assert "eval/… scores are not held out: they include 3 rows" in html


def test_a_run_killed_before_its_first_heartbeat_has_its_true_step_and_a_page():
    folder = RunFolder(stored.unpack(stored.JOB_2, "classify") / "interrupted")
    step = folder.metrics()[-1]["step"]
    folder.save(folder.read_status().replace(state="running", step=0, heartbeat=0.0))
    folder.report.unlink(missing_ok=True)
    with folder.metrics_file.open("a") as file:
        file.write('{"step": 99')
    status = tunewell.status(folder.path)
    assert status["state"] == "interrupted" and status["step"] == step > 0
    assert f"<small>interrupted, step {step} of" in folder.report.read_text()


@pytest.mark.parametrize(
    ("values", "labels"), [([3, 0.5, 20], ["0.5", "3", "20"]), (["b", 1, "a"], ["b", "1", "a"])]
)
def test_a_sweeps_plot_sorts_a_list_of_numbers(values, labels):
    trials = [
        {"run": "trial", "values": {"key": value}, "state": "succeeded", "score": score}
        for score, value in enumerate(values)
    ]
    record = SweepRecord(identity="", trials=trials, space={"key": values})
    chart = sweep_page._scatter(record, "key")
    assert [label for _, label in chart.x_ticks] == labels
    label_at = dict(chart.x_ticks)
    assert [label_at[x] for x, _ in chart.lines[0]] == list(map(str, values))


def test_audit_names_the_file_that_has_all_suspects(monkeypatch):
    row = {"file": "a.csv", "line": 2, "confidence": 1, "label": "a", "suggested": "b", "text": ""}
    result = {"rows": 30, "suspects": [row] * 21, "conflicts": [], "shared_with_test": []}
    monkeypatch.setattr("tunewell.api.audit", lambda *words, **options: result)
    assert "--to FILE writes them all" in CliRunner().invoke(app, ["audit", "run"]).stdout
    shown = CliRunner().invoke(app, ["audit", "run", "--to", "all.csv"]).stdout
    assert "They are all in all.csv." in shown and "--to FILE" not in shown
