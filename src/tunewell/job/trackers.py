"""The table of trackers: the places to which a run's curves or its model can be sent.

The table is in `job`, and not in `tracking`, so that launchers and `doctor` can import it too.
A new tracker needs a row here, its key in the schema, and the module `tracking/NAME.py`.
"""

import netrc
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass(frozen=True)
class TrackerSpec:
    """What the rest of tunewell knows of a tracker without importing its library."""

    name: str  # of its module in `tracking`, and of its JSON file in a run
    title: str  # in messages
    class_name: str
    keys: tuple[str, ...]  # the job's keys that say where a run goes; the first turns it on
    extra: str | None  # the pip extra that installs its library
    takes_models: bool  # If it stores models, it also gets merge runs, which have no curves.
    variables: tuple[str, ...] = ()  # prefixes of the environment variables that it needs


_SPECS = (
    TrackerSpec(
        name="tensorboard",
        title="TensorBoard",
        class_name="TensorBoard",
        keys=("track.tensorboard",),
        extra="tensorboard",
        takes_models=False,
    ),
    TrackerSpec(
        name="mlflow",
        title="MLflow",
        class_name="Mlflow",
        keys=("track.mlflow", "track.experiment", "track.registered_name"),
        extra="mlflow",
        takes_models=True,
        variables=(
            "MLFLOW_TRACKING_URI",
            "MLFLOW_TRACKING_USERNAME",
            "MLFLOW_TRACKING_PASSWORD",
            "MLFLOW_TRACKING_TOKEN",
            "MLFLOW_TRACKING_INSECURE_TLS",
            "MLFLOW_REGISTRY_URI",
            "MLFLOW_S3_ENDPOINT_URL",
            "DATABRICKS_HOST",
            "DATABRICKS_TOKEN",
        ),
    ),
    TrackerSpec(
        name="wandb",
        title="W&B",
        class_name="Wandb",
        keys=("track.wandb",),
        extra="wandb",
        takes_models=False,
        variables=("WANDB_",),
    ),
    TrackerSpec(
        name="hub",
        title="The Hub",
        class_name="Hub",
        keys=("hub.repo",),
        extra=None,
        takes_models=True,
    ),
)
TRACKERS = {spec.name: spec for spec in _SPECS}


def wandb_key(env: Mapping[str, str]) -> str | None:
    """Return the W&B API key from `env`, or from the netrc file that `wandb login` writes."""
    if env.get("WANDB_API_KEY"):
        return env["WANDB_API_KEY"]
    host = urlsplit(env.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        _, _, password = netrc.netrc(env.get("NETRC")).hosts[host]
    except (OSError, netrc.NetrcParseError, KeyError):
        return None
    return password
