"""Plans each training step: its examples, its learning rate and its micro-batches."""

import bisect
import heapq
import itertools
import math
from typing import NamedTuple

import numpy as np

from tunewell.data.mixture import Mixture
from tunewell.data.order import permutation
from tunewell.job.schema import Train
from tunewell.job.values import count_of


class _Epoch(NamedTuple):
    number: int
    order: np.ndarray  # the indices of the examples, shuffled
    cuts: list[int]  # the positions at which the order is cut into steps


class StepPlan:
    """Gives each step's examples and learning rate, from the seed and the step's number (from 1).

    Args:
        lengths: The tokens of each training example.
        settings: The job's `train` section, with its defaults filled in.
        mixture: The sampler for weighted sources. Without it, an epoch takes each example once.

    Example:
        plan = StepPlan(lengths, job.train)
        for step in range(1, plan.steps + 1):
            indices, rate = plan.examples(step), plan.learning_rate(step)
    """

    def __init__(
        self, lengths: np.ndarray, settings: Train, mixture: Mixture | None = None
    ) -> None:
        self._lengths = lengths
        self._mixture = mixture
        self._settings = settings
        self._current: _Epoch | None = None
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
        """Return the indices of a step's examples."""
        epoch = self._epoch(bisect.bisect_left(self._ends, step) - 1)
        index = step - self._ends[epoch.number]
        return epoch.order[epoch.cuts[index - 1] : epoch.cuts[index]]

    def uses(self) -> np.ndarray:
        """Return how many times the whole run trains on each example."""
        counts = np.zeros(len(self._lengths), np.int64)
        for number, (start, end) in enumerate(itertools.pairwise(self._ends)):
            if self._mixture is None and end <= self.steps:
                counts += 1
            else:
                epoch = self._epoch(number)
                taken = epoch.order[: epoch.cuts[min(end, self.steps) - start]]
                counts += np.bincount(taken, minlength=len(counts))
        return counts

    @property
    def epochs(self) -> float:
        """The length of the run in epochs, which may be fractional."""
        done, last = self._ends[-2:]
        return len(self._ends) - 2 + (self.steps - done) / (last - done)

    def ends_epoch(self, step: int) -> bool:
        """Return whether a step is the last of its epoch."""
        return self._ends[bisect.bisect_left(self._ends, step)] == step

    def learning_rate(self, step: int) -> float:
        """Return the learning rate at a step, counted from 1.

        As in transformers' schedules, the warm-up starts at 0, and a decay reaches 0 one step after
        the last.
        """
        peak = self._settings.learning_rate or 0.0
        done = step - 1
        if done < self._warmup:
            return peak * done / self._warmup
        progress = (done - self._warmup) / max(1, self.steps - self._warmup)
        if self._settings.schedule == "cosine":
            return peak * (1 + math.cos(math.pi * progress)) / 2
        if self._settings.schedule == "linear":
            return peak * (1 - progress)
        return peak

    def _add_epoch(self) -> None:
        """Count the steps of one more epoch, and record the step at which it ends."""
        if self._settings.batch_size:
            steps = math.ceil(len(self._mixture or self._lengths) / self._settings.batch_size)
        else:
            steps = len(self._epoch(len(self._ends) - 1).cuts) - 1
        self._ends.append(self._ends[-1] + steps)

    def _epoch(self, number: int) -> _Epoch:
        """Return an epoch's shuffled order and its step boundaries. The latest is cached."""
        if self._current is None or self._current.number != number:
            if self._mixture:
                order = self._mixture.order(self._settings.seed, number)
            else:
                order = permutation(len(self._lengths), "epoch", self._settings.seed, number)
            count = len(order)
            if self._settings.batch_size:
                cuts = [*range(0, count, self._settings.batch_size), count]
            else:
                cuts = _cuts(self._lengths[order], self._settings.batch_tokens or 1)
            self._current = _Epoch(number, order, cuts)
        return self._current


def _cuts(lengths: np.ndarray, budget: int) -> list[int]:
    """Return the boundaries of consecutive batches of at most `budget` tokens each.

    An example that is longer than the budget gets a batch of its own.
    """
    before = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    cuts = [0]
    while cuts[-1] < len(lengths):
        fitting = int(np.searchsorted(before, before[cuts[-1]] + budget, side="right")) - 1
        cuts.append(max(fitting, cuts[-1] + 1))
    return cuts


def schedule(
    lengths: np.ndarray, budget: int, workers: int, *, padded: bool
) -> list[list[np.ndarray]]:
    """Divide a step among workers, and return each worker's `micro_batches`.

    The longest example left goes to the worker with the fewest tokens.
    """
    if workers == 1:
        return [micro_batches(lengths, budget, padded=padded)]
    worker_of = np.empty(len(lengths), np.int64)
    loads = [(0, worker) for worker in range(workers)]  # a heap, by tokens so far
    for position in _longest_first(lengths).tolist():
        load, worker = loads[0]
        worker_of[position] = worker
        heapq.heapreplace(loads, (load + int(lengths[position]), worker))

    schedules = []
    for worker in range(workers):
        positions = np.flatnonzero(worker_of == worker)
        batches = micro_batches(lengths[positions], budget, padded=padded)
        schedules.append([positions[batch] for batch in batches])
    return schedules


def micro_batches(lengths: np.ndarray, budget: int, *, padded: bool) -> list[np.ndarray]:
    """Group examples into micro-batches, longest first, as positions into `lengths`.

    Args:
        lengths: The tokens of each example.
        budget: The most tokens in a micro-batch. A longer example stands alone.
        padded: Whether examples are padded to the longest in their micro-batch, or else packed.
    """
    order = _longest_first(lengths)
    if not padded:
        return _pack(order, lengths, budget)
    cuts = [0]
    while cuts[-1] < len(order):
        longest = int(lengths[order[cuts[-1]]])
        cuts.append(cuts[-1] + max(1, budget // longest))
    return [order[start:end] for start, end in itertools.pairwise(cuts)]


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    return np.argsort(-lengths.astype(np.int64), kind="stable")


def _pack(order: np.ndarray, lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Fill each micro-batch with the longest examples left, then top it up with the shortest."""
    batches = []
    front, back = 0, len(order)  # order[front:back] is left
    while front < back:
        first = front
        last = back
        room = budget - int(lengths[order[front]])
        front += 1
        while front < back and lengths[order[front]] <= room:
            room -= int(lengths[order[front]])
            front += 1
        while front < back and lengths[order[back - 1]] <= room:
            back -= 1
            room -= int(lengths[order[back]])
        batches.append(np.concatenate([order[first:front], order[back:last]]))
    return batches
