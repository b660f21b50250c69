"""What a courier asks of a tracker. Any call may fail, and is then repeated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder

Line = dict[str, Any]


@dataclass
class Tracker:
    job: Job
    folder: RunFolder
    record: dict[str, Any]  # kept in the run folder from one attempt to the next
    say: Callable[[str], None]
    expect: Callable[[Path], None]  # grants the time that uploading a folder may take
    export: Callable[[int, Path], None]  # writes a checkpoint's model into a folder

    # Whether the steps that a resumed run does again are sent again.
    repeats: ClassVar[bool] = True
    last_tries: ClassVar[int] = 2

    def open(self, step: int) -> None:
        """`step`: the last that this attempt starts from."""

    def log(self, lines: list[Line]) -> None:
        """New lines of metrics.jsonl."""

    def tend(self) -> None:
        """Called every few seconds while the run goes on."""

    def finish(self, state: str) -> None:
        """With `succeeded`, the model, the summary and the report are in the folder."""

    def settings(self) -> dict[str, Any]:
        return self.job.model_dump(exclude_none=True)

    def results(self) -> dict[str, float]:
        """The summary's numbers, under names that no curve has."""
        summary = self.folder.read("summary")
        return {
            f"best/{key}" if key.startswith("eval/") else key: value
            for key, value in numbers(summary)
            if key.startswith(("eval/", "test/", "before/", "rows/", "train/", "merge/", "best_"))
        }


def numbers(line: Line) -> Iterator[tuple[str, float]]:
    return ((k, v) for k, v in line.items() if k != "step" and type(v) in (int, float))
