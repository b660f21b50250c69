"""A step's figures are read after the next step has been queued, so that a GPU never idles."""

import math
import statistics
import time
from collections import deque
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from tunewell.console import Bar, clock
from tunewell.data.examples import Example
from tunewell.engines import Engine
from tunewell.errors import Diverged
from tunewell.tasks.base import REWARD
from tunewell.training.callbacks import MetricsLog

STEPS_AVERAGED = 20  # for the progress bar


class StepResult:
    """A step's loss and gradient norm on their way to the host. Reading one waits for them.

    All workers must read it at the same point, since their parts of the loss are added up then.
    """

    def __init__(
        self, engine: Engine, sums: dict[str, Tensor], grad_norm: Tensor | float, loss_scale: float
    ) -> None:
        self._world, self._names, self._loss_scale = engine.world, list(sums), loss_scale
        self._wait = engine.read_later(grad_norm, *sums.values())

    @cached_property
    def metrics(self) -> dict[str, float]:
        """`loss`, `grad_norm`, and whatever else the task's loss gave."""
        grad_norm, *sums = self._wait()
        by_name = zip(self._names, zip(*self._world.gather(sums), strict=True), strict=True)
        means = {name: sum(parts) / self._loss_scale for name, parts in by_name}
        return means | {"grad_norm": grad_norm}

    @property
    def loss(self) -> float:
        return self.metrics["loss"]

    @property
    def grad_norm(self) -> float:
        return self.metrics["grad_norm"]


@dataclass
class _Pending:
    step: int
    examples: int
    tokens: int
    learning_rate: float
    result: StepResult
    started: float
    metrics: dict[str, float]  # the task's own, which may replace the counts above


class StepLog:
    """Writes each step's line of metrics, and shows the pace. With `reads_late`, a step behind."""

    def __init__(self, log: MetricsLog, bar: Bar, steps: int, reads_late: bool) -> None:
        self._log, self._bar, self._steps = log, bar, steps
        self._lag = 1 if reads_late else 0
        self._pending: deque[_Pending] = deque()
        self._recent: deque[dict[str, float]] = deque(maxlen=STEPS_AVERAGED)
        self._last_read_at = 0.0

    def add(
        self,
        step: int,
        examples: list[Example],
        learning_rate: float,
        result: StepResult,
        started: float,
        metrics: dict[str, float],
    ) -> None:
        tokens = sum(map(len, examples))
        self._pending.append(
            _Pending(step, len(examples), tokens, learning_rate, result, started, metrics)
        )
        while len(self._pending) > self._lag:
            self._write(self._pending.popleft())

    def flush(self) -> None:
        while self._pending:
            self._write(self._pending.popleft())

    def _write(self, pending: _Pending) -> None:
        result = pending.result
        if not math.isfinite(result.loss + result.grad_norm):
            raise Diverged(f"The loss or its gradient is no longer finite at step {pending.step}")
        now = time.perf_counter()
        line = {
            "step": pending.step,
            "loss": result.loss,
            "learning_rate": pending.learning_rate,
            "grad_norm": result.grad_norm,
            "examples": pending.examples,
            "tokens": pending.tokens,
            "seconds": now - max(pending.started, self._last_read_at),  # steps may overlap
        }
        line |= {name: value for name, value in result.metrics.items() if name not in line}
        line |= pending.metrics
        self._last_read_at = now
        self._recent.append(line)
        self._log.add(line)
        self._bar.show(pending.step, self._pace(pending.step))

    def _pace(self, step: int) -> str:
        loss = statistics.fmean(line["loss"] for line in self._recent)
        seconds = statistics.fmean(line["seconds"] for line in self._recent)
        speed = statistics.fmean(line["examples"] for line in self._recent) / seconds
        decimals = 2 if speed < 10 else 0
        score = f"loss {loss:.4f}"
        rewards = [line[REWARD] for line in self._recent if REWARD in line]
        if rewards:  # beside which the loss says little
            score = f"{REWARD} {statistics.fmean(rewards):.4f}"
        return (
            f"step {step}/{self._steps}, {score}, {speed:,.{decimals}f} examples/s, "
            f"{clock(seconds * (self._steps - step))} left"
        )
