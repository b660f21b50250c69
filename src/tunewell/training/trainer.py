"""The training loop. A step is a set of examples; workers and passes only schedule that set."""

import functools
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunewell.console import Bar, clock, figures, say
from tunewell.data.examples import Examples, segments_of
from tunewell.data.steps import StepPlan
from tunewell.engines import Engine
from tunewell.errors import Diverged, is_out_of_memory
from tunewell.hardware import heap
from tunewell.job.schema import Job
from tunewell.job.values import seconds_of
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import RunFolder
from tunewell.tasks.base import Task
from tunewell.training import microbatches, oom
from tunewell.training.callbacks import MetricsLog

STEPS_TO_DOUBLE_THE_SCALE = 1000
MAX_LOSS_SCALE = 2.0**24
Reading = Callable[[], dict[str, float]]


@dataclass
class Trainer:
    """Runs on every worker. The first alone writes the metrics."""

    job: Job
    task: Task
    engine: Engine
    plan: StepPlan
    train: Examples
    held_out: Examples | None
    folder: RunFolder
    checkpoints: Checkpoints
    log: MetricsLog
    _read_at = 0.0

    def run(self, state: State, stop_is_asked: Callable[[], bool]) -> bool:
        """Trains on from `state`, which it advances. False if it stopped on request."""
        try:
            return self._run(state, stop_is_asked)
        finally:
            self.checkpoints.finish()

    def _run(self, state: State, stop_is_asked: Callable[[], bool]) -> bool:
        saved_at, world, self._state = time.monotonic(), self.engine.world, state
        gaps = heap.Gaps()
        unread: deque[Reading] = deque()
        recent: deque[dict[str, float]] = deque(maxlen=20)

        def read(but: int) -> None:
            while len(unread) > but:
                recent.append(line := unread.popleft()())
                self.log.add(line)
                bar.show(line["step"], self._pace(int(line["step"]), recent))

        with Bar("Training", self.plan.steps, first_line=True) as bar:
            while not self._is_over(state):
                unread.append(self._step(state.step + 1))
                state.step += 1
                read(but=self.engine.reads_late)
                gaps.after_step()
                self.checkpoints.finish(wait=False)

                is_best = False
                if self.held_out and self._is_due(self.job.eval.every, state.step):
                    read(but=0)
                    is_best = self._evaluate(self.held_out, state)
                due = self._is_due(self.job.save.every, state.step, time.monotonic() - saved_at)
                due, stopping = map(any, zip(*world.gather((due, stop_is_asked())), strict=True))
                if due or is_best or stopping or self._is_over(state):
                    read(but=0)  # which raises if these weights are not finite
                    gaps.give_back()
                    self._save(state)
                    saved_at = time.monotonic()
                if stopping:
                    return False
        if state.step < self.plan.steps:
            say(f"Stopped early: no gain in {state.evaluations_without_gain} evaluations.")
        return True

    def _step(self, step: int) -> Reading:
        """Sets a step off. Calling the result waits for it, and gives its line of metrics."""
        started, world, state = time.perf_counter(), self.engine.world, self._state
        chosen, rate = self.plan.examples(step), self.plan.learning_rate(step)
        scaled = self.engine.compute_plan.precision == "fp16"
        if scaled and step % STEPS_TO_DOUBLE_THE_SCALE == 0:
            state.loss_scale = min(2 * state.loss_scale, MAX_LOSS_SCALE)
        while True:
            scale = state.loss_scale if scaled else 1.0
            arrival = self._update(step, chosen, rate, scale)

            @functools.cache
            def outcome(arrival: Any = arrival, scale: float = scale) -> tuple[float, float]:
                loss, norm = arrival()
                return sum(world.gather(loss)) / scale, norm

            # Gradients that overflow only because they are scaled are made again, scaled less.
            if scale <= 1 or [*map(math.isfinite, outcome())] != [True, False]:
                break
            state.loss_scale /= 2

        def line() -> dict[str, float]:
            loss, norm = outcome()
            if not math.isfinite(loss + norm):
                raise Diverged(f"The loss or its gradient is no longer finite at step {step}")
            now = time.perf_counter()
            seconds, self._read_at = now - max(started, self._read_at), now
            return {
                "step": step,
                "loss": loss,
                "learning_rate": rate,
                "grad_norm": norm,
                "examples": len(chosen),
                "tokens": int(self.train.lengths[chosen].sum()),
                "seconds": seconds,
            }

        return line

    def _update(
        self, step: int, chosen: np.ndarray, rate: float, scale: float
    ) -> Callable[[], list[float]]:
        """Gives this worker's part of the scaled loss, and the gradients' norm."""
        engine, examples, key = self.engine, self.train.take(chosen), (self.job.train.seed, step)
        # Every pass is divided by the whole step's count of targets, never by its own.
        share = scale / float(self.train.weights[chosen].sum())
        while True:
            try:
                loss = microbatches.gradients(engine, self.task, examples, share, key)
                return engine.later(loss, engine.update(rate, scale))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                cause = oom.cause_of(error)
            # Out here, where the error no longer holds the failed pass's tensors.
            longest = max(map(len, segments_of(examples) if self.job.task == "embed" else examples))
            oom.make_room(engine, self.folder, self.job.compute, longest, cause)

    def _evaluate(self, examples: Examples, state: State) -> bool:
        """Records an evaluation, and says whether it is the best so far."""
        found = microbatches.evaluate(self.engine, self.task, examples)
        scores, metric = found.scores, self.job.eval.metric or "loss"
        if not math.isfinite(scores["loss"]):
            raise Diverged(f"The evaluation's loss is not finite at step {state.step}")
        gain, lower_loss = math.inf, True
        if state.best_scores:
            sign = 1 if self.task.metrics[metric] else -1
            gain = sign * (scores[metric] - state.best_scores[metric])
            lower_loss = scores["loss"] < state.best_scores["loss"]
        state.evaluations_without_gain = 0 if gain > 0 else state.evaluations_without_gain + 1
        # Accuracy often ties on a small set, and then the loss decides.
        is_best = gain > 0 or (gain == 0 and lower_loss)
        if is_best:
            state.best_step, state.best_scores = state.step, scores
        self.log.add({"step": state.step} | {f"eval/{k}": v for k, v in scores.items()})
        if self.engine.world.is_main and is_best and found.details:
            self.folder.write("evaluation", {"step": state.step} | found.details)
        say(f"Step {state.step}: {figures(scores)}{' (best so far)' if is_best else ''}")
        return is_best

    def _save(self, state: State) -> None:
        parts = map(self.engine.world.counted, (self.engine.weights(), self.engine.slots()))
        self.checkpoints.save(state, *parts)

    def _is_over(self, state: State) -> bool:
        patience = self.job.eval.patience or math.inf
        return state.step >= self.plan.steps or state.evaluations_without_gain >= patience

    def _is_due(self, every: int | str, step: int, waited: float = 0.0) -> bool:
        if step == self.plan.steps:
            return True
        if isinstance(every, int):
            return step % every == 0
        return self.plan.ends_epoch(step) if every == "epoch" else waited >= seconds_of(every)

    def _pace(self, step: int, recent: deque[dict[str, float]]) -> str:
        loss, examples, seconds = (
            sum(line[key] for line in recent) / len(recent)
            for key in ("loss", "examples", "seconds")
        )
        rate = f"{examples / seconds:,.{2 if examples < 10 * seconds else 0}f}"
        return (
            f"step {step}/{self.plan.steps}, loss {loss:.4f}, {rate} examples/s, "
            f"{clock(seconds * (self.plan.steps - step))} left"
        )
