"""Times a few real steps, and works out the whole run's time and peak memory from them."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from tunewell import engines
from tunewell.console import muted
from tunewell.engines import Engine
from tunewell.engines.world import World
from tunewell.hardware import machine
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.hardware.cpu import arena
from tunewell.hardware.memory import GIB, OPTIMIZER_BYTES
from tunewell.job.values import seconds_of
from tunewell.models.batch import Batch
from tunewell.models.network import Network
from tunewell.prepare.examples import Prepared
from tunewell.tasks.base import CoupledTask, has_reference
from tunewell.training import folds, microbatches, setup
from tunewell.training.frozen import baseline, linear_probe
from tunewell.training.runner import EngineRunner
from tunewell.training.trainer import forward_backward

PLANNING_SHARE = 0.07  # Planning may take this share of the run's time.
MAX_SECONDS = 90
MAX_TIMED_STEPS = 8
STEPS_TO_COMPILE = 3  # An engine that compiles reaches full speed after this many steps.
# Over a run, fragmentation raises a CPU's peak memory by these factors, on the ordinary heap and
# with our arena allocator. They come from benchmarks/planning.py.
HEAP_GROWTH, ARENA_GROWTH = 1.2, 1.05
DISK_BYTES_A_SECOND = 400e6


@dataclass(frozen=True)
class Measurement:
    """A run's time and peak memory, extrapolated from a few timed steps."""

    compute_plan: ComputePlan  # without the options that the model turned out not to support
    seconds: float  # of the whole run
    peak_gib: float | None
    steps: int  # the number of timed steps


@dataclass(frozen=True)
class _TimedStep:
    tokens: int
    gradient_seconds: float
    update_seconds: float


@dataclass(frozen=True)
class _Pace:
    """The speed of training: the time for a token's gradients, and for an optimizer update."""

    seconds_a_token: float
    seconds_an_update: float

    @classmethod
    def of(cls, steps: list[_TimedStep]) -> "_Pace":
        tokens = sum(step.tokens for step in steps)
        return cls(
            sum(step.gradient_seconds for step in steps) / tokens,
            sum(step.update_seconds for step in steps) / len(steps),
        )

    def excess(self, step: _TimedStep) -> float:
        """Return how many seconds longer a step took than it would have at this speed."""
        expected = self.seconds_a_token * step.tokens + self.seconds_an_update
        return step.gradient_seconds + step.update_seconds - expected


def measure(prepared: Prepared, compute_plan: ComputePlan, started: float) -> Measurement:
    """Load the model, time a few training steps, and estimate the run's time and peak memory.

    `started` is the `perf_counter` time at which preparation began. A real run would prepare too,
    so that time counts toward the estimate.
    """
    download_started = time.perf_counter()
    prepared.spec.source.root.weights()
    started += time.perf_counter() - download_started  # A run won't download them again.
    machine.forget_peak_memory()
    loading_started = time.perf_counter()
    engine = _start_engine(prepared, compute_plan)
    loading_seconds = time.perf_counter() - loading_started
    startup_seconds = time.perf_counter() - started

    # The heaviest work goes first: it sets the peak, and bears what only a first step costs.
    heaviest = _heaviest(prepared, compute_plan)
    repeats = STEPS_TO_COMPILE if engine.compiles else 1
    first_steps = [_time_step(engine, prepared, heaviest) for _ in range(repeats)]
    typical_steps = _time_typical_steps(engine, prepared, _Pace.of(first_steps[-1:]), started)
    pace = _Pace.of(typical_steps)

    workers = compute_plan.workers
    warmup_seconds = max(0.0, sum(pace.excess(step) for step in first_steps))
    training_seconds = pace.seconds_a_token * _training_tokens(prepared) / workers
    training_seconds += pace.seconds_an_update * prepared.plan.steps
    seconds = startup_seconds + warmup_seconds + training_seconds
    seconds += _scoring_seconds(engine, prepared, training_seconds) / workers
    seconds += _saving_seconds(prepared, training_seconds)
    if of_folds := prepared.facts.get("folds"):  # The final model is loaded again after them.
        seconds += training_seconds * of_folds["steps"] / prepared.plan.steps
        seconds += loading_seconds * (of_folds["count"] + 1)
    steps = len(first_steps) + len(typical_steps)
    return Measurement(engine.compute_plan, seconds, _peak_gib(compute_plan.device), steps)


