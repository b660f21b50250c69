"""Times a few real steps, and works out the whole run's time and peak memory from them."""

import math
import time
from typing import Any

import numpy as np
import torch

from tunewell import engines
from tunewell.console import muted
from tunewell.engines import Engine
from tunewell.engines.world import World
from tunewell.hardware import arena, machine
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.hardware.memory import GIB, OPTIMIZER_BYTES
from tunewell.job.values import seconds_of
from tunewell.models.network import Network
from tunewell.prepare.examples import Prepared
from tunewell.tasks.base import Coupled
from tunewell.training import attempt, microbatches

OWN_SHARE = 0.07  # of the run's time, that planning may take
MAX_SECONDS = 90
# Of a CPU's peak, as gaps open in the heap or in the arena; from benchmarks/planning.py.
LATER_GROWTH, ARENA_GROWTH = 1.2, 1.05
MAX_TIMED_STEPS = 8
DISK_BYTES_A_SECOND = 400e6


def measured(
    prepared: Prepared, compute_plan: ComputePlan, started: float
) -> tuple[ComputePlan, dict[str, float], int]:
    """The final choices, `seconds` and `peak_gib`, and how many steps were run."""
    job, train, plan = prepared.job, prepared.splits["train"], prepared.plan
    fetching = time.perf_counter()
    prepared.spec.source.root.weights()
    started += time.perf_counter() - fetching
    machine.forget_peak_memory()
    with muted():
        ready = attempt.loaded(prepared, compute_plan, World())
    engine = engines.start(ready.network, ready.compute_plan, job, World())
    if job.task == "dpo":
        train.labels = np.zeros((len(train), 2), np.float32)
    seconds = time.perf_counter() - started

    first = [
        _timed(engine, prepared, _heaviest(prepared, compute_plan))
        for _ in range(1 + 2 * engine.compiles)
    ]
    tokens, by_length = (
        plan.epochs * int(train.lengths.sum(dtype=np.int64)),
        np.argsort(train.lengths, kind="stable"),
    )
    rate, mean = first[-1][0] / first[-1][1], float(train.lengths.mean())
    timed: list[tuple[float, int, float]] = []
    while len(timed) < MAX_TIMED_STEPS:
        left = min(MAX_SECONDS, OWN_SHARE * rate * tokens) - (time.perf_counter() - started)
        size = _step_size(prepared, compute_plan, left / rate / mean)
        if timed and size * mean * rate > left:
            break
        # Evenly spaced by length, so that a few stand for all.
        places = np.arange(size) + (0.5 + 0.382 * len(timed)) % 1
        timed.append(_timed(engine, prepared, by_length[(places * len(train) / size).astype(int)]))
        rate = sum(each[0] for each in timed) / sum(each[1] for each in timed)
    update = sum(each[2] for each in timed) / len(timed)
    seconds += max(0.0, sum(a + c - rate * b - update for a, b, c in first))
    training = (rate * tokens) / compute_plan.workers + update * plan.steps
    seconds += training + _besides(engine, prepared, by_length, training) / compute_plan.workers

    found = {"seconds": seconds}
    if compute_plan.device == "cuda":
        found["peak_gib"] = torch.cuda.max_memory_reserved() / GIB
    elif compute_plan.device == "cpu":
        growth = ARENA_GROWTH if arena.installed() else LATER_GROWTH
        found["peak_gib"] = growth * machine.peak_memory() / GIB
    return ready.compute_plan, found, len(first) + len(timed)


def _heaviest(prepared: Prepared, compute_plan: ComputePlan) -> np.ndarray:
    """The work that sets the peak. It goes first, and bears what only a first step costs."""
    lengths, plan = prepared.splits["train"].lengths, prepared.plan
    if isinstance(prepared.task, Coupled):
        steps = map(plan.examples, range(1, min(plan.steps, 500) + 1))
        return max(steps, key=lambda chosen: lengths[chosen].sum())
    room = min(compute_plan.micro_batch_tokens, prepared.workload.step_tokens)
    longest = np.argsort(lengths, kind="stable")[::-1][:room]
    return longest[: max(1, int((lengths[longest].cumsum() <= room).sum()))]


def _step_size(prepared: Prepared, compute_plan: ComputePlan, affordable: float) -> int:
    """A part of a step will do, if it fills two passes and is no cheaper for being small."""
    lengths, plan = prepared.splits["train"].lengths, prepared.plan
    whole = len(lengths) * plan.epochs / plan.steps
    if (
        isinstance(prepared.task, Coupled)
        and compute_plan.kept_tokens < prepared.workload.step_tokens
    ):
        return math.ceil(whole)
    fewest = max(
        4, 2 * compute_plan.micro_batch_tokens * compute_plan.chips / float(lengths.mean())
    )
    return math.ceil(min(whole, max(fewest, affordable)))


def _timed(engine: Engine, prepared: Prepared, chosen: np.ndarray) -> tuple[float, int, float]:
    """The seconds of a step's passes, its tokens, and the seconds of its update."""
    train, started = prepared.splits["train"], time.perf_counter()
    share = 1 / float(train.weights[chosen].sum())
    engine.later(microbatches.gradients(engine, prepared.task, train.take(chosen), share, (0, 0)))()
    passed = time.perf_counter()
    engine.later(engine.update(1e-9))()
    return passed - started, int(train.lengths[chosen].sum()), time.perf_counter() - passed


def _besides(engine: Engine, prepared: Prepared, by_length: np.ndarray, training: float) -> float:
    """The seconds of evaluating, of scoring a reference, and of saving."""
    job, plan, splits = prepared.job, prepared.plan, prepared.splits

    def count(every: int | str) -> int:
        if isinstance(every, int):
            return math.ceil(plan.steps / every)
        return math.ceil(plan.epochs if every == "epoch" else training / seconds_of(every))

    evaluations = count(job.eval.every) * ("eval" in splits)
    before = job.task in ("dpo", "embed") or bool(job.eval.samples)
    times = {"train": min(1, plan.epochs) * (job.task == "dpo"), "eval": evaluations + before}
    tokens = sum(
        times.get(name, 1 + before) * int(each.lengths.sum()) for name, each in splits.items()
    )
    seconds = 0.0
    if tokens:
        train = splits["train"]
        few = max(
            1,
            int(
                engine.compute_plan.micro_batch_tokens
                * engine.compute_plan.chips
                / train.lengths.mean()
            ),
        )
        sample = train.take(by_length[((np.arange(few) + 0.5) * len(train) / few).astype(int)])
        for _ in range(1 + engine.compiles):
            started = time.perf_counter()
            microbatches.predict_batches(engine, _outputs, sample, None)
        seconds = tokens * (time.perf_counter() - started) / sum(map(len, sample))
    checkpoint = prepared.workload.trained * (4 + OPTIMIZER_BYTES[job.train.optimizer])
    written = checkpoint * max(evaluations, count(job.save.every)) + 4 * prepared.workload.trained
    return seconds + written * engine.compute_plan.workers / DISK_BYTES_A_SECOND


def _outputs(network: Network, batch: Any) -> torch.Tensor:
    work = {"classify": network.class_logits, "embed": network.embeddings}
    found = work.get(network.task, network.segment_losses)(batch)
    return found if network.task in ("classify", "sft") else found[: len(batch.examples)]
