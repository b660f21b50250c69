"""What a job does besides its steps: lasting, and using more workers."""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil

from contest import ours
from measure import header, row
from workloads import MINILM, WORKLOADS

TRAIN = [sys.executable, "-m", "tunewell", "train"]


def memory(data: Path) -> None:
    work, held = replace(WORKLOADS["intents"], model=MINILM, batch=4, steps=2000), {}
    with tempfile.TemporaryDirectory() as scratch:
        metrics = Path(scratch, "ours/metrics.jsonl")
        with psutil.Popen([*TRAIN, *work.job(data, Path(scratch))]) as process:
            while process.poll() is None:
                step = metrics.read_text().count("\n") if metrics.exists() else 0
                if 0 < step < work.steps:
                    held[step // 250] = max(held.get(step // 250, 0), process.memory_info().rss)
                time.sleep(1)
    header("steps up to", *(f"{250 * (part + 1):,}" for part in held))
    row("GiB", *(f"{size / 2**30:.3f}" for size in held.values()))


def workers(data: Path) -> None:
    header("workload", "examples/s: one worker on one core", "two on a core each", "ratio")
    for name in ("intents", "abstracts", "dolly"):
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            one, two = (ours(WORKLOADS[name].short(), data, f"compute.workers={n}") for n in (1, 2))
        row(f"`{name}`", *(f"{x:.2f}" for x in (one.speed, two.speed, two.speed / one.speed)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("part", choices=parts)
    asked = parser.parse_args()
    parts[asked.part](asked.data)
