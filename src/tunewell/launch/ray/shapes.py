"""The sizes of nodes, and what a job takes of each. Pure functions."""

from collections import Counter
from typing import NamedTuple

from tunewell.errors import Refused
from tunewell.job.schema import Compute, Ray

CPUS_PER_GPU = 8


class Shape(NamedTuple):
    cpus: int
    gpus: int

    def __str__(self) -> str:
        return f"{self.cpus} CPUs" + (f" and {self.gpus} GPUs" if self.gpus else "")

    def holds(self, other: "Shape") -> bool:
        return self.cpus >= other.cpus and self.gpus >= other.gpus


def share(ray: Ray, compute: Compute, nodes: list[Shape]) -> tuple[Shape, int]:
    """What the run takes of each node, and its workers there. Refuses what `nodes` can't meet."""
    left = [node for node in nodes if node.cpus]
    kinds = ", ".join(f"{count} x {node}" for node, count in Counter(left).items())

    def most(sizes: list[int], key: str, asked: object) -> int:
        """The largest size that enough nodes have."""
        if len(sizes) < ray.nodes:
            raise Refused(
                f"{key}={asked} can't be met. The cluster has, or can grow to: "
                f"{kinds or 'no node'}. Ask for less, or create a larger cluster."
            )
        return sorted(sizes)[-ray.nodes]

    gpus = most([node.gpus for node in left], "ray.nodes", ray.nodes)
    fixed = compute.workers if isinstance(compute.workers, int) else None
    key, asked = "ray.gpus_per_node", ray.gpus_per_node
    if asked is not None:
        gpus = asked
    elif compute.device == "cpu":
        gpus = 0
    elif gpus and fixed:
        key, asked, gpus = "compute.workers", fixed, fixed
    elif compute.device == "cuda" and not gpus:
        key, asked, gpus = "compute.device", "cuda", 1  # type: ignore[assignment]
    left = [node for node in left if node.gpus >= gpus]
    cpus = most([node.cpus for node in left], key, asked)
    if ray.cpus_per_node:
        cpus = ray.cpus_per_node
        most([node.cpus for node in left if node.cpus >= cpus], "ray.cpus_per_node", cpus)
    elif gpus:
        cpus = min(cpus, CPUS_PER_GPU * gpus)
    return Shape(cpus, gpus), fixed or (gpus if compute.device != "cpu" else 0) or 1
