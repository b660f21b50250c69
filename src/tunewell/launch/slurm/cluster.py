"""Queries Slurm for the cluster's nodes and a job's state. It doesn't need Slurm's accounting."""

import math
import re
import subprocess
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from tunewell.errors import Refused, listed, nearest
from tunewell.job.schema import Slurm
from tunewell.job.slurm_gpus import gpus_of
from tunewell.job.values import slurm_seconds
from tunewell.launch.slurm import environment, script

SECONDS_TO_ANSWER = 60
_MEBIBYTES = {"K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}


class Unanswered(Exception):
    """A Slurm command is missing, timed out or failed. The message has its error output."""


def command(*words: str, stdin: str = "", options: Collection[str] = ()) -> str:
    """Run a Slurm command and return its output. Raise `Unanswered` if it fails.

    `options` names the batch script's sbatch options. Environment variables that would override
    them are left out.
    """
    try:
        result = subprocess.run(
            words,
            input=stdin,
            env=environment.clean(options),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SECONDS_TO_ANSWER,
        )
    except FileNotFoundError:
        raise Unanswered(f"this machine has no {words[0]}") from None
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{words[0]} gave no answer") from None
    if result.returncode:
        message = " ".join(result.stderr.split()).rstrip(".")
        raise Unanswered(message or f"{words[0]} failed")
    return result.stdout


def on(clusters: str | None) -> list[str]:
    """Return the `--clusters` option for a Slurm command, or nothing for the local cluster."""
    return [f"--clusters={clusters}"] if clusters else []


def _table(program: str, clusters: str | None, *options: str) -> list[str]:
    """Returns the rows of `squeue` or `sinfo`, also of hidden partitions, without any heading."""
    printed = command(program, "--noheader", "--all", *on(clusters), *options)
    return [line for line in printed.splitlines() if "|" in line]


@dataclass(frozen=True)
class Entry:
    """A job's line in `squeue`."""

    state: str
    reason: str
    seconds_left: float


def entry(job_id: str, name: str | None = None, cluster: str | None = None) -> Entry | None:
    """Return a job's state from `squeue`, or None if Slurm has forgotten the job.

    The result is also None if the id now belongs to a job with another `name`.
    """
    try:
        rows = _table("squeue", cluster, "--states=all", f"--jobs={job_id}", "--format=%T|%L|%r|%j")
    except Unanswered as error:
        if "Invalid job id" in str(error):
            return None
        raise
    if not rows:
        return None
    state, time_left, reason, job_name = rows[0].split("|", 3)
    if name is not None and job_name.strip() != name.strip():
        return None
    return Entry(state, reason, _seconds_left(time_left))


def script_of(job_id: str, cluster: str | None) -> str | None:
    """Returns the path of the script with which a job was submitted."""
    rows = _table("squeue", cluster, "--states=all", f"--jobs={job_id}", "--format=|%o")
    return rows[0].partition("|")[2].strip() if rows else None


def _seconds_left(printed: str) -> float:
    if printed[:1].isdecimal():
        return slurm_seconds(printed)
    if printed == "INVALID":  # the limit has passed
        return 0
    return math.inf


@dataclass(frozen=True)
class Node:
    """A node's line in `sinfo`. A node in several partitions has one for each."""

    partition: str
    is_default: bool  # whether its partition is the default one
    cpus: int
    memory: int  # MiB
    gres: str
    time: str

    def gpus(self, gpu_type: str | None) -> int:
        """Count the node's GPUs of the given type, or all its GPUs if the type is None."""
        groups = re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?(?:no_consume:)?(\d+)(?=,|$)", self.gres)
        return sum(int(count) for name, count in groups if gpu_type in (None, name))

    def __str__(self) -> str:
        gres = f", {self.gres}" if self.gres else ""
        return f"{self.cpus} CPUs, {self.memory / 1024:.4g}G{gres}, time limit {self.time}"


def nodes(slurm: Slurm) -> list[Node]:
    """Lists the nodes of the cluster, or clusters, to which a job goes."""
    clusters = str(slurm.options.get("clusters", ""))
    rows = _table("sinfo", clusters, "--Node", "--format=%P|%c|%m|%G|%l")
    return [_parse_node(row) for row in rows]


def _parse_node(line: str) -> Node:
    partition, cpus, memory, gres, time = line.strip().split("|")
    return Node(
        partition=partition.rstrip("*"),
        is_default=partition.endswith("*"),
        cpus=int(cpus.rstrip("+")),
        memory=int(memory.rstrip("+")),
        gres=re.sub(r"\([^)]*\)", "", gres),  # "(null)", and the sockets that GPUs are near
        time=time,
    )


def offers(all_nodes: list[Node]) -> str:
    """Return a list of the cluster's kinds of node by partition, for an error message."""
    kinds = Counter((node.partition, str(node)) for node in all_nodes)
    lines = [f"\n  {name}: {count} x {kind}" for (name, kind), count in kinds.items()]
    return "The cluster offers:" + "".join(lines[:30])


def suitable_nodes(slurm: Slurm, all_nodes: list[Node]) -> list[Node]:
    """Return the nodes that can meet a job's Slurm request.

    If there are too few, raise `Refused` and name the first `slurm` key that can't be met.
    """
    partition = slurm.partition or str(slurm.options.get("partition", ""))
    candidates = all_nodes  # without a partition, the site may choose one by rules of its own
    if partition:
        candidates = _in_partitions(partition.split(","), all_nodes)

    gpus = gpus_of(slurm)
    memory = _mebibytes(slurm.memory)
    requirements: dict[str, Callable[[Node], bool]] = {
        "nodes": lambda node: True,
        "gpus_per_node": lambda node: node.gpus(gpus.type) >= gpus.number,
        "cpus_per_node": lambda node: node.cpus >= (script.cpus_asked(slurm) or 0),
        "memory": lambda node: node.memory >= memory,
        "time": lambda node: _allows_time(node, slurm),
    }
    for key, is_met_by in requirements.items():
        candidates = [node for node in candidates if is_met_by(node)]
        per_partition = Counter(node.partition for node in candidates)
        if max(per_partition.values(), default=0) < slurm.nodes:
            fix = "Ask for the limit at most: the run requeues itself. " if key == "time" else ""
            derived = {"gpus_per_node": gpus, "cpus_per_node": script.cpus_asked(slurm)}
            asked = derived.get(key, getattr(slurm, key))
            raise Refused(f"slurm.{key}={asked} can't be met. {fix}{offers(all_nodes)}")

    in_default = [node for node in candidates if node.is_default]
    if in_default and not partition:
        return in_default
    return candidates


def _in_partitions(partitions: list[str], all_nodes: list[Node]) -> list[Node]:
    known = list(dict.fromkeys(node.partition for node in all_nodes))
    unknown = [name for name in partitions if name not in known]
    if unknown:
        raise Refused(
            f"slurm.partition: there is no partition {unknown[0]}.{nearest(unknown[0], known)} "
            f"Choose from {listed(known)}. {offers(all_nodes)}"
        )
    return [node for node in all_nodes if node.partition in partitions]


def _mebibytes(memory: str | None) -> float:
    match = re.fullmatch(r"(\d+)([KMGT]?)", memory or "0")
    if match is None:
        return 0
    number, unit = match.groups()
    return int(number) * _MEBIBYTES[unit or "M"]


def _allows_time(node: Node, slurm: Slurm) -> bool:
    has_limit = node.time[:1].isdecimal()
    if not slurm.time or not has_limit or slurm.qos:  # a QOS may lift the partition's limit
        return True
    return slurm_seconds(node.time) >= slurm_seconds(slurm.time)
