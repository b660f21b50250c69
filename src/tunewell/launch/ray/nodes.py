"""On the cluster: a run's share of some nodes, and the actor that starts its workers on each."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tunewell.launch.ray.shapes import Shape

MAX_NODES = 1024


def shapes(promised: list[Shape]) -> list[Shape]:
    """The nodes that the cluster has, or all that its autoscaler or Kubernetes may start."""
    with suppress(AttributeError):  # Ray has no public way to ask
        groups = ray._private.state.state.get_cluster_config().node_group_configs
        if growing := [
            _shape(group.resources)
            for group in groups
            for _ in range(MAX_NODES if group.max_count < 0 else min(MAX_NODES, group.max_count))
        ]:
            return growing
    return promised or [_shape(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def _shape(resources: Any) -> Shape:
    return Shape(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


class Node:
    """The workers end with this actor, and it with the driver."""

    def survey(self, folder: str, paths: list[str]) -> dict[str, Any]:
        fault = None
        try:
            with tempfile.TemporaryFile(dir=folder):
                Path(folder, "job.yaml").stat()
        except OSError:
            fault = (
                f"can't write the run's folder, {folder}. "
                "Set ray.storage to a folder that all the cluster's nodes share"
            )
        for path in (path for path in paths if not Path(path).exists()):
            fault = fault or f"can't see {path}. Put it on storage that all nodes share"
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0), family=_family(address)) as probe:
            return {"address": address, "port": probe.getsockname()[1], "fault": fault}

    def start(self, words: list[str], env: dict[str, str], log: str, on_gpus: bool) -> None:
        own = {"TUNEWELL_PARENT": str(os.getpid())} | (
            {} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}
        )
        with Path(log).open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", *words],
                env=dict(os.environ) | env | own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def poll(self) -> int | None:
        return self._process.poll()


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class Placement:
    def __init__(self, shape: Shape, count: int) -> None:
        self.shape, self.count = shape, count
        bundle = {"CPU": float(shape.cpus)} | ({"GPU": float(shape.gpus)} if shape.gpus else {})
        self._group = ray.util.placement_group([bundle] * count, "STRICT_SPREAD")
        self._nodes: list[Any] = []

    def is_ready(self) -> bool:
        return bool(self._group.wait(1))

    def occupy(self) -> None:
        self._nodes = [
            ray.remote(Node)
            .options(
                num_cpus=self.shape.cpus,
                num_gpus=self.shape.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            )
            .remote()
            for index in range(self.count)
        ]

    def ask(self, method: str, arguments: list[tuple[Any, ...]], seconds: float) -> list[Any]:
        """Each node's answer. Raises `RayError` once one of them is lost."""
        calls = zip(self._nodes, arguments, strict=True)
        return list(ray.get([getattr(n, method).remote(*a) for n, a in calls], timeout=seconds))

    def release(self) -> None:
        for node in self._nodes:
            ray.kill(node)
        ray.util.remove_placement_group(self._group)
