"""Experiment trackers and Hub uploads. Each runs in its own process: see `uploaders`."""

import os
from typing import Any

from tunewell.console import warn
from tunewell.errors import Refused, require_extra
from tunewell.job.schema import Job
from tunewell.job.trackers import TRACKERS, wandb_key
from tunewell.runs.records import RunKind


def chosen(job: Job, kind: RunKind = "training") -> list[str]:
    """Return the names of the trackers that a job enables.

    A run that merges an adapter goes only to the trackers that store models.
    """
    names = []
    for name, spec in TRACKERS.items():
        is_on = bool(_value_of(job, spec.keys[0]))
        if is_on and (kind == "training" or spec.takes_models):
            names.append(name)
    return names


def destination(job: Job, name: str) -> list[Any]:
    """Return the job's settings for where a tracker stores the run, such as its server."""
    return [_value_of(job, key) for key in TRACKERS[name].keys]


def delivery(job: Job, name: str) -> list[Any]:
    """Describe what a tracker is to receive and where, so that a change can be noticed.

    The result is the job's settings that locate the run there, such as the server, followed by
    "rows" if the user's rows are sent too.
    """
    if name == "mlflow" and job.track.rows:
        return [*destination(job, name), "rows"]
    return destination(job, name)


def require(job: Job, kind: RunKind = "training") -> None:
    """Refuse misconfigured trackers before a run begins. A server that is down is allowed."""
    for name in chosen(job, kind):
        spec = TRACKERS[name]
        if spec.extra:
            require_extra(spec.extra, spec.keys[0])
    env = dict(os.environ) | job.env
    if job.track.mlflow:
        _require_mlflow(job, env)
    elif job.track.registered_name:
        raise Refused("track.registered_name needs MLflow. Set track.mlflow to its server.")
    if "wandb" in chosen(job, kind):
        _require_wandb_login(job, env)
    if job.hub:
        from tunewell.tracking import hub

        hub.require_access(job.hub)


def _require_mlflow(job: Job, env: dict[str, str]) -> None:
    track = job.track
    server = track.mlflow if isinstance(track.mlflow, str) else env.get("MLFLOW_TRACKING_URI")
    if not server:
        raise Refused(
            "track.mlflow is true, but MLFLOW_TRACKING_URI is not set. "
            "Give the server, as in track.mlflow=http://localhost:5000."
        )
    is_databricks = server.partition(":")[0] == "databricks"
    if is_databricks and not (track.experiment or "").startswith("/"):
        raise Refused(
            "Databricks names an experiment by its path in the workspace. "
            "Set one, as in track.experiment=/Users/YOUR_LOGIN/intents."
        )
    registry = env.get("MLFLOW_REGISTRY_URI") or ("databricks-uc" if is_databricks else "")
    name = track.registered_name
    if name and registry.startswith("databricks-uc") and name.count(".") != 2:
        raise Refused(
            "Unity Catalog names a model in three parts. "
            "Set track.registered_name=CATALOG.SCHEMA.NAME."
        )


def _require_wandb_login(job: Job, env: dict[str, str]) -> None:
    is_online = env.get("WANDB_MODE") not in ("offline", "dryrun", "disabled")
    if not is_online or wandb_key(env) or env.get("WANDB_IDENTITY_TOKEN_FILE"):
        return
    problem = "track.wandb: there is no login for W&B"
    fix = "Run `wandb login`, export WANDB_API_KEY, or set env.WANDB_MODE=offline"
    if job.slurm and job.slurm.setup:
        warn(f"{problem}, unless a line of slurm.setup gives one. {fix}.")
    else:
        raise Refused(f"{problem}. {fix}.")


def _value_of(job: Job, key: str) -> Any:
    section_name, field = key.split(".")
    section = getattr(job, section_name)
    if section is None:
        return None
    return getattr(section, field)