def _start_engine(prepared: Prepared, compute_plan: ComputePlan) -> Engine:
    with muted():
        ready = setup.load_network(prepared, compute_plan, World())
    if has_reference(prepared.task):  # Zeros stand in for the reference model's scores.
        train = prepared.splits["train"]
        train.labels = np.zeros((len(train), prepared.task.reference_width), np.float32)
    return engines.start(ready.network, ready.compute_plan, prepared.job, World())


def _time_step(engine: Engine, prepared: Prepared, positions: np.ndarray) -> _TimedStep:
    """Time the forward and backward pass and the update for the examples at `positions`."""
    train, task, started = prepared.splits["train"], prepared.task, time.perf_counter()
    runner = EngineRunner(engine, task, is_dry_run=True)
    examples = task.prepare_step(runner, train.take(positions), prepared.job.train.seed, 1).examples
    sums = forward_backward(engine, task, examples, key=(0, 0))
    engine.read_later(sums["loss"])()  # waits for the device
    gradients_done = time.perf_counter()
    engine.read_later(engine.update(learning_rate=1e-9))()
    return _TimedStep(
        tokens=int(train.lengths[positions].sum()),
        gradient_seconds=gradients_done - started,
        update_seconds=time.perf_counter() - gradients_done,
    )


def _time_typical_steps(
    engine: Engine, prepared: Prepared, pace: _Pace, started: float
) -> list[_TimedStep]:
    """Time at least one step of typical examples, and more while the time budget lasts.

    The budget is `PLANNING_SHARE` of the run's estimated time, and at most `MAX_SECONDS`.
    """
    lengths = prepared.splits["train"].lengths
    steps: list[_TimedStep] = []
    while len(steps) < MAX_TIMED_STEPS:
        run_seconds = pace.seconds_a_token * _training_tokens(prepared)
        seconds_left = min(MAX_SECONDS, PLANNING_SHARE * run_seconds)
        seconds_left -= time.perf_counter() - started
        affordable = seconds_left / (pace.seconds_a_token * float(lengths.mean()))
        size = _step_size(prepared, engine.compute_plan, affordable)
        if steps and size > affordable:
            break
        offset = (0.5 + 0.382 * len(steps)) % 1  # the golden ratio gives each step other rows
        steps.append(_time_step(engine, prepared, _spread_by_length(lengths, size, offset)))
        pace = _Pace.of(steps)
    return steps


def _spread_by_length(lengths: np.ndarray, count: int, offset: float = 0.5) -> np.ndarray:
    """Return the positions of `count` examples that are evenly spaced in the order of length."""
    ranks = ((np.arange(count) + offset) * len(lengths) / count).astype(int)
    return np.argsort(lengths, kind="stable")[ranks]


def _heaviest(prepared: Prepared, compute_plan: ComputePlan) -> np.ndarray:
    """Return the positions of the examples that are expected to need the most memory.

    These are the longest examples that fill one micro-batch. If the loss couples a step's examples,
    they are the step with the most tokens among the first 500.
    """
    lengths, plan = prepared.splits["train"].lengths, prepared.plan
    if isinstance(prepared.task, CoupledTask):
        steps = map(plan.examples, range(1, min(plan.steps, 500) + 1))
        return max(steps, key=lambda positions: lengths[positions].sum())
    room = min(compute_plan.micro_batch_tokens, prepared.workload.step_tokens)
    longest = np.argsort(lengths, kind="stable")[::-1][:room]
    return longest[: max(1, int((lengths[longest].cumsum() <= room).sum()))]


def _step_size(prepared: Prepared, compute_plan: ComputePlan, affordable: float) -> int:
    """Return how many examples to put into a timed step, given time for `affordable` of them.

    Part of a real step will do, if it fills two micro-batches and is no cheaper for each token.
    """
    lengths, plan = prepared.splits["train"].lengths, prepared.plan
    whole = len(lengths) * plan.epochs / plan.steps
    is_coupled = isinstance(prepared.task, CoupledTask)
    if is_coupled and compute_plan.kept_tokens < prepared.workload.step_tokens:
        return math.ceil(whole)  # A smaller step would repeat fewer forward passes.
    fewest = max(4, 2 * _examples_in_a_micro_batch(lengths, compute_plan))
    return math.ceil(min(whole, max(fewest, affordable)))


def _examples_in_a_micro_batch(lengths: np.ndarray, compute_plan: ComputePlan) -> float:
    return compute_plan.micro_batch_tokens * compute_plan.chips / float(lengths.mean())


