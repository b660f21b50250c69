"""Counts the suspicious rows and unused columns of a source, to warn once about each cause."""

import itertools
from dataclasses import asdict, dataclass, field
from typing import Any

from tunewell.data.rows import Chunk
from tunewell.errors import listed, plural

MAX_INSTANCES = 40
MAX_UNREAD = 1000


@dataclass
class Count:
    """How many rows have a remark with one cause, and where the first of them is."""

    fix: str
    file: int  # the first row's file, as an index into the source's files
    place: str  # such as "line 7"
    rows: int = 0
    instances: list[str] = field(default_factory=list)


@dataclass
class Tally:
    """The counts of one source's suspicious rows, and the names of its unused columns."""

    counts: dict[str, Count] = field(default_factory=dict)  # by cause
    unread: dict[str, None] = field(default_factory=dict)  # an ordered set of names

    def add(self, chunk: Chunk, file: int) -> None:
        """Count a chunk's remarks and unused columns. `file` is the index of the chunk's file."""
        seen = set()
        for number, remark in sorted(chunk.remarks, key=lambda entry: entry[0]):
            first = Count(remark.fix, file, f"{chunk.unit} {number}")
            count = self.counts.setdefault(remark.cause, first)
            if (number, remark.cause) not in seen:
                count.rows += 1
                seen.add((number, remark.cause))
            instances = dict.fromkeys([*count.instances, *remark.instances])
            count.instances = list(itertools.islice(instances, MAX_INSTANCES))
        self.unread |= dict.fromkeys(chunk.unread[: MAX_UNREAD - len(self.unread)])

    def warnings(self, titles: list[str]) -> list[str]:
        """Return one warning for each cause. `titles` names the source's files."""
        messages = []
        for cause, count in self.counts.items():
            instances = f": {listed(count.instances)}" if count.instances else ""
            messages.append(
                f"In {plural(count.rows, 'row')}, {cause}{instances} "
                f"(first at {titles[count.file]}, {count.place}). {count.fix}."
            )
        return messages

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Tally":
        counts = {cause: Count(**count) for cause, count in content["counts"].items()}
        return cls(counts, content["unread"])
