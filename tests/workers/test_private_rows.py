"""No tracker gets a local path, and only MLflow, under `track.rows`, gets the user's rows."""

import shutil
from pathlib import Path

import pytest

import tiny
import tunewell
from workers.servers import arrived, holders_of

pytestmark = pytest.mark.workers
IN_ROWS = "Zq7rowcanary"
IN_PATHS = "Xk3pathcanary"


def test_rows_and_paths_stay_local(model, mlflow_server, hub, monkeypatch):
    import mlflow

    project = Path(f"{IN_PATHS} project").absolute()
    shutil.copytree(model("bert"), project / f"{IN_PATHS}-models/base")
    monkeypatch.chdir(project)
    monkeypatch.setenv("WANDB_MODE", "offline")
    Path(f"{IN_PATHS}-data").mkdir()
    files = []
    for seed, split in enumerate(("train", "test")):
        rows = [row | {"text": f"{row['text']} {IN_ROWS}"} for row in tiny.labelled(30, seed)]
        files.append(str(tiny.write(f"{IN_PATHS}-data/{split}.jsonl", rows)))
    Path("watch.py").write_text("def watch(line): pass")
    track = {"mlflow": mlflow_server.uri, "wandb": True, "tensorboard": True}
    run = tiny.train(
        f"./{IN_PATHS}-models/base", files[0], f"data.test={files[1]}", "data.holdout=6",
        "train.steps=2", "train.callbacks=watch.py:watch", "lora.rank=2", "hub.repo=me/adapter",
        "name=private", "track.registered_name=private", track=track, env={"NOTES": str(project)},
    )  # fmt: skip
    merged = tunewell.merge(run, "hub.repo=me/merged", "track.registered_name=private-merged")
    for each in (run, merged):
        assert "did not take" not in (each.path / "log.txt").read_text()

    (wandb_log,) = run.path.glob("wandb/offline-run-*/*.wandb")
    sent_to_wandb = Path("sent")  # `wandb sync` sends the log and these files
    shutil.copytree(wandb_log.with_name("files"), sent_to_wandb)
    shutil.copy(wandb_log, sent_to_wandb)
    sent = [mlflow_server.folder, sent_to_wandb, run.path / "tensorboard"]
    sent += [arrived(hub, "me/adapter"), arrived(hub, "me/merged")]
    source = str(Path(tunewell.__file__).parent)
    for canary in (IN_ROWS, IN_PATHS, source):
        assert not [path for path in holders_of(canary, *sent) if path.parts[1:2] != ("proc",)]

    mlflow.set_tracking_uri(mlflow_server.uri)
    (expected,) = tunewell.predict(run, ["hot sun"])
    (served,) = mlflow.pyfunc.load_model("models:/private/1").predict(["hot sun"])
    assert served["score"] == pytest.approx(expected["confidence"], abs=1e-4)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("TUNEWELL_CACHE", str(project / "empty"))
        with pytest.raises(FileNotFoundError, match="Put that model, or a link to it, at"):
            mlflow.pyfunc.load_model("models:/private/1")
        Path("base_model").symlink_to(f"{IN_PATHS}-models/base")
        assert mlflow.pyfunc.load_model("models:/private/1").predict(["hot sun"]) == [served]
    uploaded = arrived(hub, "me/adapter").absolute()  # It has no job to name the precision.
    assert tunewell.predict(uploaded, ["hot sun"], "compute.precision=fp32") == [expected]

    tunewell.resume(run, "track.rows=true", "track.wandb=null")
    holders = holders_of(IN_ROWS, mlflow_server.folder)
    assert {path.name for path in holders} == {"evaluation.json", "report.html"}
    assert not holders_of(IN_PATHS, mlflow_server.folder)
    assert len(mlflow.MlflowClient().search_model_versions("name='private'")) == 1
