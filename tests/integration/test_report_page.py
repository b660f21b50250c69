"""The report in a real browser, and a run in a real notebook."""

from pathlib import Path

import nbclient
import nbformat
import pytest

import tiny
import tunewell

pytestmark = pytest.mark.integration
MARKUP = '</td><img src=x onerror="document.title=1"><b>&amp;'


def opened(browser, file, curves=5):
    """Its text. Nothing in it has become markup, been loaded or spilled over, at either width."""
    browser.get(file.as_uri())
    for width in (500, 1400):
        browser.set_window_size(width, 2200)
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        scheme = {"name": "prefers-color-scheme", "value": "dark" if width == 500 else "light"}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
        assert browser.save_screenshot(f"{file.parent.name}-{file.stem}-{width}.png")
    assert not browser.find_elements("css selector", "img, b, script") and not browser.get_log(
        "browser"
    )
    assert not browser.execute_script("return performance.getEntriesByType('resource').length")
    lines = browser.find_elements("css selector", "polyline")
    assert sum(line.size["width"] > 50 for line in lines) >= curves
    return browser.find_element("tag name", "body").text


def test_markup_in_names_labels_and_texts_stays_text(model, browser):
    rows = [{key: f"{MARKUP} {text}" for key, text in row.items()} for row in tiny.labelled(60)]
    keys = ("data.holdout=12", "train.steps=12", "eval.every=4")
    classifier = tiny.train(model("bert"), rows, *keys, name="<b>topics")
    text = opened(browser, classifier.path / "report.html")
    assert browser.title == "<b>topics"
    errors = text.partition("Most confident errors")[2].partition("Results")[0]
    assert errors.count(MARKUP) >= 3 and "train.jsonl, line" in errors

    rows = [row | {"completion": f" {MARKUP}"} for row in tiny.exchanges(30)]
    writer = tiny.train(model("llama"), rows, *keys, "eval.samples=3", name="writer")
    text = opened(browser, writer.path / "report.html")
    assert "Before and after" in text and text.partition("Sample answers")[2].count(MARKUP) == 3

    text = opened(browser, tunewell.report(classifier, writer))
    assert "<b>topics" in text and "writer" in text
    assert browser.find_elements("css selector", ".differs")

    keys = f"model={model('bert')}", "data.holdout=30", "train.steps=20", "name=<b>search"
    space = {"train.learning_rate": {"log": [1e-4, 1e-2]}, "data.ignore_columns": [MARKUP, "b"]}
    found = tunewell.sweep(
        *keys, data={"train": tiny.labelled(90)}, sweep={"trials": 3, "space": space}
    )
    text = opened(browser, Path("runs/<b>search/report.html").absolute(), curves=0)
    assert "accuracy by train.learning_rate" in text and MARKUP in text
    assert len(browser.find_elements("css selector", "circle")) == 6
    assert "succeeded, 3 trials" in text and "Trials, scored on the held-out rows" in text
    worst = min(found["trials"], key=lambda trial: trial["score"])
    text = opened(browser, tunewell.report(worst["run"], found["best"]))
    assert "The difference is" in text and "Keys that differ" in text


@pytest.mark.parametrize("workers", [1, 2])
def test_a_notebook_shows_progress_and_growing_curves(model, workers):
    rows, drawn = tiny.write("rows.jsonl", tiny.labelled(30)), []
    Path("slow.py").write_text("import time\ndef wait(line): time.sleep(1)")
    keys = [f"model={model('bert')}", f"data.train={rows}", "train.steps=6"]
    keys += [f"compute.workers={workers}", "train.callbacks=slow.py:wait"]
    cell = nbformat.v4.new_code_cell(f"import tunewell\nrun = tunewell.train(*{keys!r})")

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *rest):
            drawn.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *rest)

    Client(nbformat.v4.new_notebook(cells=[cell]), timeout=300).execute()
    assert any("<progress" in html and "Training: step" in html for html in drawn)
    assert len({html for html in drawn if "<polyline" in html}) >= (2 if workers == 1 else 1)
    assert "eval/accuracy" in str(cell.outputs) and "ipywidgets" not in str(cell.outputs)
