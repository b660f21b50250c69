"""One reader for each file format. A reader streams chunks and keeps cells as they were."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tunewell.data.rows import Chunk


@dataclass
class SourceFile:
    """One file, and what a reader may need to know about it."""

    path: Path
    title: str  # the file as messages name it
    wanted: frozenset[str] = frozenset()  # the folded columns in use; empty: not yet known
    sheet: str | None = None
    notes: dict[str, None] = field(default_factory=dict)  # what the reader decided, in order
    learned: dict[str, Any] = field(default_factory=dict)  # kept between readings, as it is slow
    every_column: bool = False
    share_read: float = 0.0

    def note(self, remark: str) -> None:
        self.notes[f"{self.title}: {remark}"] = None


class Reader(Protocol):
    def __call__(self, source_file: SourceFile) -> Iterator[Chunk]: ...
