"""Trackers and the Hub. Each follows the run folder from a process of its own: see `couriers`."""

import os

from tunewell.errors import Refused, require_extra
from tunewell.job.schema import Job

TITLES = {"tensorboard": "TensorBoard", "mlflow": "MLflow", "wandb": "W&B", "hub": "The Hub"}


def chosen(job: Job, *, curves: bool = True) -> list[str]:
    """A merge has no curves, so it goes only where a model can go."""
    names = ("tensorboard", "mlflow", "wandb") if curves else ("mlflow",)
    return [name for name in names if getattr(job.track, name)] + ["hub"] * bool(job.hub)


def require(job: Job, *, curves: bool = True) -> None:
    """Before training. A tracker that is down is no reason to refuse."""
    for name in chosen(job, curves=curves):
        if name != "hub":
            require_extra(name, f"track.{name}")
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
