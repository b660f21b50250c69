"""Validates the flags of `cluster create`, and builds Kubernetes resources, without any I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunewell.errors import Refused, quoted

RAY_VERSION = "2.61.0"  # as in the Dockerfile
STORAGE = "/mnt/runs"
GPU = "nvidia.com/gpu"
OURS = {"app.kubernetes.io/managed-by": "tunewell"}
HEAD = {"cpu": "2", "memory": "8Gi"}  # it checks and tokenizes a job's data, and trains nothing
_NAME = r"[a-z]([a-z0-9-]{0,33}[a-z0-9])?"
_NAMESPACE = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_LABEL = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_RESOURCE = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
_TAINT = rf"([a-z0-9.-]+/)?{_LABEL}(={_LABEL})?(:(NoSchedule|PreferNoSchedule|NoExecute))?"
_UNITS = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


@dataclass
class Spec:
    """The validated flags of `cluster create`.

    They are checked here, because Kubernetes would accept bad values and then start nothing.
    """

    name: str
    cpu: int
    memory: str
    gpu: int
    workers: int
    max_workers: int
    type: str | None
    type_label: str
    shared_memory: str | None
    volume: str
    volume_size: str
    storage_class: str | None
    image: str
    namespace: str | None
    pull_secrets: Sequence[str] = ()
    service_account: str | None = None
    tolerations: Sequence[str] = ()

    def __post_init__(self) -> None:
        _require(self.name, "The name", _NAME, "up to 35 of a-z, 0-9 and -")
        _require(self.namespace, "--namespace", _NAMESPACE, "up to 63 of a-z, 0-9 and -")
        _require(self.volume, "--volume", _RESOURCE, "a claim's name")
        _require(self.service_account, "--service-account", _RESOURCE, "an account's name")
        for secret in self.pull_secrets:
            _require(secret, "--pull-secret", _RESOURCE, "a Secret's name")
        for taint in self.tolerations:
            _require(taint, "--toleration", _TAINT, "a taint, as in team=ml:NoSchedule, or its key")
        _require(self.type, "--type", _LABEL, "a label's value, such as a10 or g5.4xlarge")
        _require(self.type_label, "--type-label", rf"([a-z0-9.-]+/)?{_LABEL}", "a label's key")
        _require(self.image, "--image", r"\w[\w.:/@-]*", "an image, such as team/tunewell:1")
        self.memory = _size(self.memory, "--memory")
        self.volume_size = _size(self.volume_size, "--volume-size")
        if self.shared_memory:
            self.shared_memory = _size(self.shared_memory, "--shared-memory")
            if bytes_of(self.shared_memory) >= bytes_of(self.memory):
                raise Refused("--shared-memory is a part of --memory. Give less than that.")
        if self.cpu < 1 or min(self.gpu, self.workers) < 0:
            raise Refused("--cpu counts from 1, and --gpu and --workers from 0. Give more.")
        if self.max_workers < max(1, self.workers):
            raise Refused("Give --workers from 1, or a --max-workers that is above it.")


def _require(value: str | None, what: str, pattern: str, expected: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.ASCII):
        raise Refused(f"{what} can't be {quoted(value)}. Give {expected}.")


def _size(written: str, flag: str) -> str:
    """Returns a size in Kubernetes' spelling: 64GB becomes 64G, and 64GiB becomes 64Gi."""
    match = re.fullmatch(r"([1-9]\d*) ?([MGT])(I?)B?", str(written).strip().upper(), re.ASCII)
    if not match:
        raise Refused(f"{flag} can't be {quoted(written)}. Give a size such as 64G or 64Gi.")
    number, prefix, binary = match.groups()
    return number + prefix + binary.lower()


def bytes_of(size: str) -> int:
    unit = size.lstrip("0123456789")
    return int(size.removesuffix(unit)) * _UNITS[unit]


def secret_name(cluster: str) -> str:
    return f"{cluster}-credentials"


