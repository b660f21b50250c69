"""What a tracker would fail on is found before a run starts."""

from pathlib import Path

import pytest

import tunewell
from tunewell import tracking
from tunewell.job import loading


@pytest.fixture(autouse=True)
def no_login(monkeypatch):
    monkeypatch.setattr(tracking, "require_extra", lambda *_: None)
    monkeypatch.setenv("NETRC", str(Path("netrc").absolute()))
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL", "MLFLOW_REGISTRY_URI"):
        monkeypatch.delenv(name, raising=False)


def require(*keys):
    tracking.require(loading.load(None, "model=a/b", "data.train=a.csv", *keys))


def test_a_missing_wandb_login(capsys):
    with pytest.raises(tunewell.Refused, match="no login for W&B"):
        require("track.wandb=true")
    require("track.wandb=true", "env.WANDB_MODE=offline")
    require("track.wandb=true", "slurm.setup=source keys.sh")
    assert "unless a line of slurm.setup" in capsys.readouterr().err
    Path("netrc").write_text("machine api.wandb.ai login user password word")
    require("track.wandb=true")


def test_the_names_that_databricks_needs():
    with pytest.raises(tunewell.Refused, match=r"track\.experiment=/Users/"):
        require("track.mlflow=databricks://work")
    with pytest.raises(tunewell.Refused, match="three parts"):
        require("track={mlflow: databricks, experiment: /Shared/a, registered_name: a}")
    require("track={mlflow: databricks, experiment: /Shared/a, registered_name: a.b.c}")
