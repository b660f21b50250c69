"""Converts each of sbatch's ways of requesting GPUs to a number of GPUs per node."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tunewell.errors import Refused, quoted
from tunewell.job.schema import Slurm

# sbatch's options that ask for GPUs, and then those that may ask for other resources too.
GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "ntasks-per-gpu")
RESOURCE_OPTIONS = ("gres", "tres-per-task")
_GPU_RESOURCE = re.compile(r"(?:gres[/:])?gpu(?:[:=](.*))?")


class Gpus(NamedTuple):
    """The type and number of GPUs that a job requests on each node."""

    type: str | None
    number: int

    def __str__(self) -> str:
        return f"{self.type}:{self.number}" if self.type else str(self.number)


def gpus_of(slurm: Slurm) -> Gpus:
    """Return the GPUs per node, from `slurm.gpus_per_node` or else from `slurm.options`.

    Raise `Refused` if the two disagree.
    """
    in_options = requested({**slurm.options, "nodes": slurm.nodes})
    if not slurm.gpus_per_node:
        return in_options or Gpus(None, 0)
    own = _parse(slurm.gpus_per_node, "gpus-per-node")
    if in_options and in_options.number != own.number:
        raise Refused(
            f"slurm.gpus_per_node is {own}, and slurm.options asks for {in_options} on each node. "
            "Keep one of the two."
        )
    return Gpus(own.type or (in_options.type if in_options else None), own.number)


def requested(options: Mapping[str, Any]) -> Gpus | None:
    """Return the GPUs per node that sbatch options request, or None if they request none.

    `options` is keyed by the options' long names, such as `gpus-per-task`.
    """
    nodes = _number(options, "nodes")
    per_node = options.get("gpus-per-node") or _among_resources(options.get("gres"))
    per_task = options.get("gpus-per-task") or _among_resources(options.get("tres-per-task"))
    if per_node:
        return _parse(per_node, "gpus-per-node")
    if options.get("gpus"):
        gpu_type, total = _parse(options["gpus"], "gpus")
        return Gpus(gpu_type, _evenly(total, nodes, "GPUs"))
    if per_task:
        gpu_type, number = _parse(per_task, "gpus-per-task")
        return Gpus(gpu_type, number * tasks_per_node(options))
    if options.get("gpus-per-socket"):
        if "sockets-per-node" not in options:
            raise Refused("Slurm's --gpus-per-socket needs --sockets-per-node. Add it.")
        gpu_type, number = _parse(options["gpus-per-socket"], "gpus-per-socket")
        return Gpus(gpu_type, number * _number(options, "sockets-per-node"))
    if options.get("ntasks-per-gpu"):
        return Gpus(None, max(1, tasks_per_node(options) // _number(options, "ntasks-per-gpu")))
    return None


def tasks_per_node(options: Mapping[str, Any]) -> int:
    if "ntasks" in options and "ntasks-per-node" not in options:
        return _evenly(_number(options, "ntasks"), _number(options, "nodes"), "tasks")
    return _number(options, "ntasks-per-node")


def without_gpus(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the sbatch options with every request for GPUs removed."""
    rest = {name: value for name, value in options.items() if name not in GPU_OPTIONS}
    for name in RESOURCE_OPTIONS:
        resources = str(rest.pop(name, None) or "").split(",")
        others = [each for each in resources if each and not _GPU_RESOURCE.fullmatch(each)]
        if others:
            rest[name] = ",".join(others)
    return rest


def _among_resources(resources: Any) -> str | None:
    """Return the GPU part of a resource list, such as H100:8 from gpu:H100:8,scratch:10."""
    matches = filter(None, map(_GPU_RESOURCE.fullmatch, str(resources or "").split(",")))
    return ",".join((match[1] or "1").replace("=", ":") for match in matches) or None


def _parse(written: Any, option: str) -> Gpus:
    match = re.fullmatch(r"(?:([\w.-]+):)?(\d+)|([\w.-]+)", str(written))
    if not match or written is True:
        raise Refused(
            f"Slurm's --{option} can't be {quoted(written)}. "
            "Give a number, or one type and a number, as in H100:8."
        )
    return Gpus(match[1] or match[3], int(match[2] or 1))


def _number(options: Mapping[str, Any], name: str) -> int:
    written = str(options.get(name, 1))
    if not written.isdecimal() or not int(written):
        raise Refused(f"Slurm's --{name} can't be {quoted(written)} here. Give one number.")
    return int(written)


def _evenly(total: int, nodes: int, what: str) -> int:
    if total % nodes:
        raise Refused(
            f"{total} {what} can't be spread evenly over {nodes} nodes, and each node runs as many "
            f"workers. Ask for a multiple of {nodes}."
        )
    return total // nodes
