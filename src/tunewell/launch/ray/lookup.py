"""Finds a Ray cluster by its name or address, and gathers the credentials to send to it."""

import fnmatch
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tunewell.errors import Refused
from tunewell.job.trackers import TRACKERS, wandb_key
from tunewell.launch.ray import here, kuberay
from tunewell.launch.ray.jobs import Cluster, Gone, Untrusted, direct
from tunewell.launch.ray.kubeapi import Api, has_login
from tunewell.runs import consent
from tunewell.runs.records import RayJob


class Place(NamedTuple):
    """A Ray cluster's location. A run stores it, so a later change of context can't lose it."""

    cluster: str  # a name or an address
    namespace: str | None = None
    context: str | None = None

    @property
    def is_on_kubernetes(self) -> bool:
        return self.context is not None


def place_of(cluster: str, namespace: str | None) -> Place:
    """Locate a Ray cluster by its address, or by its name: locally, or else on Kubernetes."""
    if "://" in cluster or (namespace is None and cluster in here.names()):
        return Place(cluster)
    # With local clusters and no Kubernetes client, the name is more likely a typing error.
    if not has_login() or (find_spec("kubernetes") is None and here.names()):
        raise Gone("there is none of that name")
    api = Api(namespace)
    return Place(cluster, api.namespace, api.context)


def reach(place: Place) -> Cluster:
    """Returns a client of the cluster's Jobs API. Raises `Unanswered`."""
    if place.is_on_kubernetes:
        return kuberay.reach(Api(place.namespace, place.context), place.cluster)
    if "://" in place.cluster:
        return Cluster(place.cluster, direct(place.cluster), _ray_token())
    return here.reach(place.cluster)


def reach_cluster_of(ray_job: RayJob) -> Cluster:
    """Connect to the cluster that a run's record names, if the user is known to use it."""
    if not consent.knows_cluster(ray_job.cluster):
        raise Untrusted(f"there is no record that you use {ray_job.cluster}")
    return reach(Place(ray_job.cluster, ray_job.namespace, ray_job.context))


def _ray_token() -> str | None:
    """Return Ray's authentication token, from the variable or file that Ray's own client reads."""
    token = os.environ.get("RAY_AUTH_TOKEN")
    if token:
        return token.strip()
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    with suppress(OSError):
        return file.read_text().strip()
    return None


def credentials(trackers: Iterable[str]) -> dict[str, str]:
    """Returns the Hub's token and these trackers' variables, as an environment for the cluster."""
    from huggingface_hub import get_token

    names = list(trackers)
    prefixes = tuple(prefix for name in names for prefix in TRACKERS[name].variables)
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(prefixes) and not name.endswith("_DIR")  # a path on this machine
    }
    key = wandb_key(os.environ) if "wandb" in names else None
    if key:
        env["WANDB_API_KEY"] = key
    if os.environ.get("HF_ENDPOINT"):
        env["HF_ENDPOINT"] = os.environ["HF_ENDPOINT"]
    hub_token = get_token()
    if hub_token:
        env["HF_TOKEN"] = hub_token
    return env


def passed_on(patterns: Iterable[str]) -> dict[str, str]:
    """Return the environment variables that match `ray.pass_env`. Refuse an unmatched name."""
    env: dict[str, str] = {}
    for pattern in patterns:
        names = fnmatch.filter(os.environ, pattern)
        if not names:
            raise Refused(f"ray.pass_env: {pattern} is not set here. Export it, or remove it.")
        env |= {name: os.environ[name] for name in names}
    return env
