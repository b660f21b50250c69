"""A project's folder that was renamed or moved, data and all, goes on as before."""

import json
import shutil
from pathlib import Path

import pytest

import tiny
import tunewell
from tunewell import Interrupted, Refused

SHORT = "train={steps: 4, batch_size: 4}", "save.every=1", "data.holdout=4", "lora.rank=2"
STOPS = """
import os, signal
def stop(line):
    if line["step"] == 2 and not os.path.exists("stopped"):
        open("stopped", "w").close()
        os.kill(os.getpid(), signal.SIGINT)
"""


@pytest.fixture
def move(model, monkeypatch, tmp_path):
    """Enters a project with a model and data. The function moves it, and enters it there."""
    shutil.copytree(model("bert"), "project/base")
    monkeypatch.chdir("project")
    Path("hooks.py").write_text(STOPS)
    tiny.write("train.jsonl", tiny.labelled(16))

    def to(place):
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(Path.cwd().rename(tmp_path / place))

    return to


def interrupted(*overrides, rows="train.jsonl", model="./base"):
    with pytest.raises(Interrupted):
        tiny.train(model, rows, *SHORT, "name=run", "train.callbacks=[hooks.py:stop]", *overrides)


@pytest.mark.integration
def test_a_moved_project_resumes_and_its_run_serves_every_command(move):
    unbroken = tiny.weights(tiny.train("./base", "train.jsonl", *SHORT))
    interrupted("env.MINE=1")
    move("renamed")
    run = tunewell.resume("run")
    assert tiny.relative_error(tiny.weights(run), unbroken) == 0
    scores = tunewell.eval("run", "train.jsonl")

    move("deeper/renamed")
    assert tunewell.eval("run", "train.jsonl") == scores
    assert tunewell.audit("run")["rows"] == 16 and tunewell.report("run").is_file()
    for source in ("run", "runs/run/checkpoints/step-4"):
        assert tunewell.merge(source).state == "succeeded"
    assert tunewell.train("runs/run/job.yaml", "name=again").path == Path("runs/again").absolute()

    move("again")
    status = Path("runs/run-merged/status.json")
    status.write_text(json.dumps(json.loads(status.read_text()) | {"state": "interrupted"}))
    assert tunewell.resume("run-merged").state == "succeeded"


def test_the_fingerprints_tell_the_moved_files_from_new_ones_at_the_old_place(move, tmp_path):
    interrupted()
    move("renamed")
    (tmp_path / "project").mkdir()
    tiny.write(str(tmp_path / "project/train.jsonl"), tiny.labelled(16, seed=9))
    own_rows = Path("train.jsonl").read_text()
    tiny.write("train.jsonl", tiny.labelled(16, seed=8))
    with pytest.raises(Refused, match="has changed since the run began"):
        tunewell.resume("run")
    Path("train.jsonl").write_text(own_rows)
    assert tunewell.resume("run").state == "succeeded"


def test_a_project_whose_runs_are_kept_elsewhere_resumes_from_its_new_folder(move, tmp_path):
    interrupted(f"output={tmp_path}/scratch")
    move("renamed")
    assert tunewell.resume(tmp_path / "scratch/run").state == "succeeded"


@pytest.mark.integration
@pytest.mark.parametrize("rows", ["photos", "table.jsonl"])
def test_a_moved_project_of_images_resumes(move, image_model, rows):
    pictures = pytest.importorskip("pictures")
    tiny.write("table.jsonl", pictures.labelled(12))
    interrupted(rows=rows, model=image_model("vit"))
    move("renamed")
    assert tunewell.resume("run").state == "succeeded"


@pytest.mark.integration
@pytest.mark.parametrize("name", [[], ["name=search"]])
def test_a_moved_sweep_goes_on(move, name):
    pytest.importorskip("optuna")
    job = "model=./base", "data.train=train.jsonl", *SHORT, "train.callbacks=[hooks.py:stop]", *name
    space = {"space": {"train.learning_rate": [0.01, 0.001]}}
    with pytest.raises(Interrupted):
        tunewell.sweep(*job, sweep=space)
    move("deeper/project")
    first, _ = tunewell.sweep(*job, sweep=space)["trials"]
    assert "Resuming from the checkpoint of step 2." in tunewell.logs(first["run"])
    assert len(tunewell.list()) == 2
    move("renamed")
    (best,) = Path("runs").glob("*/best.yaml")
    assert tunewell.train(best, "name=again").state == "succeeded"
