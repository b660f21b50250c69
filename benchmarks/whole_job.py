"""What a job does besides its steps: starting, evaluating, lasting, and using more workers."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from contest import ours
from measure import header, peak_gib, row, spread
from workloads import MINILM, WORKLOADS

TRAIN = [sys.executable, "-m", "tunewell", "train"]
LOAD = """
import sys, torch, transformers as t
auto = t.AutoModelForCausalLM if sys.argv[2] == "sft" else t.AutoModelForSequenceClassification
for each in (t.AutoTokenizer, auto):
    each.from_pretrained(sys.argv[1], local_files_only=True)
print("Loaded", file=sys.stderr, flush=True)
"""


def seconds_until(start: str, command: list[str]) -> float:
    """Until a line of its standard error starts so."""
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr or () if line.startswith(start))
        seconds = time.perf_counter() - started
        process.kill()
    return seconds


def start(data: Path) -> None:
    header("workload", "seconds: to import and load", "to the first step", "difference")
    for name in ("intents", "dolly"):
        work, pairs = WORKLOADS[name], []
        with tempfile.TemporaryDirectory() as scratch:
            job = work.job(data, Path(scratch))
            for repeat in range(4):  # the first warms the caches
                plain = seconds_until("Loaded", [sys.executable, "-c", LOAD, work.model, work.task])
                own = seconds_until("Training: step 1/", [*TRAIN, *job, f"name={repeat}"])
                with Path(scratch, str(repeat), "metrics.jsonl").open() as lines:
                    own -= json.loads(next(lines))["seconds"]
                pairs.append((plain, own, own - plain))
        row(f"`{name}`", *map(spread, zip(*pairs[1:], strict=True)))


def timed(work: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def inference(data: Path) -> None:
    """Each from the files to the answers, in a process that has imported the libraries."""
    import datasets
    import transformers

    import tunewell.inference.prediction
    import tunewell.inference.scoring

    def trainer(folder: Path, rows: list[dict[str, str]]) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        encoded = datasets.Dataset.from_dict(tokenizer([r["text"] for r in rows], truncation=True))
        arguments = transformers.TrainingArguments(folder.parent, use_cpu=True, disable_tqdm=True)
        transformers.Trainer(model, arguments, processing_class=tokenizer).predict(encoded)

    header("workload", "rows/s: Trainer.predict", "eval", "ratio", "predict", "ratio")
    for name in ("intents", "abstracts"):
        work = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as scratch:
            peak_gib(*TRAIN[1:], *work.job(data, Path(scratch)), "train.steps=1")
            run, file, rows = Path(scratch, "ours"), f"{scratch}/rows.jsonl", work.rows(data)
            plain, cells = timed(trainer, run / "model", rows), []
            for verb in (tunewell.eval, tunewell.predict):
                seconds = timed(verb, run, file)
                cells += [f"{len(rows) / seconds:.1f}", f"{plain / seconds:.1f}"]
        row(f"`{name}`", f"{len(rows) / plain:.1f}", *cells)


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
    parts = {part.__name__: part for part in (start, inference, memory, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("part", choices=parts)
    asked = parser.parse_args()
    parts[asked.part](asked.data)
