"""Run folders of each released format open, and go on."""

import shutil
from pathlib import Path

import pytest
import transformers

import tiny
import tunewell

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=sorted(path.name for path in STORED.glob("format-*")))
def runs(request):
    shutil.copytree(STORED / request.param, "runs")
    return tunewell.list()


def test_a_finished_run_opens_whole(runs):
    finished, interrupted = runs
    assert (finished.state, interrupted.state) == ("succeeded", "interrupted")
    assert tunewell.status(finished)["eval/accuracy"] == finished.summary["eval/accuracy"]
    assert any(line.startswith("Done: 8 steps") for line in tunewell.logs(finished))
    assert "Classes" in tunewell.report(finished).read_text()
    (ours,) = tunewell.predict(finished, [{"text": "cold snow"}])
    (plain,) = transformers.pipeline("text-classification", finished.path / "model")("cold snow")
    assert ours == {"label": plain["label"], "confidence": pytest.approx(plain["score"], abs=1e-5)}


def test_an_interrupted_run_ends_as_its_unbroken_twin_did(runs):
    finished, interrupted = runs
    before = interrupted.metrics
    tunewell.resume(interrupted)
    assert "Resuming from the checkpoint of step 4." in tunewell.logs(interrupted)
    assert interrupted.metrics[: len(before)] == before
    for key in ("loss", "eval/loss"):
        assert tiny.steps(interrupted, key) == pytest.approx(tiny.steps(finished, key), rel=1e-4)
    assert tiny.relative_error(tiny.weights(interrupted), tiny.weights(finished)) < 1e-3


def test_a_stored_job_repeats_its_run(runs):
    again = tunewell.train(runs[0].path / "job.yaml", "name=again")
    assert tiny.steps(again) == pytest.approx(tiny.steps(runs[0]), rel=1e-4)
