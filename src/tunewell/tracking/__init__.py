"""Trackers and the Hub. Each follows the run folder from a process of its own: see `uploaders`."""

import os
from typing import Any

from tunewell.errors import Refused, require_extra
from tunewell.job.schema import Job
from tunewell.job.trackers import TRACKERS
from tunewell.runs.records import RunKind


def chosen(job: Job, kind: RunKind = "training") -> list[str]:
    """Returns the names of the job's trackers. A merge goes only to those that take a model."""
    names = []
    for name, spec in TRACKERS.items():
        is_on = bool(_value_of(job, spec.keys[0]))
        if is_on and (kind == "training" or spec.takes_models):
            names.append(name)
    return names


def destination(job: Job, name: str) -> list[Any]:
    """Returns the values of the job's keys that say where this tracker keeps the run."""
    return [_value_of(job, key) for key in TRACKERS[name].keys]


def require(job: Job, kind: RunKind = "training") -> None:
    """Refuses trackers that can't work, before the run begins. One that is down is let pass."""
    for name in chosen(job, kind):
        spec = TRACKERS[name]
        if spec.extra:
            require_extra(spec.extra, spec.keys[0])
    if job.track.mlflow is True and not (os.environ | job.env).get("MLFLOW_TRACKING_URI"):
        raise Refused(
            "track.mlflow is true, but MLFLOW_TRACKING_URI is not set. "
            "Give the server, as in track.mlflow=http://localhost:5000."
        )
    if job.track.registered_name and not job.track.mlflow:
        raise Refused("track.registered_name needs MLflow. Set track.mlflow to its server.")
    if job.hub:
        from tunewell.tracking import hub

        hub.require_access(job.hub)


def _value_of(job: Job, key: str) -> Any:
    section_name, field = key.split(".")
    section = getattr(job, section_name)
    if section is None:
        return None
    return getattr(section, field)
