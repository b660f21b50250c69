"""The workers of a run, and the collectives by which they exchange small Python values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch.distributed as dist

from tunewell.errors import BadReward, Refused

Value = TypeVar("Value")


@dataclass
class World:
    """This worker's rank and process groups. `World()` is a single process on its own."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: Any = None  # This process group uses Gloo, whatever the device.
    saving_group: Any = None  # This second group is for the threads that complete checkpoints.
    # The watchdog reads these two counters, to tell a worker that hangs from those that wait.
    collectives: int = 0  # collectives that this worker has entered
    activity: int = 0  # rises as long as this worker gets anything done

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Return every worker's value, in order of rank. The values are pickled."""
        if self.size == 1:
            return [value]
        self.collectives += 1
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        self.activity += 1
        return values

    def barrier(self) -> None:
        """Waits until every worker has come this far."""
        self.gather(None)

    def gather_while_saving(self, value: Value) -> list[Value]:
        """Gather a value from every worker, for the thread that saves checkpoints.

        It uses a process group of its own, so that it can't interleave with training's collectives.
        """
        return replace(self, group=self.saving_group).gather(value)

    def as_activity(self, values: Iterable[Value]) -> Iterator[Value]:
        """Yield the values and count each as progress, so a long save isn't taken for a hang."""
        for value in values:
            self.activity += 1
            yield value

    def from_main(self, decide: Callable[[], Value]) -> Value:
        """Calls `decide` on the main worker alone, and returns its result on all.

        If it raises `Refused` or `BadReward`, so does every worker.
        """
        value: Any = None
        refusal = None
        if self.is_main:
            try:
                value = decide()
            except (Refused, BadReward) as error:
                refusal = BadReward if isinstance(error, BadReward) else Refused, str(error)
        value, refusal = self.gather((value, refusal))[0]
        if refusal is not None:
            kind, message = refusal
            raise kind(message)
        return value
