"""Asks Slurm's commands what the cluster offers and how a job stands. Needs no accounting."""

import math
import re
import subprocess
from collections import Counter
from dataclasses import dataclass

from tunewell.errors import Refused, listed, nearest
from tunewell.job.schema import Slurm
from tunewell.job.values import slurm_seconds
from tunewell.launch.slurm.script import gpus_of

SECONDS_TO_ANSWER = 60
_MEBIBYTES = {"K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}


class Unanswered(Exception):
    """A command of Slurm's is missing, or failed. The message is its own."""


def command(*words: str, given: str | None = None) -> str:
    try:
        done = subprocess.run(
            words, input=given or "", capture_output=True, text=True, errors="replace",
            timeout=SECONDS_TO_ANSWER,
        )  # fmt: skip
    except FileNotFoundError:
        raise Unanswered(f"this machine has no {words[0]}") from None
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{words[0]} gave no answer") from None
    if done.returncode:
        raise Unanswered(" ".join(done.stderr.split()).rstrip(".") or f"{words[0]} failed")
    return done.stdout


@dataclass(frozen=True)
class Entry:
    state: str
    reason: str
    seconds_left: float


def entry(job_id: str, name: str | None = None) -> Entry | None:
    """None once Slurm has forgotten the job, or has given its number to one of another name."""
    try:
        printed = command(
            "squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%L|%r|%j"
        )
    except Unanswered as error:
        if "Invalid job id" in str(error):
            return None
        raise
    if not printed.strip():
        return None
    state, left, reason, own = printed.splitlines()[0].split("|", 3)
    seconds = slurm_seconds(left) if left[:1].isdecimal() else 0 if left == "INVALID" else math.inf
    return Entry(state, reason, seconds) if name is None or own.strip() == name.strip() else None


@dataclass(frozen=True)
class Node:
    partition: str
    is_default: bool
    cpus: int
    memory: int  # MiB
    gres: str
    time: str

    def gpus(self, kind: str | None) -> int:
        found = re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?(?:no_consume:)?(\d+)(?=,|$)", self.gres)
        return sum(int(count) for own, count in found if kind in (None, own))

    def __str__(self) -> str:
        gres = f", {self.gres}" if self.gres else ""
        return f"{self.cpus} CPUs, {self.memory / 1024:.4g}G{gres}, time limit {self.time}"


def nodes() -> list[Node]:
    found = []
    for line in command("sinfo", "--noheader", "--Node", "--format=%P|%c|%m|%G|%l").splitlines():
        partition, cpus, memory, gres, time = line.strip().split("|")
        sizes = (int(size.rstrip("+")) for size in (cpus, memory))
        gres = re.sub(r"\([^)]*\)", "", gres)  # "(null)", and the sockets that GPUs are near
        found.append(Node(partition.rstrip("*"), partition.endswith("*"), *sizes, gres, time))  # type: ignore[call-arg,arg-type]
    return found


def offers(every: list[Node]) -> str:
    kinds = Counter((node.partition, str(node)) for node in every)
    lines = [f"\n  {name}: {count} x {kind}" for (name, kind), count in kinds.items()]
    return "The cluster offers:" + "".join(lines[:30])


def fitting(slurm: Slurm, every: list[Node]) -> list[Node]:
    """The nodes that can meet the request. Refuses, by the first key that leaves too few."""
    names = list(dict.fromkeys(node.partition for node in every))
    asked = slurm.partition or str(slurm.options.get("partition", ""))
    for name in set(asked.split(",")) - set(names) if asked else ():
        raise Refused(
            f"slurm.partition: there is no partition {name}.{nearest(name, names)} "
            f"Choose from {listed(names)}. {offers(every)}"
        )
    # Without a partition, the site may choose one by rules of its own.
    left = [node for node in every if not asked or node.partition in asked.split(",")]
    kind, gpus = gpus_of(slurm)
    size = re.fullmatch(r"(\d+)([KMGT]?)", slurm.memory or "0")
    memory = int(size[1]) * _MEBIBYTES[size[2] or "M"] if size else 0
    seconds = slurm_seconds(slurm.time) if slurm.time else 0
    tests = {
        "nodes": lambda node: True,
        "gpus_per_node": lambda node: node.gpus(kind) >= gpus,
        "cpus_per_node": lambda node: node.cpus >= (slurm.cpus_per_node or 0),
        "memory": lambda node: node.memory >= memory,
        # A QOS may lift the partition's limit.
        "time": lambda node: (
            slurm.qos or not node.time[:1].isdecimal() or slurm_seconds(node.time) >= seconds
        ),
    }
    for key, test in tests.items():
        left = list(filter(test, left))
        if max(Counter(node.partition for node in left).values(), default=0) < slurm.nodes:
            fix = "Ask for the limit at most: the run requeues itself. " if key == "time" else ""
            raise Refused(f"slurm.{key}={getattr(slurm, key)} can't be met. {fix}{offers(every)}")
    return [node for node in left if node.is_default and not asked] or left
