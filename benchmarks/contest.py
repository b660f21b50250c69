"""One workload, trained by tunewell or by its peer."""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measure import peak_gib
from tunewell.hardware.cpu import matmul
from workloads import Workload


class Result(NamedTuple):
    speed: float  # examples a second
    gib: float


def precisions() -> list[str]:
    """The faster first. Even a CPU with bf16 instructions may multiply faster in fp32."""
    return ["bf16", "fp32"] if matmul.measured().bf16_speedup > 1 else ["fp32", "bf16"]


def ours(work: Workload, data: Path, *overrides: str) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        peak = peak_gib("-m", "tunewell", "train", *work.job(data, Path(scratch)), *overrides)
        lines = [*map(json.loads, Path(scratch, "ours/metrics.jsonl").read_text().splitlines())]
    if [line["examples"] for line in lines] != [work.batch] * work.steps:
        raise SystemExit("tunewell left rows out, so the two did not do the same work.")
    return Result(work.rate([line["seconds"] for line in lines]), peak)


def theirs(
    work: Workload, data: Path, tuning: str, python: str = sys.executable, seconds: float = 10**6
) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        work.job(data, Path(scratch))
        words = scratch, work.task, work.model, work.batch, work.length, *tuning.split()
        peak = peak_gib(Path(__file__).with_name("peer.py"), *words, python=python, seconds=seconds)
        return Result(work.rate(json.loads(Path(scratch, "seconds.json").read_text())), peak)
