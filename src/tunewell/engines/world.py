"""The workers of a run, and how they agree on small things. A lone worker is a team of one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch.distributed as dist

from tunewell.errors import Refused

Value = TypeVar("Value")


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: Any = None  # over Gloo, whatever the device
    saving_group: Any = None  # another, for the threads that complete checkpoints
    meetings: int = 0  # begun so far, by which a worker that lags is told from those that wait
    activity: int = 0  # counts up as long as this worker gets anything done

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every worker's value, by rank."""
        if self.size == 1:
            return [value]
        self.meetings += 1
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        self.activity += 1
        return values

    def gather_while_saving(self, value: Value) -> list[Value]:
        """As `gather`, for a thread that runs beside training."""
        return replace(self, group=self.saving_group).gather(value)

    def counted(self, values: Iterable[Value]) -> Iterator[Value]:
        """Each counts as activity, so that a long save is not taken for a hang."""
        for value in values:
            self.activity += 1
            yield value

    def from_main(self, decide: Callable[[], Value]) -> Value:
        """The first worker decides for all. Its refusal is everyone's."""
        value = refusal = None
        try:
            value = decide() if self.is_main else None
        except Refused as error:
            refusal = str(error)
        decided: Any
        decided, refusal = self.gather((value, refusal))[0]
        if refusal is not None:
            raise Refused(refusal)
        return decided
