"""The interface between an uploader and a tracker's library."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import TrackerState
from tunewell.tracking import public

Line = dict[str, Any]  # of metrics.jsonl
RESULT_PREFIXES = (
    "eval/",
    "test/",
    "before/",
    "with_repeats/",
    "rows/",
    "train/",
    "merge/",
    "best_",
)


@dataclass
class Tracker:
    """Sends one run to one service. Any call may fail, and is then repeated."""

    job: Job
    folder: RunFolder
    state: TrackerState  # kept in the run folder from one attempt to the next
    say: Callable[[str], None]  # shows a message to the user
    expect_upload: Callable[..., None]  # grants the time to upload a folder, after any `wait`
    export_step: Callable[[int, Path], None]  # writes a checkpoint's model into a folder

    # Whether the steps that a resumed run does again are sent again.
    resends_steps: ClassVar[bool] = True
    # How often it is tried once the run has ended.
    final_tries: ClassVar[int] = 2

    def open(self, step: int) -> None:
        """Connects, for an attempt that starts from the checkpoint of `step`."""

    def log(self, lines: list[Line]) -> None:
        """Sends new lines of metrics.jsonl."""

    def poll(self) -> None:
        """Does any other work. It is called every few seconds while the run goes on."""

    def finish(self, run_state: str) -> None:
        """Closes the run. If that has `succeeded`, its model, summary and report are written."""

    def settings(self) -> dict[str, Any]:
        """Returns the job without secrets and local paths, to be logged as parameters."""
        return public.settings(self.job)

    def results(self) -> dict[str, float]:
        """Return the run's final metrics. Keys of `eval/` get `best/`, to stay off the curves."""
        results = {}
        for key, value in numbers(self.folder.read_summary().select(*RESULT_PREFIXES)).items():
            name = f"best/{key}" if key.startswith("eval/") else key
            results[name] = value
        return results


def numbers(line: Line) -> dict[str, float]:
    """Returns the entries that can be plotted: no step, text, boolean or None."""
    return {
        key: value for key, value in line.items() if key != "step" and type(value) in (int, float)
    }
