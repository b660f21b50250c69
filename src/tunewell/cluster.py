"""`tunewell cluster`: Ray clusters by name, on Kubernetes or on this machine."""

import builtins
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tunewell._version import VERSION
from tunewell.console import say, warn
from tunewell.errors import Refused, nearest
from tunewell.hardware import machine
from tunewell.job.secrets import is_secret
from tunewell.job.trackers import TRACKERS
from tunewell.launch.ray import here, kuberay, lookup, manifest, state
from tunewell.launch.ray.jobs import Cluster, Gone, Unanswered
from tunewell.launch.ray.kubeapi import Api, has_login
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
    pull_secret: str | Sequence[str] | None = None,
    service_account: str | None = None,
    toleration: str | Sequence[str] | None = None,
    local: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Creates a Ray cluster, to which a job with `ray.cluster=NAME` is then submitted.

    Args:
        name: Up to 35 of a-z, 0-9 and -.
        cpu: For each node. By default 4, or with `local` an equal share of this machine's.
        memory: For each node, as in 64G or 64Gi.
        gpu: For each node.
        type: The value of the label by which Kubernetes selects the nodes.
        type_label: That label's key.
        workers: How many nodes train. On Kubernetes a head comes on top.
        max_workers: If above `workers`, the cluster grows on demand.
        shared_memory: The size of /dev/shm. By default a quarter of `memory`.
        volume: The volume claim that holds the runs. It is made if it doesn't exist.
        volume_size: For a new claim.
        storage_class: For a new claim. It must offer ReadWriteMany.
        image: Built from tunewell's Dockerfile.
        namespace: By default the kubeconfig's.
        pull_secret: One or more Secrets that hold a registry's login.
        service_account: The Kubernetes service account of its pods.
        toleration: One or more taints that its pods tolerate, as in team=ml:NoSchedule.
        local: Start it on this machine, not on Kubernetes.
        dry_run: Create nothing, and return the RayCluster manifest.

    Returns the cluster as `list` does.

    Example:
        tunewell.cluster.create("team", local=True, workers=2)
        tunewell.train("job.yaml", "ray.cluster=team", wait=True)
    """
    if cpu is None:
        cpu = machine.usable_cores(max(1, workers)) if local else 4
    named_image = image or os.environ.get("TUNEWELL_IMAGE")
    label = type_label or os.environ.get("TUNEWELL_TYPE_LABEL") or "node.kubernetes.io/nodetype"
    spec = manifest.Spec(
        name=name,
        cpu=cpu,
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
        image=named_image or f"tunewell:{VERSION}",
        namespace=namespace,
        pull_secrets=[pull_secret] if isinstance(pull_secret, str) else pull_secret or (),
        service_account=service_account,
        tolerations=[toleration] if isinstance(toleration, str) else toleration or (),
    )
    if local:
        for_kubernetes = (dry_run, type, image, namespace, pull_secret, service_account, toleration)
        if any(for_kubernetes) or spec.max_workers != workers:
            raise Refused("With --local, only --cpu, --gpu and --workers apply. Remove the others.")
        return here.create(spec)
    if dry_run:
        return manifest.ray_cluster(spec)
    if name in here.names():
        raise Refused(f"There is a local cluster {name} already. Choose another name.")
    with _refused_if_unanswered(" For a cluster on this machine, add --local."):
        created = kuberay.create(Api(namespace), spec, _shared_credentials())
    if not named_image:
        warn(f"Without --image, the nodes must already hold {spec.image}, from the Dockerfile.")
    return created


def list(*, namespace: str | None = None) -> builtins.list[dict[str, Any]]:
    """Lists the clusters on this machine and on Kubernetes.

    Args:
        namespace: By default the kubeconfig's.

    Returns each cluster's `name`, `state` and size, and the `reason` why one is pending.

    Example:
        running = [each["name"] for each in tunewell.cluster.list() if each["state"] == "running"]
    """
    clusters = [here.describe(name) for name in here.names()]
    if namespace or has_login():
        try:
            with _refused_if_unanswered():
                clusters += kuberay.describe_all(Api(namespace))
        except Refused as refusal:
            if namespace or not clusters:
                raise
            warn(str(refusal))
    return clusters


def delete(name: str, /, *, namespace: str | None = None) -> None:
    """Deletes a cluster, once its runs have saved and stopped. Their folders and the volume stay.

    Args:
        name: A cluster that `create` has made.
        namespace: By default the kubeconfig's.

    Example:
        tunewell.cluster.delete("team")
    """
    with _refused_if_unanswered():
        api = None
        try:
            place = lookup.place_of(name, namespace)
            if place.is_on_kubernetes:
                api = Api(place.namespace)
                kuberay.require_ours(api, name)
            elif name not in here.names():
                raise Gone
        except Gone:
            hint = nearest(name, here.names())
            raise Refused(
                f"There is no cluster {name}.{hint} See `tunewell cluster list`."
            ) from None
        with suppress(Unanswered):
            _stop_runs(lookup.reach(place))
        if api:
            kuberay.delete(api, name)
        else:
            here.delete(name)


def _shared_credentials() -> dict[str, str]:
    """Returns the logins that all jobs on a cluster get. Other settings travel with each job."""
    return {
        name: value
        for name, value in lookup.credentials(TRACKERS).items()
        if is_secret(name, value) or name.endswith(("_USERNAME", "_HOST"))
    }


def _stop_runs(cluster: Cluster) -> None:
    for submission, path in _runs_on(cluster, only_active=True).items():
        say(f"Waiting for the run {path.name} to save and stop.")
        cluster.stop(submission)
    deadline = time.monotonic() + SECONDS_TO_SAVE
    while _runs_on(cluster, only_active=True) and time.monotonic() < deadline:
        time.sleep(1)

    # This is the last chance to learn how each has ended.
    for submission, path in _runs_on(cluster, only_active=False).items():
        with suppress(Refused):
            folder = RunFolder(path)
            ray_job = folder.read_ray() if is_run(path) else None
            if ray_job and ray_job.submission == submission:
                state.Follower(folder).status()


def _runs_on(cluster: Cluster, *, only_active: bool) -> dict[str, Path]:
    """Returns each run's path on the machine that submitted it, by its Ray job."""
    runs = {}
    for job in cluster.jobs():
        path = (job.get("metadata") or {}).get("tunewell_run")
        if path and (job["status"] in state.ACTIVE or not only_active):
            runs[job["submission_id"]] = Path(path)
    return runs


@contextmanager
def _refused_if_unanswered(advice: str = "") -> Iterator[None]:
    try:
        yield
    except Unanswered as error:
        raise Refused(f"Kubernetes can't do that: {error}.{advice}") from None
