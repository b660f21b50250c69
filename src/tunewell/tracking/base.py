"""The interface between an uploader and a tracker's library."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import TrackerState
from tunewell.tracking import public

Line = dict[str, Any]  # one line of metrics.jsonl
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
    state: TrackerState  # stored in the run folder, so that it survives a resume
    say: Callable[[str], None]  # shows a message to the user
    expect_upload: Callable[..., None]  # extends the deadline by a folder's upload and any `wait`
    export_step: Callable[[int, Path], None]  # writes a checkpoint's model into a folder

    # Whether the steps that a resumed run does again are sent again.
    resends_steps: ClassVar[bool] = True
    # How many times the last upload is tried once the run has ended.
    final_tries: ClassVar[int] = 2

    def open(self, step: int) -> None:
        """Connect to the service. `step` is the step from which training starts or resumes."""

    def log(self, lines: list[Line]) -> None:
        """Sends new lines of metrics.jsonl."""

    def poll(self) -> None:
        """Do any periodic work besides logging. This is called every few seconds during the run."""

    def finish(self, run_state: str) -> None:
        """Close the run on the service.

        If `run_state` is `succeeded`, the model, summary and report are already in the run's
        folder.
        """

    def settings(self) -> dict[str, Any]:
        """Returns the job without secrets and local paths, to be logged as parameters."""
        return public.settings(self.job)

    def results(self) -> dict[str, float]:
        """Return the run's final metrics, with `eval/` renamed to `best/eval/`.

        The prefix keeps them from being plotted as further points of the evaluation curves.
        """
        results = {}
        for key, value in numbers(self.folder.read_summary().select(*RESULT_PREFIXES)).items():
            name = f"best/{key}" if key.startswith("eval/") else key
            results[name] = value
        return results


def numbers(line: Line) -> dict[str, float]:
    """Return the numeric entries of a metrics line, except for the step."""
    return {
        key: value for key, value in line.items() if key != "step" and type(value) in (int, float)
    }
