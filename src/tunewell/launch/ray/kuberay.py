"""Ray clusters on Kubernetes: KubeRay's RayCluster, its Secret, and the volume for runs."""

import base64
import re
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
from tunewell.launch.ray.shapes import Shape

SECONDS_FOR_THE_OPERATOR = 30
MAX_NODES = 1024


def create(api: Api, spec: Spec, credentials: dict[str, str]) -> dict[str, Any]:
    try:
        made = api.call("POST", "rayclusters", manifest.ray_cluster(spec))
    except Exists:
        raise Refused(f"There is a cluster {spec.name} already. Choose another name.") from None
    owner = {key: made["metadata"][key] for key in ("name", "uid")}
    owner |= {key: made[key] for key in ("apiVersion", "kind")}
    about = {"name": manifest.secret_name(spec.name), "labels": OURS, "ownerReferences": [owner]}
    try:
        if credentials:
            _remove_secret(api, spec.name)
            api.call("POST", "secrets", {"metadata": about, "stringData": credentials})
        try:
            api.call("GET", f"persistentvolumeclaims/{spec.volume}")
        except Gone:
            api.call("POST", "persistentvolumeclaims", manifest.volume_claim(spec))
            say(f"Claimed the volume {spec.volume} for runs. It outlasts the cluster.")
    except Unanswered:
        with suppress(Unanswered):
            delete(api, spec.name)
        raise
    return _described(api, made)


def require_ours(api: Api, name: str) -> None:
    if not _is_ours(api.call("GET", f"rayclusters/{quote(name, safe='')}")):
        raise Refused(f"tunewell did not create the cluster {name}. Delete it with kubectl.")


def _is_ours(found: dict[str, Any]) -> bool:
    return bool(OURS.items() <= found["metadata"].get("labels", {}).items())


def delete(api: Api, name: str) -> None:
    api.call("DELETE", f"rayclusters/{name}")
    _remove_secret(api, name)


def _remove_secret(api: Api, cluster: str) -> None:
    with suppress(Gone, Denied):  # it goes with its owner in any case
        path = f"secrets/{manifest.secret_name(cluster)}"
        if _is_ours(api.call("GET", path)):
            api.call("DELETE", path)


def described(api: Api) -> list[dict[str, Any]]:
    return [_described(api, found) for found in api.call("GET", "rayclusters")["items"]]


def reach(api: Api, name: str) -> Cluster:
    """Through the API server, so that no port need be forwarded or opened."""
    found = api.call("GET", f"rayclusters/{name}")
    service = found.get("status", {}).get("head", {}).get("serviceName") or f"{name}-head-svc"
    token, options = None, found["spec"].get("authOptions")
    with suppress(Gone):
        if options is not None:
            secret = api.call("GET", f"secrets/{options.get('secretName') or name}")
            token = base64.b64decode(secret["data"]["auth_token"]).decode().strip()

    def send(method: str, path: str, body: bytes | None, headers: dict[str, str]) -> Any:
        proxy = f"/api/v1/namespaces/{api.namespace}/services/{service}:dashboard/proxy"
        try:
            return api.send(method, proxy + path, body, headers)
        except Denied:
            raise
        except Unanswered as error:
            why = _described(api, found).get("reason") or error
            raise Unanswered(f"its head is not up: {str(why).rstrip('.')}") from None

    grows = found["spec"].get("enableInTreeAutoscaling")
    promised = [
        _shape(group)
        for group in found["spec"].get("workerGroupSpecs", ())
        for _ in range(min(MAX_NODES, group.get("maxReplicas" if grows else "replicas", 0)))
    ]
    return Cluster(name, send, token, manifest.STORAGE if _is_ours(found) else None, promised)


def _limits(group: dict[str, Any]) -> dict[str, Any]:
    resources = group["template"]["spec"]["containers"][0].get("resources", {})
    return dict(resources.get("requests", {}) | resources.get("limits", {}))


def _shape(group: dict[str, Any]) -> Shape:
    limits = _limits(group)
    cpu = str(limits.get("cpu", 1))
    cpus = float(cpu[:-1]) / 1000 if cpu.endswith("m") else float(cpu)
    return Shape(int(cpus), int(limits.get(GPU, 0)))


def _described(api: Api, found: dict[str, Any]) -> dict[str, Any]:
    groups = found["spec"].get("workerGroupSpecs") or [found["spec"]["headGroupSpec"]]
    shape, selector = _shape(groups[0]), groups[0]["template"]["spec"].get("nodeSelector", {})
    facts = {
        "name": found["metadata"]["name"],
        "where": f"{api.context}/{api.namespace}",
        "nodes": sum(group.get("replicas", 1) for group in groups),
        "cpu": shape.cpus,
        "memory": _limits(groups[0]).get("memory"),
        "gpu": shape.gpus,
        "type": next(iter(selector.values()), None),
    }
    if "deletionTimestamp" in found["metadata"]:
        return facts | {"state": "deleting"}
    state = found.get("status", {}).get("state")
    if state == "suspended":
        return facts | {"state": state}
    reason = next(_obstacles(api, found), None)
    if state == "ready" and reason is None:
        return facts | {"state": "running"}
    return facts | {"state": "pending", "reason": reason or "Its pods are starting."}


def _obstacles(api: Api, found: dict[str, Any]) -> Iterator[str]:
    """The most telling first."""
    status, pods = found.get("status", {}), []
    with suppress(Denied):
        selector = f"labelSelector=ray.io%2Fcluster%3D{found['metadata']['name']}"
        pods = api.call("GET", f"pods?{selector}")["items"]
    for pod in pods:
        yield from _about_pod(pod["metadata"]["name"], pod.get("status", {}))
    for condition in status.get("conditions", ()):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            yield f"Its pods can't be created: {condition.get('message')}"
    if status.get("reason"):
        yield status["reason"]
    if not status and not pods:
        age = (
            time.time() - datetime.fromisoformat(found["metadata"]["creationTimestamp"]).timestamp()
        )
        yield (
            "No KubeRay operator has taken it up. Check that one runs and watches this namespace."
            if age > SECONDS_FOR_THE_OPERATOR
            else "Waiting for the KubeRay operator."
        )


def _about_pod(name: str, status: dict[str, Any]) -> Iterator[str]:
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            said = condition.get("message", "").partition(" preemption:")[0].rstrip(".")
            fix = (
                "The volume needs a storage class with ReadWriteMany: see --storage-class."
                if re.search("persistentvolumeclaim", said, re.IGNORECASE)
                else "Unless a node group is scaling up, ask for less or for another --type."
            )
            yield f"No node takes {name}: {said}. {fix}"
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = each.get("state", {}).get("waiting", {}).get("reason", "")
        if "Image" in waiting:
            yield (
                f"The image {each['image']} can't be pulled ({waiting}). "
                "Build tunewell's Dockerfile, push it, and give it as --image."
            )
        elif waiting not in ("", "ContainerCreating", "PodInitializing"):
            last = each.get("lastState", {}).get("terminated", {}).get("reason", waiting)
            yield f"{name} doesn't start: {last}. See `kubectl logs {name}`."
