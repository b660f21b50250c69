"""A run's page names the rows behind each figure, says how the run ended, and can be shared."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import transformers
from sklearn.metrics import precision_score

import stored
import tiny
import tunewell
from interruptions import crash_in
from tunewell.runs.folder import RunFolder
from tunewell.tracking.report import page, tables

CANARY = "Zq7canary"


def cells(html, title):
    """Returns the rows of the first table with this title, as lists of texts."""
    table = html.partition(f"<h3>{title}")[2].partition("</table>")[0]
    return [re.findall(r"<td>(.*?)</td>", row) for row in table.split("<tr>")[2:]]


@pytest.fixture
def tested_run(model):
    """A classifier whose 45 test rows have shifted labels, and lie in a folder of their own."""
    Path(CANARY).mkdir()
    rows = tiny.labelled(45, seed=1)
    labels = [row["label"] for row in rows]
    test = [
        {"text": f"{row['text']} {CANARY}", "label": label}
        for row, label in zip(rows, labels[1:] + labels[:1], strict=True)
    ]
    tiny.write(f"{CANARY}/test.jsonl", test)
    keys = ("data.holdout=9", f"data.test={CANARY}/test.jsonl", "train.steps=2")
    return tiny.train(model("bert"), tiny.labelled(30), *keys), test


def test_the_tables_come_from_the_rows_of_the_headline(tested_run):
    run, test = tested_run
    plain = transformers.pipeline("text-classification", run.path / "model")
    predicted = [answer["label"] for answer in plain([row["text"] for row in test])]
    true = [row["label"] for row in test]
    wrong = sum(map(str.__ne__, true, predicted))
    assert wrong > 20

    def check(html):
        heading = f"On the test rows of &#39;test.jsonl&#39;: accuracy {1 - wrong / 45:.4f}"
        own = html.partition(heading)[2].partition('<h2 class="rows">')[0]
        classes = cells(own, "Classes, the weakest first<small> test rows")
        assert len(classes) == 3
        for label, precision, *_ in classes:
            (expected,) = precision_score(
                true, predicted, labels=[label], average=None, zero_division=0
            )
            assert float(precision) == pytest.approx(expected, abs=1e-3)
        mistakes = cells(own, "Most confident errors<small> test rows")
        assert len(mistakes) == 20 and all("test.jsonl, line" in row[-1] for row in mistakes)
        assert f"20 of {wrong} are shown. The other {wrong - 20} are in errors.jsonl." in own
        return own

    html = (run.path / "report.html").read_text()
    confusions = cells(check(html), "Confusions<small> test rows")
    assert sum(int(row[-1]) for row in confusions) == wrong
    assert "<small> held-out rows" not in html and "in %, on the test rows" in html

    # Earlier releases kept only the held-out rows' tables in evaluation.json.
    file = run.path / "evaluation.json"
    kept = json.loads(file.read_text())
    del kept["test"], kept["totals"]
    file.write_text(json.dumps(kept))
    html = tunewell.report(run).read_text()
    assert "Confusions" not in check(html)
    assert (
        f"held-out rows of the training data: accuracy {run.summary['eval/accuracy']:.4f}" in html
    )
    assert "in %, on the held-out rows" in html


def test_a_shared_page_has_no_paths_and_quotes_rows_only_if_asked(tested_run, model):
    folder = RunFolder(tested_run[0].path)
    without = page.render_to_share(folder, "succeeded", with_rows=False)
    assert CANARY not in without and cells(without, "Classes")
    with_rows = page.render_to_share(folder, "succeeded", with_rows=True)
    assert f" {CANARY}" in with_rows and f"{CANARY}/" not in with_rows
    for html in (without, with_rows):
        assert str(Path.cwd()) not in html and str(model("bert")) not in html


def test_a_failed_runs_page_gives_the_reason(model):
    with pytest.raises(tunewell.Failed):
        tiny.train(model("bert"), tiny.labelled(8), "name=run", train={"callbacks": [crash_in(2)]})
    html = Path("runs/run/report.html").read_text()
    assert "<small>failed" in html and "the power failed" in html


KEEPS_A_PAGE = """
import sys, time
from pathlib import Path
from tunewell.runs.folder import RunFolder
from tunewell.tracking.report import live

folder = RunFolder(Path(sys.argv[1]))
with folder.owned():
    folder.start_attempt(8)
    with live.kept_current(folder):
        time.sleep(600)
"""


def wait_for(file, words):
    deadline = time.monotonic() + 240
    while not (file.exists() and words in file.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.integration
def test_a_killed_runs_page_stops_saying_running():
    run = stored.unpack(stored.JOB_2, "classify") / "interrupted"
    report = run / "report.html"
    with subprocess.Popen([sys.executable, "-c", KEEPS_A_PAGE, run]) as process:
        try:
            wait_for(report, "<small>running")
            running = report.read_text()
        finally:
            process.send_signal(signal.SIGKILL)
    wait_for(report, "<small>interrupted")
    assert "ended unexpectedly" in report.read_text() and "refresh" not in report.read_text()

    # If the whole machine is lost, the next look at the run corrects the page.
    report.write_text(running)
    assert tunewell.status(run)["state"] == "interrupted"
    assert "<small>interrupted" in report.read_text()


@pytest.mark.parametrize(
    ("length", "total", "note"),
    [
        (30, None, ""),
        (20, 20, ""),
        (77, None, "30 of 77 are shown. The other 47 are in evaluation.json."),
        (20, 1500, "20 of 1,500 are shown. The other 1,480 are in evaluation.json."),
    ],
)
def test_a_list_says_how_many_entries_it_leaves_out(length, total, note):
    assert tables.Table("Classes", [{}] * length, total).note == note
