"""Logs each step's metrics. They are read once the next step is queued, so a GPU never idles."""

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
    """A step's loss and gradient norm, which may still be on their way from the device.

    The first read waits for them, and adds up the workers' parts of the loss. So all workers must
    read them at the same point.
    """

    def __init__(
        self, engine: Engine, sums: dict[str, Tensor], grad_norm: Tensor | float, loss_scale: float
    ) -> None:
        self._world = engine.world
        self._names = list(sums)
        self._loss_scale = loss_scale
        self._wait = engine.read_later(grad_norm, *sums.values())

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The step's `loss` and `grad_norm`, and any further terms that the task's loss reports."""
        grad_norm, *sums = self._wait()
        by_worker = self._world.gather(sums)  # [workers, terms]
        by_name = zip(self._names, zip(*by_worker, strict=True), strict=True)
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
    """A step that has been queued, and whose line of metrics is yet to be written."""

    step: int
    examples: int
    tokens: int
    learning_rate: float
    result: StepResult
    started: float
    metrics: dict[str, float]  # The task's own metrics may replace the counts above.


class StepLog:
    """Writes a line of metrics for each step, and updates the progress bar.

    With `reads_late`, a step's line is written only when the next step is added, so that reading
    the loss never makes a GPU idle.
    """

    def __init__(self, log: MetricsLog, bar: Bar, steps: int, reads_late: bool) -> None:
        self._log = log
        self._bar = bar
        self._steps = steps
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
        """Record a step that has been queued, and write the lines that are due.

        `started` is the step's start by `time.perf_counter`, and `metrics` are the task's own.
        """
        tokens = sum(map(len, examples))
        self._pending.append(
            _Pending(step, len(examples), tokens, learning_rate, result, started, metrics)
        )
        while len(self._pending) > self._lag:
            self._write(self._pending.popleft())

    def flush(self) -> None:
        """Wait for the steps that are still pending, and write their lines."""
        while self._pending:
            self._write(self._pending.popleft())

    def _write(self, pending: _Pending) -> None:
        """Write one step's line. Raise `Diverged` if its loss or gradient norm is not finite."""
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
        """Build the progress bar's text: the recent loss or reward, the speed and time left."""
        loss = statistics.fmean(line["loss"] for line in self._recent)
        seconds = statistics.fmean(line["seconds"] for line in self._recent)
        speed = statistics.fmean(line["examples"] for line in self._recent) / seconds
        decimals = 2 if speed < 10 else 0
        score = f"loss {loss:.4f}"
        rewards = [line[REWARD] for line in self._recent if REWARD in line]
        if rewards:  # With rewards, the loss says little about progress.
            score = f"{REWARD} {statistics.fmean(rewards):.4f}"
        return (
            f"step {step}/{self._steps}, {score}, {speed:,.{decimals}f} examples/s, "
            f"{clock(seconds * (self._steps - step))} left"
        )