def ray_cluster(spec: Spec) -> dict[str, Any]:
    """Build the KubeRay RayCluster resource for the cluster that `spec` describes."""
    size = {"cpu": str(spec.cpu), "memory": spec.memory}
    if spec.gpu:
        size[GPU] = str(spec.gpu)
    quarter_of_memory = f"{bytes_of(spec.memory) // 4 // 2**20}Mi"
    worker = _pod(spec, "ray-worker", size, spec.shared_memory or quarter_of_memory)
    if spec.type:
        worker["spec"]["nodeSelector"] = {spec.type_label: spec.type}
    if spec.gpu:
        worker["spec"].setdefault("tolerations", []).append(_toleration(f"{GPU}:NoSchedule"))
    store = {"object-store-memory": str(100 * 2**20)}  # no tensor passes through it
    metadata = {"name": spec.name, "labels": dict(OURS)}
    if spec.namespace:
        metadata["namespace"] = spec.namespace
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": metadata,
        "spec": {
            "rayVersion": RAY_VERSION,
            "authOptions": {"mode": "token"},
            "enableInTreeAutoscaling": spec.max_workers > spec.workers,
            "headGroupSpec": {
                "rayStartParams": {"num-cpus": "0", "num-gpus": "0"} | store,
                "template": _pod(spec, "ray-head", HEAD, "1Gi"),
            },
            "workerGroupSpecs": [
                {
                    "groupName": "workers",
                    "replicas": spec.workers,
                    "minReplicas": spec.workers,
                    "maxReplicas": spec.max_workers,
                    "rayStartParams": dict(store),
                    "template": worker,
                }
            ],
        },
    }


def _pod(spec: Spec, name: str, size: dict[str, str], shared_memory: str) -> dict[str, Any]:
    env = {
        "HF_HOME": f"{STORAGE}/.cache/huggingface",
        "TUNEWELL_CACHE": f"{STORAGE}/.cache/tunewell",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    container = {
        "name": name,
        "image": spec.image,
        "resources": {"requests": dict(size), "limits": dict(size)},
        "env": [{"name": key, "value": value} for key, value in env.items()],
        "envFrom": [{"secretRef": {"name": secret_name(spec.name), "optional": True}}],
        "volumeMounts": [
            {"name": "runs", "mountPath": STORAGE},
            {"name": "shared-mem", "mountPath": "/dev/shm"},
        ],
    }
    volumes = [
        {"name": "runs", "persistentVolumeClaim": {"claimName": spec.volume}},
        {"name": "shared-mem", "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory}},
    ]
    owner = {"fsGroup": 1000, "fsGroupChangePolicy": "OnRootMismatch"}
    pod: dict[str, Any] = {"containers": [container], "volumes": volumes, "securityContext": owner}
    if spec.pull_secrets:
        pod["imagePullSecrets"] = [{"name": secret} for secret in spec.pull_secrets]
    if spec.service_account:
        pod["serviceAccountName"] = spec.service_account
    if spec.tolerations:
        pod["tolerations"] = [_toleration(taint) for taint in spec.tolerations]
    return {"spec": pod}


def _toleration(taint: str) -> dict[str, str]:
    """Build the Kubernetes toleration for a taint that is written as KEY=VALUE:EFFECT.

    A value or an effect that is left out matches any.
    """
    key_and_value, _, effect = taint.partition(":")
    key, _, value = key_and_value.partition("=")
    toleration = {"key": key, "operator": "Equal" if value else "Exists"}
    if value:
        toleration["value"] = value
    if effect:
        toleration["effect"] = effect
    return toleration


def volume_claim(spec: Spec) -> dict[str, Any]:
    """Returns the PersistentVolumeClaim that holds the runs and the caches."""
    claim: dict[str, Any] = {
        "accessModes": ["ReadWriteMany"],
        "resources": {"requests": {"storage": spec.volume_size}},
    }
    if spec.storage_class:
        claim["storageClassName"] = spec.storage_class
    return {"metadata": {"name": spec.volume, "labels": dict(OURS)}, "spec": claim}
