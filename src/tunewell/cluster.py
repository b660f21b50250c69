"""`tunewell cluster`: Ray clusters by name, on Kubernetes or on this machine."""

import builtins
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tunewell._version import VERSION
from tunewell.console import say, warn
from tunewell.errors import Refused, nearest
from tunewell.hardware import machine
from tunewell.job.secrets import is_secret
from tunewell.launch.ray import here, kuberay, lookup, manifest, state
from tunewell.launch.ray.jobs import Cluster, Gone, Unanswered
from tunewell.launch.ray.kubeapi import Api
from tunewell.runs.folder import RunFolder, is_run

__all__ = ["create", "delete", "list"]
SECONDS_TO_SAVE = 600


def create(
    name: str,
    /,
    *,
    cpu: int | None = None,
    memory: str = "16G",
    gpu: int = 0,
    type: str | None = None,
    type_label: str | None = None,
    workers: int = 1,
    max_workers: int | None = None,
    shared_memory: str | None = None,
    volume: str = "tunewell-runs",
    volume_size: str = "200Gi",
    storage_class: str | None = None,
    image: str | None = None,
    namespace: str | None = None,
    local: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Sizes are for each node. Returns the cluster as `list` does; with `dry_run`, its manifest."""
    own_image = image or os.environ.get("TUNEWELL_IMAGE")
    label = type_label or os.environ.get("TUNEWELL_TYPE_LABEL") or "node.kubernetes.io/nodetype"
    spec = manifest.Spec(
        name=name,
        cpu=(machine.usable_cores(max(1, workers)) if local else 4) if cpu is None else cpu,
        memory=memory,
        gpu=gpu,
        workers=workers,
        max_workers=workers if max_workers is None else max_workers,
        type=type,
        type_label=label,
        shared_memory=shared_memory,
        volume=volume,
        volume_size=volume_size,
        storage_class=storage_class,
        image=own_image or f"tunewell:{VERSION}",
        namespace=namespace,
    )
    if local:
        if dry_run or type or image or namespace or spec.max_workers != workers:
            raise Refused("With --local, only --cpu, --gpu and --workers apply. Remove the others.")
        return here.create(spec)
    if dry_run:
        return manifest.ray_cluster(spec)
    if name in here.names():
        raise Refused(f"There is a local cluster {name} already. Choose another name.")
    with _kubernetes(" For a cluster on this machine, add --local."):
        found = lookup.credentials(["mlflow", "wandb"]).items()
        shared = {k: v for k, v in found if is_secret(k, v) or k.endswith(("_USERNAME", "_HOST"))}
        made = kuberay.create(Api(namespace), spec, shared)
    if not own_image:
        warn(f"Without --image, the nodes must already hold {spec.image}, from the Dockerfile.")
    return made


def list(*, namespace: str | None = None) -> builtins.list[dict[str, Any]]:
    """Each cluster's `name`, `state` and size, and the `reason` why one is pending."""
    found = [here.described(name) for name in here.names()]
    if namespace or lookup.has_kubeconfig():
        try:
            with _kubernetes():
                found += kuberay.described(Api(namespace))
        except Refused as refusal:
            if namespace or not found:
                raise
            warn(str(refusal))
    return found


def delete(name: str, /, *, namespace: str | None = None) -> None:
    """Its runs save and stop first. Their folders stay, and so does the volume."""
    with _kubernetes():
        try:
            place = lookup.place_of(name, namespace)
            api = Api(place["namespace"]) if "context" in place else None
            if api:
                kuberay.require_ours(api, name)
            elif name not in here.names():
                raise Gone
        except Gone:
            hint = nearest(name, here.names())
            raise Refused(
                f"There is no cluster {name}.{hint} See `tunewell cluster list`."
            ) from None
        with suppress(Unanswered):
            _wind_up(lookup.reach(place))
        kuberay.delete(api, name) if api else here.delete(name)


def _wind_up(cluster: Cluster) -> None:
    def runs(*states: str) -> dict[str, Path]:
        return {
            job["submission_id"]: Path(path)
            for job in cluster.jobs()
            if (path := (job.get("metadata") or {}).get("tunewell_run"))
            and (not states or job["status"] in states)
        }

    for submission, path in runs(*state.ACTIVE).items():
        say(f"Waiting for the run {path.name} to save and stop.")
        cluster.stop(submission)
    deadline = time.monotonic() + SECONDS_TO_SAVE
    while runs(*state.ACTIVE) and time.monotonic() < deadline:
        time.sleep(1)
    for submission, path in runs().items():  # the last chance to learn how each has ended
        with suppress(Refused):
            if is_run(path) and RunFolder(path).read("ray").get("submission") == submission:
                state.Follower(RunFolder(path)).status()


@contextmanager
def _kubernetes(further: str = "") -> Iterator[None]:
    try:
        yield
    except Unanswered as error:
        raise Refused(f"Kubernetes can't do that: {error}.{further}") from None
