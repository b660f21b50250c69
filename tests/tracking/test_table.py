import importlib.util
import tomllib
from pathlib import Path

from tunewell import tracking
from tunewell.job import loading
from tunewell.job.schema import Track
from tunewell.job.trackers import TRACKERS


def test_the_table_agrees_with_the_schema_the_modules_and_the_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    keys = {key for spec in TRACKERS.values() for key in spec.keys}
    assert keys | {"track.rows"} == {"hub.repo"} | {
        f"track.{field}" for field in Track.model_fields
    }
    for name, spec in TRACKERS.items():
        source = Path(importlib.util.find_spec(f"tunewell.tracking.{name}").origin).read_text()
        assert f"class {spec.class_name}(Tracker)" in source
        assert spec.extra is None or spec.extra in project["optional-dependencies"]


def test_a_merge_goes_only_to_trackers_that_take_a_model():
    keys = "track={tensorboard: true, mlflow: true, wandb: false, experiment: e}", "hub.repo=me/a"
    job = loading.load(None, "model=a/b", "data.train=rows.csv", *keys)
    assert tracking.chosen(job) == ["tensorboard", "mlflow", "hub"]
    assert tracking.chosen(job, "merge") == ["mlflow", "hub"]
    assert tracking.destination(job, "mlflow") == [True, "e", None]
    assert tracking.destination(job, "hub") == ["me/a"]
