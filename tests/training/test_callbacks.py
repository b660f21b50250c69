"""train.callbacks, and what holds for any code that a job names."""

import shutil
from pathlib import Path

import pytest

import tiny
import tunewell
from tunewell import Failed, Refused

RECORDER = """
import json

def on_step(line):
    with open("seen.jsonl", "a") as file:
        print(json.dumps(line), file=file)
    if line["step"] == 3 and not __import__("os").path.exists("mended"):
        raise ValueError("not yet")
"""
SHORT = (
    "train={steps: 4, batch_size: 8}",
    "save.every=1",
    "eval.every=2",
    "data.holdout=8",
    "name=run",
)


@pytest.fixture
def broken_off(model):
    """A run whose callback has failed at step 3, and whose original file is gone."""
    Path("hooks.py").write_text(RECORDER)
    with pytest.raises(Failed, match=r"on_step failed \(ValueError: not yet, at hooks.py, line 8"):
        tiny.train(model("bert"), tiny.labelled(40), *SHORT, "train.callbacks=[hooks.py:on_step]")
    for name in ("hooks.py", "seen.jsonl"):
        Path(name).unlink()
    Path("mended").touch()
    return Path("runs/run")


def test_a_function_is_called_with_each_line_of_the_metrics(model):
    lines = []
    run = tiny.train(model("bert"), tiny.labelled(40), *SHORT, train={"callbacks": [lines.append]})
    assert lines == run.metrics and [line["step"] for line in lines] == [1, 2, 2, 3, 4, 4]


def test_a_resumed_run_calls_its_own_copy_of_the_file(broken_off):
    assert tunewell.resume(broken_off).state == "succeeded"
    assert len(Path("seen.jsonl").read_text().splitlines()) == 3
    assert str(Path.cwd()) not in (broken_off / "model/README.md").read_text()


def test_a_changed_copy_is_refused(broken_off):
    (copy,) = broken_off.glob("code/*/hooks.py")
    copy.write_text("open('executed', 'w')\n" + RECORDER)
    with pytest.raises(Refused, match="has changed since the run began"):
        tunewell.resume(broken_off)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    "way, called", [("trust_remote_code=true", True), ("train.callbacks=null", False)]
)
def test_somebodys_run_resumes_only_with_consent_or_without_its_code(broken_off, way, called):
    theirs = Path(shutil.copytree(broken_off, "theirs"))
    with (theirs / "job.yaml").open("r+") as job:  # the run's own word counts for nothing
        text = job.read().replace("trust_remote_code: false", "trust_remote_code: true")
        job.seek(0), job.truncate(), job.write(text)
    with pytest.raises(Refused, match=r"hooks\.py:on_step.*trust_remote_code=true"):
        tunewell.resume(theirs)
    tunewell.status(theirs), tunewell.report(theirs), tunewell.doctor(theirs)
    assert not Path("seen.jsonl").exists()
    overrides = [way] if called else [way, "trust_remote_code=false"]
    assert tunewell.resume(theirs, *overrides).state == "succeeded"
    assert Path("seen.jsonl").exists() == called


@pytest.mark.parametrize(
    "source, reference, message",
    [
        (RECORDER, "hooks.py:on_stepp", "has no function or class on_stepp. Did you mean on_step"),
        (RECORDER, "hook.py:on_step", "hook.py can't be read"),
        (RECORDER, "on_step", "give a file and a function in it"),
        ("def on_step(:", "hooks.py:on_step", "can't be executed .SyntaxError"),
        ("import beside_it", "hooks.py:on_step", "line 1.. The file is copied alone"),
    ],
)
def test_faulty_code_is_refused_before_a_run_exists(model, source, reference, message):
    Path("hooks.py").write_text(source)
    with pytest.raises(Refused, match=message):
        tiny.train(model("bert"), tiny.labelled(40), f"train.callbacks={reference}")
    assert not Path("runs/run").exists()


@pytest.mark.parametrize("elsewhere", ["compute.workers=2", "slurm={}", "ray.cluster=none"])
def test_a_function_that_no_file_has_is_refused_for_other_processes(model, elsewhere):
    with pytest.raises(Refused, match="exists only in this Python process"):
        tiny.train(model("bert"), tiny.labelled(40), elsewhere, train={"callbacks": [lambda _: 0]})
