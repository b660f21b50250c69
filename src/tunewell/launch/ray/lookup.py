"""From a cluster's name or address to a way of reaching it, and the credentials that go there."""

import netrc
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tunewell.launch.ray import here, kuberay
from tunewell.launch.ray.jobs import Cluster, Gone, direct
from tunewell.launch.ray.kubeapi import Api, kubeconfig

VARIABLES = {
    "mlflow": ("MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD",
               "MLFLOW_TRACKING_TOKEN", "DATABRICKS_HOST", "DATABRICKS_TOKEN"),
    "wandb": ("WANDB_",),
}  # fmt: skip


def has_kubeconfig() -> bool:
    return any(Path(file).expanduser().is_file() for file in kubeconfig().split(os.pathsep))


def place_of(cluster: str, namespace: str | None) -> dict[str, Any]:
    """What a run keeps, so that it finds this same cluster whatever the kubeconfig says by then."""
    if "://" in cluster or (namespace is None and cluster in here.names()):
        return {"cluster": cluster}
    if not has_kubeconfig() or (find_spec("kubernetes") is None and here.names()):
        raise Gone("there is none of that name")
    api = Api(namespace)
    return {"cluster": cluster, "namespace": api.namespace, "context": api.context}


def reach(place: dict[str, Any]) -> Cluster:
    name = place["cluster"]
    if "context" in place:
        return kuberay.reach(Api(place["namespace"], place["context"]), name)
    if "://" not in name:
        return here.reach(name)
    token = os.environ.get("RAY_AUTH_TOKEN")
    with suppress(OSError):
        file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
        token = token or file.read_text()
    return Cluster(name, direct(name), token and token.strip())


def credentials(trackers: list[str]) -> dict[str, str]:
    """The Hub's token, and the variables of these trackers."""
    from huggingface_hub import get_token

    starts = tuple(start for name in trackers for start in VARIABLES.get(name, ()))
    found = {k: v for k, v in os.environ.items() if k.startswith(starts) and not k.endswith("_DIR")}
    if "wandb" in trackers and "WANDB_API_KEY" not in found:
        with suppress(OSError, netrc.NetrcParseError, KeyError):  # where `wandb login` keeps it
            host = urlsplit(found.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
            found["WANDB_API_KEY"] = netrc.netrc().hosts[host][2]
    return found | ({"HF_TOKEN": token} if (token := get_token()) else {})
