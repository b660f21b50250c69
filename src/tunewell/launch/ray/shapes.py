"""Works out how many of each Ray node's CPUs and GPUs a job takes. The functions are pure."""

from collections import Counter
from typing import NamedTuple

from tunewell.errors import Refused, plural
from tunewell.job.schema import Compute, Ray

CPUS_PER_GPU = 8


class NodeShape(NamedTuple):
    """The CPUs and GPUs of a node, or of a part of one."""

    cpus: int
    gpus: int

    def __str__(self) -> str:
        if self.gpus:
            return f"{plural(self.cpus, 'CPU')} and {plural(self.gpus, 'GPU')}"
        return plural(self.cpus, "CPU")

    def holds(self, other: "NodeShape") -> bool:
        """Return whether this has at least as many CPUs and GPUs as `other`."""
        return self.cpus >= other.cpus and self.gpus >= other.gpus


class Share(NamedTuple):
    """What a run takes of each of its nodes, and how many workers it starts there."""

    shape: NodeShape
    workers: int


def share(ray: Ray, compute: Compute, nodes: list[NodeShape]) -> Share:
    """Choose the CPUs, GPUs and workers that a run takes on each node of a Ray cluster.

    If the `nodes` can't meet the request, the refusal names the job's key that asks for too much.
    """
    usable = [node for node in nodes if node.cpus]  # a head may have none

    def largest_on_enough_nodes(sizes: list[int], setting: str) -> int:
        if len(sizes) < ray.nodes:
            kinds = ", ".join(f"{count} x {node}" for node, count in Counter(usable).items())
            raise Refused(
                f"{setting} can't be met. The cluster has, or can grow to: "
                f"{kinds or 'no node'}. Ask for less, or create a larger cluster."
            )
        return sorted(sizes)[-ray.nodes]

    gpus = largest_on_enough_nodes([node.gpus for node in usable], f"ray.nodes={ray.nodes}")
    gpu_setting = f"ray.gpus_per_node={ray.gpus_per_node}"
    if ray.gpus_per_node is not None:
        gpus = ray.gpus_per_node
    elif compute.device == "cpu":
        gpus = 0
    elif gpus and isinstance(compute.workers, int):
        gpus = compute.workers
        gpu_setting = f"compute.workers={compute.workers}"
    elif compute.device == "cuda" and not gpus:
        gpus = 1
        gpu_setting = "compute.device=cuda"

    cpu_counts = [node.cpus for node in usable if node.gpus >= gpus]
    cpus = largest_on_enough_nodes(cpu_counts, gpu_setting)
    if ray.cpus_per_node:
        cpus = ray.cpus_per_node
        large_enough = [count for count in cpu_counts if count >= cpus]
        largest_on_enough_nodes(large_enough, f"ray.cpus_per_node={cpus}")
    elif gpus:
        cpus = min(cpus, CPUS_PER_GPU * gpus)

    if isinstance(compute.workers, int):
        workers = compute.workers
    elif compute.device == "cpu":
        workers = 1
    else:
        workers = gpus or 1
    return Share(NodeShape(cpus, gpus), workers)
