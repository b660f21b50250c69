"""One reader for each file format. A reader streams chunks and keeps cells as they were."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tunewell.data.columns import KNOWN_NAMES, Roles
from tunewell.data.rows import Chunk, Record, Remark, chunked, readings_of


@dataclass
class SourceFile:
    """A file that is being read, with the reader's settings and what it has found so far."""

    path: Path
    title: str  # the file as messages name it
    wanted: frozenset[str] = frozenset()  # the folded columns in use; empty: not yet known
    sheet: str | None = None
    notes: dict[str, bool] = field(default_factory=dict)  # the reader's decisions; True: doubtful
    learned: dict[str, Any] = field(default_factory=dict)  # caches slow findings between readings
    every_column: bool = False
    # For rows to predict: the folded columns that the model was trained on. Each row then counts,
    # also an empty one, so that the results line up.
    trained: frozenset[str] | None = None
    roles: Roles = field(default_factory=dict)  # the columns of each role that is known so far
    share_read: float = 0.0
    spellings: dict[str, str] = field(default_factory=dict)  # each folded name's original spelling
    remarks: list[tuple[int, Remark]] = field(default_factory=list)  # for the next chunk

    @property
    def is_predicted(self) -> bool:
        """Whether the file holds rows to predict, rather than training or evaluation data."""
        return self.trained is not None

    @property
    def likely_names(self) -> frozenset[str]:
        """The column names by which a reader recognises a header row."""
        return self.wanted or KNOWN_NAMES | (self.trained or frozenset())

    @property
    def kept_columns(self) -> frozenset[str]:
        """The top-level columns that a reader must keep. An empty set means all of them."""
        if self.every_column:
            return frozenset()
        return frozenset(column for name in self.wanted for column, _ in readings_of(name))

    def note(self, remark: str, *, doubtful: bool = False) -> None:
        """Record a decision of the reader for the user. `doubtful` marks it as a guess."""
        self.notes[f"{self.title}: {remark}"] = doubtful

    def chunks(self, unit: str, records: Iterable[Record]) -> Iterator[Chunk]:
        """Gathers this file's rows into chunks."""
        for chunk in chunked(self.title, unit, records, self.kept_columns):
            last = chunk.numbers[-1]
            chunk.spellings = self.spellings
            chunk.remarks = [(number, remark) for number, remark in self.remarks if number <= last]
            del self.remarks[: len(chunk.remarks)]
            yield chunk


class FormatReader(Protocol):
    def __call__(self, source_file: SourceFile) -> Iterator[Chunk]: ...
