"""Which examples make up each step, at what learning rate, and how a step splits into passes."""

import bisect
import heapq
import itertools
import math

import numpy as np

from tunewell.data.order import permutation
from tunewell.job.schema import Train
from tunewell.job.values import count_of


class StepPlan:
    """A step is a set of examples, fixed by the seed and the step's number (from 1)."""

    def __init__(self, lengths: np.ndarray, settings: Train) -> None:
        self._lengths, self._settings = lengths, settings
        self._current: tuple[int, np.ndarray, list[int]] | None = None
        self._ends = [0]  # the last step of each epoch
        if settings.steps is not None:
            while self._ends[-1] < settings.steps:
                self._add_epoch()
            self.steps = settings.steps
        else:
            epochs = settings.epochs or 1
            for _ in range(math.ceil(epochs)):
                self._add_epoch()
            last_share = epochs - (math.ceil(epochs) - 1)
            last_steps = round(last_share * (self._ends[-1] - self._ends[-2]), 9)
            self.steps = self._ends[-2] + math.ceil(last_steps)
        self._warmup = count_of(settings.warmup, self.steps)

    def examples(self, step: int) -> np.ndarray:
        epoch = bisect.bisect_left(self._ends, step) - 1
        order, cuts = self._epoch(epoch)
        index = step - self._ends[epoch]
        return order[cuts[index - 1] : cuts[index]]

    def used(self) -> np.ndarray:
        """The examples that any step takes."""
        order, cuts = self._epoch(0)
        return np.sort(order[: cuts[min(self.steps, len(cuts) - 1)]])

    @property
    def epochs(self) -> float:
        done, last = self._ends[-2:]
        return len(self._ends) - 2 + (self.steps - done) / (last - done)

    def ends_epoch(self, step: int) -> bool:
        return self._ends[bisect.bisect_left(self._ends, step)] == step

    def learning_rate(self, step: int) -> float:
        """transformers' schedules: a warm-up starts at 0, and a decay reaches 0 after the end."""
        peak, done = self._settings.learning_rate or 0.0, step - 1
        if done < self._warmup:
            return peak * done / self._warmup
        progress = (done - self._warmup) / max(1, self.steps - self._warmup)
        if self._settings.schedule == "cosine":
            return peak * (1 + math.cos(math.pi * progress)) / 2
        return peak * (1 - progress) if self._settings.schedule == "linear" else peak

    def _add_epoch(self) -> None:
        if size := self._settings.batch_size:
            steps = math.ceil(len(self._lengths) / size)
        else:
            steps = len(self._epoch(len(self._ends) - 1)[1]) - 1
        self._ends.append(self._ends[-1] + steps)

    def _epoch(self, epoch: int) -> tuple[np.ndarray, list[int]]:
        """An epoch's order, and the positions at which it is cut into steps."""
        if self._current is None or self._current[0] != epoch:
            count = len(self._lengths)
            order = permutation(count, "epoch", self._settings.seed, epoch)
            if size := self._settings.batch_size:
                cuts = [*range(0, count, size), count]
            else:
                cuts = _cuts(self._lengths[order], self._settings.batch_tokens or 1)
            self._current = epoch, order, cuts
        return self._current[1:]


def _cuts(lengths: np.ndarray, budget: int) -> list[int]:
    """Greedy cuts into runs of at most `budget` tokens; a longer example stands alone."""
    before = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    cuts = [0]
    while cuts[-1] < len(lengths):
        fitting = int(np.searchsorted(before, before[cuts[-1]] + budget, side="right")) - 1
        cuts.append(max(fitting, cuts[-1] + 1))
    return cuts


def schedule(
    lengths: np.ndarray, budget: int, workers: int, *, padded: bool
) -> list[list[np.ndarray]]:
    """Each worker's passes. The longest example left goes to the worker with the fewest tokens."""
    if workers == 1:
        return [micro_batches(lengths, budget, padded=padded)]
    owners, loads = np.empty(len(lengths), np.int64), [(0, worker) for worker in range(workers)]
    for position in np.argsort(-lengths.astype(np.int64), kind="stable").tolist():
        load, owners[position] = loads[0]
        heapq.heapreplace(loads, (load + int(lengths[position]), loads[0][1]))
    shares = (np.flatnonzero(owners == worker) for worker in range(workers))
    return [[own[p] for p in micro_batches(lengths[own], budget, padded=padded)] for own in shares]


def micro_batches(lengths: np.ndarray, budget: int, *, padded: bool) -> list[np.ndarray]:
    """Positions into `lengths`, grouped into passes of at most `budget` tokens, longest first."""
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    if not padded:
        return _packed(order, lengths, budget)
    cuts = [0]
    while cuts[-1] < len(order):
        cuts.append(cuts[-1] + max(1, budget // int(lengths[order[cuts[-1]]])))
    return [order[start:end] for start, end in itertools.pairwise(cuts)]


def _packed(order: np.ndarray, lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Fills each pass with the longest examples left, then tops it up with the shortest."""
    passes, front, back = [], 0, len(order)
    while front < back:
        first, last, room = front, back, budget - int(lengths[order[front]])
        front += 1
        while front < back and lengths[order[front]] <= room:
            room -= int(lengths[order[front]])
            front += 1
        while front < back and lengths[order[back - 1]] <= room:
            back -= 1
            room -= int(lengths[order[back]])
        passes.append(np.concatenate([order[first:front], order[back:last]]))
    return passes
