"""The training loop. A step is a set of examples; workers and passes only schedule that set."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example, Examples, segments_of
from tunewell.data.steps import StepPlan
from tunewell.engines import Engine
from tunewell.errors import Diverged
from tunewell.job.schema import Job
from tunewell.job.values import seconds_of
from tunewell.models.network import Objective
from tunewell.progress import Bar, clock, figures, say
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import RunFolder
from tunewell.tasks.protocol import Coupled, Evaluation, Task


@dataclass
class Loop:
    """Runs on every worker. The first alone writes."""

    job: Job
    task: Task
    engine: Engine
    plan: StepPlan
    train: Examples
    held_out: Examples | None
    folder: RunFolder
    checkpoints: Checkpoints

    def run(self, state: State, stop_is_asked: Callable[[], bool]) -> bool:
        """Trains on from `state`, which it advances. False if it stopped on request."""
        saved_at, team = time.monotonic(), self.engine.team
        recent: deque[dict[str, float]] = deque(maxlen=20)
        with Bar("Training", self.plan.steps, first_line=True) as bar:
            while not self._is_over(state):
                line = self._step(state.step + 1)
                state.step += 1
                if team.leads:
                    self.folder.add_metrics(line)
                recent.append(line)
                bar.show(state.step, self._pace(state.step, recent))

                is_best = False
                if self.held_out and self._is_due(self.job.eval.every, state.step):
                    is_best = self._evaluate(self.held_out, state)
                due = self._is_due(self.job.save.every, state.step, time.monotonic() - saved_at)
                due, stopping = map(any, zip(*team.gather((due, stop_is_asked())), strict=True))
                if due or is_best or stopping or self._is_over(state):
                    self._save(state)
                    saved_at = time.monotonic()
                if stopping:
                    return False
        if state.step < self.plan.steps:
            say(f"Stopped early: no gain in {state.evaluations_without_gain} evaluations.")
        return True

    def _step(self, step: int) -> dict[str, float]:
        started, key = time.perf_counter(), (self.job.train.seed, step)
        chosen = self.plan.examples(step)
        examples = self.train.take(chosen)
        # Every pass is divided by the whole step's count of targets, never by its own.
        share = 1 / float(self.train.weights[chosen].sum())
        if isinstance(self.task, Coupled):
            loss = _coupled_gradients(self.engine, self.task, examples, share, key)
        else:
            loss = _gradients(self.engine, self.task.loss, examples, share, key)
        rate = self.plan.learning_rate(step)
        norm = self.engine.update(rate)
        if not math.isfinite(loss + norm):
            raise Diverged(f"The loss or its gradient is no longer finite at step {step}")
        return {
            "step": step,
            "loss": loss,
            "learning_rate": rate,
            "grad_norm": norm,
            "examples": len(chosen),
            "tokens": sum(map(len, examples)),
            "seconds": time.perf_counter() - started,
        }

    def _evaluate(self, examples: Examples, state: State) -> bool:
        """Records an evaluation, and says whether it is the best so far."""
        found = evaluate(self.engine, self.task, examples)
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
        if self.engine.team.leads:
            self.folder.add_metrics(
                {"step": state.step} | {f"eval/{k}": v for k, v in scores.items()}
            )
            if is_best and found.details:
                self.folder.write("evaluation", {"step": state.step} | found.details)
        say(f"Step {state.step}: {figures(scores)}{' (best so far)' if is_best else ''}")
        return is_best

    def _save(self, state: State) -> None:
        parts = map(self.engine.team.counted, (self.engine.weights(), self.engine.slots()))
        if self.engine.team.leads:
            self.checkpoints.save(state, *parts)
        else:  # a sharded tensor is gathered by all workers together
            for part in parts:
                deque(part, maxlen=0)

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


def _passes(engine: Engine, examples: list[Example]) -> list[tuple[np.ndarray, list[Example]]]:
    """Each of this worker's passes: its positions, and its examples or else a filler."""
    lengths = np.array([len(example) for example in examples])
    filler = [examples[lengths.argmin()]]
    return [(part, [examples[i] for i in part] or filler) for part in engine.passes(lengths)]


def _gradients(
    engine: Engine,
    objective: Objective,
    examples: list[Example],
    share: float,
    key: tuple[int, int],
) -> float:
    passes, losses = _passes(engine, examples), []
    for number, (part, batch) in enumerate(passes, 1):
        loss = engine.forward(objective, batch, key, number == len(passes))
        loss = loss * (share if len(part) else 0.0)
        engine.backward(loss)
        losses.append(loss.detach())
    return sum(engine.team.gather(float(sum(losses))))


def _coupled_gradients(
    engine: Engine, task: Coupled, examples: list[Example], share: float, key: tuple[int, int]
) -> float:
    """Gradient caching: the loss sees all outputs, then each pass replays with the same dropout."""
    passes = _passes(engine, segments_of(examples))
    kept = engine.kept([sum(map(len, batch)) for _, batch in passes])
    outputs: list[Tensor] = []
    for (_, batch), keep in zip(passes, kept, strict=True):
        with torch.set_grad_enabled(keep):
            outputs.append(engine.forward(task.outputs, batch, key, False))
    rows = _in_order(engine, [part for part, _ in passes], [o.detach().cpu() for o in outputs])
    every = torch.from_numpy(rows).to(outputs[0].device).requires_grad_()
    loss = task.coupled_loss(every, examples) * share
    (slopes,) = torch.autograd.grad(loss, every)
    # Kept graphs go first, so that their memory is free for the replays.
    order = sorted(range(len(passes)), key=lambda index: not kept[index])
    for index in order:
        part, batch = passes[index]
        last = index == order[-1]
        output = outputs[index] if kept[index] else engine.forward(task.outputs, batch, key, last)
        engine.backward((output * (slopes[part] if len(part) else 0.0)).sum())
    return loss.item()


def _in_order(engine: Engine, parts: list[np.ndarray], results: list[Tensor]) -> np.ndarray:
    """All workers' rows, each once, without the fillers'."""
    own = [(part, rows.numpy()) for part, rows in zip(parts, results, strict=True) if len(part)]
    places, rows = zip(*(p for worker in engine.team.gather(own) for p in worker), strict=True)
    return np.concatenate(rows)[np.argsort(np.concatenate(places))]


def sweep(
    engine: Engine, work: Objective, examples: list[Example], title: str | None = "Evaluating"
) -> np.ndarray:
    """A row of `work` for each example, shared out among the workers."""
    passes, results = _passes(engine, examples), []
    with Bar(title, len(passes)) if title else nullcontext() as bar:
        for done, (_, batch) in enumerate(passes, 1):
            results.append(engine.infer(work, batch).cpu())
            if bar:
                bar.show(done, f"{done / len(passes):.0%}")
    return _in_order(engine, [part for part, _ in passes], results)


def evaluate(engine: Engine, task: Task, examples: Examples) -> Evaluation:
    return task.evaluate(partial(sweep, engine), examples)
