"""Reserves Ray nodes for a run, and starts its workers through an actor on each node."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tunewell.launch.ray.shapes import NodeShape

MAX_NODES = 1024


class Survey(NamedTuple):
    """A node's address, a free port on it, and any reason why it can't train the run."""

    address: str
    port: int  # a free one
    problem: str | None  # why it can't train the run


class Command(NamedTuple):
    """The process that a node is to start."""

    arguments: list[str]  # after `python -m`
    env: dict[str, str]
    log: str


def shapes(promised: list[NodeShape]) -> list[NodeShape]:
    """List the CPUs and GPUs of each node that the cluster has or can grow to.

    The autoscaler's configuration is preferred, then the `promised` nodes, and then the live ones.
    """
    autoscaled: list[NodeShape] = []
    with suppress(AttributeError):  # Ray has no public way to ask
        for group in ray._private.state.state.get_cluster_config().node_group_configs:
            is_unlimited = group.max_count < 0
            count = MAX_NODES if is_unlimited else min(MAX_NODES, group.max_count)
            autoscaled += [_shape(group.resources)] * count
    if autoscaled:
        return autoscaled
    return promised or [_shape(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def _shape(resources: Any) -> NodeShape:
    return NodeShape(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


class Node:
    """The Ray actor that starts one node's workers. They end with it, and it with the driver."""

    def survey(self, folder: str, paths: list[str]) -> Survey:
        """Check that this node can write `folder` and see `paths`, and find a free port."""
        address = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family) as probe:
            port = probe.getsockname()[1]
        return Survey(address, port, _find_problem(folder, paths))

    def start(self, command: Command) -> None:
        with Path(command.log).open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", *command.arguments],
                env=dict(os.environ) | command.env | {"TUNEWELL_PARENT": str(os.getpid())},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def poll(self) -> int | None:
        return self._process.poll()


def _find_problem(folder: str, paths: list[str]) -> str | None:
    try:
        with tempfile.TemporaryFile(dir=folder):
            Path(folder, "job.yaml").stat()
    except OSError:
        return (
            f"can't write the run's folder, {folder}. "
            "Set ray.storage to a folder that all the cluster's nodes share"
        )
    for path in paths:
        if not Path(path).exists():
            return f"can't see {path}. Put it on storage that all nodes share"
    return None


class Placement:
    """A Ray placement group that reserves `shape`'s CPUs and GPUs on each of `count` nodes.

    `survey`, `start` and `poll` go to all of them. They raise `RayError` once one is lost, or
    gives no answer within `timeout` seconds.
    """

    def __init__(self, shape: NodeShape, count: int) -> None:
        self.shape = shape
        self.count = count
        bundle = {"CPU": float(shape.cpus)}
        if shape.gpus:
            bundle["GPU"] = float(shape.gpus)
        self._group = ray.util.placement_group([bundle] * count, "STRICT_SPREAD")
        self._actors: list[Any] = []

    def is_ready(self) -> bool:
        """Return whether Ray has granted the reservation, waiting up to a second for it."""
        return bool(self._group.wait(1))

    def occupy(self) -> None:
        """Starts an actor on each node."""
        for index in range(self.count):
            actor_class = ray.remote(Node).options(
                num_cpus=self.shape.cpus,
                num_gpus=self.shape.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            )
            self._actors.append(actor_class.remote())

    def survey(self, folder: Path, paths: list[str], timeout: float) -> list[Survey]:
        """Has each node check that it can write `folder` and see `paths`."""
        calls = [actor.survey.remote(str(folder), paths) for actor in self._actors]
        return list(ray.get(calls, timeout=timeout))

    def start(self, commands: list[Command], timeout: float) -> None:
        """Starts one command on each node."""
        pairs = zip(self._actors, commands, strict=True)
        ray.get([actor.start.remote(command) for actor, command in pairs], timeout=timeout)

    def poll(self, timeout: float) -> list[int | None]:
        """Returns each command's exit status, or None while it runs."""
        return list(ray.get([actor.poll.remote() for actor in self._actors], timeout=timeout))

    def release(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        ray.util.remove_placement_group(self._group)
