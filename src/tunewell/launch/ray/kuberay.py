"""Ray clusters on Kubernetes: KubeRay's RayCluster, its Secret, and the volume for runs."""

import base64
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import quote

from tunewell.console import say
from tunewell.errors import Refused
from tunewell.launch.ray import manifest
from tunewell.launch.ray.jobs import Cluster, Gone, Unanswered
from tunewell.launch.ray.kubeapi import Api, Denied, Exists
from tunewell.launch.ray.manifest import GPU, OURS, Spec
from tunewell.launch.ray.shapes import NodeShape

SECONDS_FOR_THE_OPERATOR = 30
MAX_NODES = 1024


def create(api: Api, spec: Spec, credentials: dict[str, str]) -> dict[str, Any]:
    """Creates a cluster, its Secret, and its volume if need be. Returns its description."""
    try:
        resource = api.call("POST", "rayclusters", manifest.ray_cluster(spec))
    except Exists:
        raise Refused(f"There is a cluster {spec.name} already. Choose another name.") from None
    owner = {
        "name": resource["metadata"]["name"],
        "uid": resource["metadata"]["uid"],
        "apiVersion": resource["apiVersion"],
        "kind": resource["kind"],
    }
    metadata = {"name": manifest.secret_name(spec.name), "labels": OURS, "ownerReferences": [owner]}
    try:
        if credentials:
            _remove_secret(api, spec.name)
            api.call("POST", "secrets", {"metadata": metadata, "stringData": credentials})
        try:
            api.call("GET", f"persistentvolumeclaims/{spec.volume}")
        except Gone:
            api.call("POST", "persistentvolumeclaims", manifest.volume_claim(spec))
            say(f"Claimed the volume {spec.volume} for runs. It outlasts the cluster.")
    except Unanswered:
        with suppress(Unanswered):
            delete(api, spec.name)
        raise
    return _describe(api, resource)


def require_ours(api: Api, name: str) -> None:
    """Refuses a cluster that tunewell did not create."""
    if not _is_ours(api.call("GET", f"rayclusters/{quote(name, safe='')}")):
        raise Refused(f"tunewell did not create the cluster {name}. Delete it with kubectl.")


def _is_ours(resource: dict[str, Any]) -> bool:
    return bool(OURS.items() <= resource["metadata"].get("labels", {}).items())


def delete(api: Api, name: str) -> None:
    """Deletes a cluster and its Secret. The volume stays."""
    api.call("DELETE", f"rayclusters/{name}")
    _remove_secret(api, name)


def _remove_secret(api: Api, cluster: str) -> None:
    with suppress(Gone, Denied):  # it goes with its owner in any case
        path = f"secrets/{manifest.secret_name(cluster)}"
        if _is_ours(api.call("GET", path)):
            api.call("DELETE", path)


def describe_all(api: Api) -> list[dict[str, Any]]:
    """Returns the namespace's rows of `tunewell cluster list`."""
    return [_describe(api, resource) for resource in api.call("GET", "rayclusters")["items"]]


def reach(api: Api, name: str) -> Cluster:
    """Return a client of a cluster's Jobs API, through Kubernetes, so no port need be opened."""
    resource = api.call("GET", f"rayclusters/{name}")
    service = resource.get("status", {}).get("head", {}).get("serviceName") or f"{name}-head-svc"
    token = _ray_token(api, resource)

    def send(method: str, path: str, body: bytes | None, headers: dict[str, str]) -> Any:
        proxy = f"/api/v1/namespaces/{api.namespace}/services/{service}:dashboard/proxy"
        try:
            return api.send(method, proxy + path, body, headers)
        except Denied:
            raise
        except Unanswered as error:
            reason = _describe(api, resource).get("reason") or error
            raise Unanswered(f"its head is not up: {str(reason).rstrip('.')}") from None

    storage = manifest.STORAGE if _is_ours(resource) else None
    return Cluster(name, send, token, storage, _promised_nodes(resource))


def _ray_token(api: Api, resource: dict[str, Any]) -> str | None:
    """Reads the token that the operator has made for the cluster, if it has."""
    options = resource["spec"].get("authOptions")
    if options is None:
        return None
    secret_name = options.get("secretName") or resource["metadata"]["name"]
    try:
        secret = api.call("GET", f"secrets/{secret_name}")
    except Gone:
        return None
    return base64.b64decode(secret["data"]["auth_token"]).decode().strip()