def _training_tokens(prepared: Prepared) -> float:
    return prepared.plan.epochs * int(prepared.splits["train"].lengths.sum(dtype=np.int64))


def _occurrences(every: int | str, prepared: Prepared, training_seconds: float) -> int:
    """Count how often something happens in the run, at an interval of steps, epochs or time."""
    if isinstance(every, int):
        return math.ceil(prepared.plan.steps / every)
    if every == "epoch":
        return math.ceil(prepared.plan.epochs)
    return math.ceil(training_seconds / seconds_of(every))


def _evaluations(prepared: Prepared, training_seconds: float) -> int:
    if "eval" not in prepared.splits:
        return 0
    return _occurrences(prepared.job.eval.every, prepared, training_seconds)


def _scoring_seconds(engine: Engine, prepared: Prepared, training_seconds: float) -> float:
    """Estimate the time of the run's forward passes outside of training steps.

    They evaluate, score the untuned model and any teacher, mine negatives, and fit the head and
    the frozen baseline.
    """
    task = prepared.task
    times_read: dict[str, float] = {
        "train": min(1, prepared.plan.epochs) if has_reference(task) else 0,
        "eval": _evaluations(prepared, training_seconds),
        "test": 1,
    }
    if prepared.job.data.mine_negatives:
        times_read["train"] += 1
    if prepared.teacher:  # A teacher's time is taken to grow with its size.
        ratio = prepared.teacher.spec.size.layer_weights / prepared.spec.size.layer_weights
        times_read["train"] += ratio * min(1, prepared.plan.epochs)
        times_read["eval"] += ratio
        times_read["test"] += ratio
    if linear_probe.is_needed(prepared):
        times_read["train"] += linear_probe.sample_size(prepared) / len(prepared.splits["train"])
    if prepared.job.eval.folds:  # Each fold fits its own head, and each row is scored by its fold.
        times_read["train"] *= prepared.job.eval.folds
        times_read["train"] += 1 + folds.scores_start(prepared)
    if has_reference(task) or task.scores_untuned_model or prepared.job.train.fit_head:
        times_read["eval"] += 1
        times_read["test"] += 1
    tokens = sum(
        times_read[split] * int(examples.lengths.sum())
        for split, examples in prepared.splits.items()
    )
    if baseline.is_needed(prepared):
        all_tokens = sum(int(examples.lengths.sum()) for examples in prepared.splits.values())
        tokens += min(all_tokens, baseline.affordable_tokens(prepared))
    if not tokens:
        return 0.0
    if prepared.job.grpo:  # Its evaluation generates text, which is about half of a step's work.
        return tokens * training_seconds / _training_tokens(prepared) / 2
    train = prepared.splits["train"]
    count = max(1, int(_examples_in_a_micro_batch(train.lengths, engine.compute_plan)))
    sample = train.take(_spread_by_length(train.lengths, count))
    if task.head.reads_mask_token:  # Such a head computes logits only for masked tokens.
        sample = task.make_step(sample, 0, 0)
    for _ in range(2 if engine.compiles else 1):
        started = time.perf_counter()
        microbatches.predict_batches(engine, _row_for_each_example, sample, None)
    return tokens * (time.perf_counter() - started) / sum(map(len, sample))


def _row_for_each_example(network: Network, batch: Batch) -> torch.Tensor:
    """Run the network, and return as many rows of outputs as the batch has examples."""
    outputs = network.outputs(batch)
    has_segments = bool(batch.examples[0].sizes)
    return outputs[: len(batch.examples)] if has_segments else outputs


def _saving_seconds(prepared: Prepared, training_seconds: float) -> float:
    """Estimate the time that writing the checkpoints and the final model takes."""
    job, weights = prepared.job, prepared.workload.trained
    saves = max(
        _evaluations(prepared, training_seconds),  # each may be a new best
        _occurrences(job.save.every, prepared, training_seconds),
    )
    checkpoint_bytes = weights * (4 + OPTIMIZER_BYTES[job.train.optimizer])
    return (saves * checkpoint_bytes + 4 * weights) / DISK_BYTES_A_SECOND


def _peak_gib(device: str) -> float | None:
    if device == "cuda":
        return torch.cuda.max_memory_reserved() / GIB
    if device == "cpu":
        growth = ARENA_GROWTH if arena.installed() else HEAP_GROWTH
        return growth * machine.peak_memory() / GIB
    return None
