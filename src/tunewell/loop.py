"""The training loop. A step is a set of examples; the engine only schedules that set."""

import math
import time
from collections import deque
from dataclasses import dataclass
from threading import Event

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.steps import StepPlan
from tunewell.engines import Engine
from tunewell.errors import Failed
from tunewell.job.schema import Job
from tunewell.job.values import seconds_of
from tunewell.progress import Bar, clock, figures, say
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import RunFolder
from tunewell.tasks.protocol import Task

_CALM_DOWN = "Train again with a lower train.learning_rate, or compute.precision=fp32."


@dataclass
class Loop:
    job: Job
    task: Task
    engine: Engine
    plan: StepPlan
    train: Examples
    held_out: Examples | None
    folder: RunFolder
    checkpoints: Checkpoints

    def run(self, state: State, stop: Event) -> bool:
        """Trains on from `state`, which it advances. False if it stopped on request."""
        saved_at = time.monotonic()
        recent: deque[dict[str, float]] = deque(maxlen=20)
        with Bar("Training", self.plan.steps, first_line=True) as bar:
            while not self._is_over(state):
                line = self._step(state.step + 1)
                state.step += 1
                self.folder.add_metrics(line)
                recent.append(line)
                bar.show(state.step, self._pace(state.step, recent))

                is_best = False
                if self.held_out and self._is_due(self.job.eval.every, state.step):
                    is_best = self._evaluate(self.held_out, state)
                stopping = stop.is_set()
                waited = time.monotonic() - saved_at
                due = self._is_due(self.job.save.every, state.step, waited)
                if due or is_best or stopping or self._is_over(state):
                    self.checkpoints.save(state, self.engine.weights(), self.engine.slots())
                    saved_at = time.monotonic()
                if stopping:
                    return False
        if state.step < self.plan.steps:
            say(f"Stopped early: no gain in {state.evaluations_without_gain} evaluations.")
        return True

    def _step(self, step: int) -> dict[str, float]:
        started, settings = time.perf_counter(), self.job.train
        chosen = self.plan.examples(step)
        lengths = self.train.lengths[chosen]
        # Every pass is divided by the whole step's count of targets, never by its own.
        share = 1 / int(self.train.weights[chosen].sum())
        losses = [
            self.engine.backward(
                self.task.loss, self.train.take(chosen[part]), share, (settings.seed, step)
            )
            for part in self.engine.passes(lengths)
        ]
        loss, norm = float(sum(losses)), self.engine.gradient_norm()
        if not math.isfinite(loss + norm):
            raise Failed(
                f"The loss or its gradient is no longer finite at step {step}; no such weights "
                f"were saved. {_CALM_DOWN}"
            )
        rate = self.plan.learning_rate(step)
        self.engine.update(rate, min(1.0, settings.clip / (norm + 1e-6)) if settings.clip else 1.0)
        return {
            "step": step,
            "loss": loss,
            "learning_rate": rate,
            "grad_norm": norm,
            "examples": len(chosen),
            "tokens": int(lengths.sum()),
            "seconds": time.perf_counter() - started,
        }

    def _evaluate(self, examples: Examples, state: State) -> bool:
        """Records an evaluation, and says whether it is the best so far."""
        scores = evaluate(self.engine, self.task, examples)
        if not math.isfinite(scores["loss"]):
            raise Failed(f"The evaluation's loss is not finite at step {state.step}. {_CALM_DOWN}")
        self.folder.add_metrics({"step": state.step} | {f"eval/{k}": v for k, v in scores.items()})
        metric = self.job.eval.metric or "loss"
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
        say(f"Step {state.step}: {figures(scores)}{' (best so far)' if is_best else ''}")
        return is_best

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


def evaluate(engine: Engine, task: Task, examples: Examples) -> dict[str, float]:
    """The task's metrics. Each row counts once, however the rows are split into passes."""
    passes = engine.passes(examples.lengths)
    total: np.ndarray | int = 0
    with Bar("Evaluating", len(passes)) as bar:
        for done, part in enumerate(passes, 1):
            total = total + engine.infer(task.tally, examples.take(part))
            bar.show(done, f"{done / len(passes):.0%}")
    return task.scores(np.asarray(total))