def _promised_nodes(resource: dict[str, Any]) -> list[NodeShape]:
    """Return the size of each worker node that a RayCluster has or may autoscale to."""
    count_key = "maxReplicas" if resource["spec"].get("enableInTreeAutoscaling") else "replicas"
    promised = []
    for group in resource["spec"].get("workerGroupSpecs", ()):
        for _ in range(min(MAX_NODES, group.get(count_key, 0))):
            promised.append(_shape(group))
    return promised


def _limits(group: dict[str, Any]) -> dict[str, Any]:
    resources = group["template"]["spec"]["containers"][0].get("resources", {})
    return dict(resources.get("requests", {}) | resources.get("limits", {}))


def _shape(group: dict[str, Any]) -> NodeShape:
    limits = _limits(group)
    cpu = str(limits.get("cpu", 1))
    cpus = float(cpu[:-1]) / 1000 if cpu.endswith("m") else float(cpu)
    return NodeShape(int(cpus), int(limits.get(GPU, 0)))


def _describe(api: Api, resource: dict[str, Any]) -> dict[str, Any]:
    groups = resource["spec"].get("workerGroupSpecs") or [resource["spec"]["headGroupSpec"]]
    shape = _shape(groups[0])
    selector = groups[0]["template"]["spec"].get("nodeSelector", {})
    facts = {
        "name": resource["metadata"]["name"],
        "where": f"{api.context}/{api.namespace}",
        "nodes": sum(group.get("replicas", 1) for group in groups),
        "cpu": shape.cpus,
        "memory": _limits(groups[0]).get("memory"),
        "gpu": shape.gpus,
        "type": next(iter(selector.values()), None),
    }
    if "deletionTimestamp" in resource["metadata"]:
        return facts | {"state": "deleting"}
    state = resource.get("status", {}).get("state")
    if state == "suspended":
        return facts | {"state": state}
    reason = next(_obstacles(api, resource), None)
    if state == "ready" and reason is None:
        return facts | {"state": "running"}
    return facts | {"state": "pending", "reason": reason or "Its pods are starting."}


def _obstacles(api: Api, resource: dict[str, Any]) -> Iterator[str]:
    """Yields the reasons why a cluster is not up, the most telling first."""
    status = resource.get("status", {})
    pods = []
    with suppress(Denied):
        selector = f"labelSelector=ray.io%2Fcluster%3D{resource['metadata']['name']}"
        pods = api.call("GET", f"pods?{selector}")["items"]
    for pod in pods:
        yield from _pod_obstacles(pod["metadata"]["name"], pod.get("status", {}))
    for condition in status.get("conditions", ()):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            yield f"Its pods can't be created: {condition.get('message')}"
    if status.get("reason"):
        yield status["reason"]
    if not status and not pods:
        created = datetime.fromisoformat(resource["metadata"]["creationTimestamp"])
        if time.time() - created.timestamp() > SECONDS_FOR_THE_OPERATOR:
            yield (
                "No KubeRay operator has taken it up. "
                "Check that one runs and watches this namespace."
            )
        else:
            yield "Waiting for the KubeRay operator."


def _pod_obstacles(name: str, status: dict[str, Any]) -> Iterator[str]:
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            message = condition.get("message", "").partition(" preemption:")[0].rstrip(".")
            if "persistentvolumeclaim" in message.lower():
                fix = "The volume needs a storage class with ReadWriteMany: see --storage-class."
            else:
                fix = "Unless a node group is scaling up, ask for less or for another --type."
            yield f"No node takes {name}: {message}. {fix}"
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    for container in containers:
        waiting = container.get("state", {}).get("waiting", {}).get("reason", "")
        if "Image" in waiting:
            yield (
                f"The image {container['image']} can't be pulled ({waiting}). "
                "Build tunewell's Dockerfile, push it, and give it as --image."
            )
        elif waiting not in ("", "ContainerCreating", "PodInitializing"):
            cause = container.get("lastState", {}).get("terminated", {}).get("reason", waiting)
            yield f"{name} doesn't start: {cause}. See `kubectl logs {name}`."
