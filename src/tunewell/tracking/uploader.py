"""The process that follows a run's folder and sends what is new to one tracker.

Usage: python -m tunewell.tracking.uploader TRACKER RUN STEP

`uploaders` starts it, and writes two lines to its standard input: the job as JSON, and later the
state in which the run has ended. Each line of its standard output is a message for the user, as
a JSON string.

The main thread talks to the tracker's library, which may fail or hang. A watchdog thread waits for
the run's end, and then ends the process if the library stays silent for too long.
"""

import importlib
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from tunewell.console import shell_word
from tunewell.errors import first_line
from tunewell.files.follow import Tail
from tunewell.job import loading, secrets
from tunewell.job.schema import Job
from tunewell.job.trackers import TRACKERS
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import TrackerState
from tunewell.tracking import delivery, destination
from tunewell.tracking.base import Line, Tracker

SECONDS_TO_START = 120
SECONDS_OF_SILENCE = 30  # Once the run has ended, a tracker may stay silent for this long.
MAX_PAUSE_SECONDS = 60
SLOWEST_UPLOAD = 250_000  # bytes a second
LINES_AT_ONCE = 100


class Uploader:
    """Keeps one tracker up to date with a run that starts or resumes from `step`."""

    def __init__(self, name: str, folder: RunFolder, job: Job, step: int) -> None:
        self._spec = TRACKERS[name]
        self._folder = folder
        self._job = job
        self._first_step = step

        # Only our own messages reach the user, since what a library prints may hold a token.
        self._messages = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._has_warned = False

        self._run_ended = threading.Event()
        self._run_state = "interrupted"  # if the trainer dies before it tells us
        self._deadline = time.monotonic() + SECONDS_TO_START

        self._metrics = Tail(folder.metrics_file)
        self._lines_read = 0
        self._unsent: list[Line] = []
        self._is_open = False
        self._saved_state: dict[str, Any] | None = None

    def run(self) -> None:
        """Upload a run's records to its tracker as they appear, and finish once the run ends."""
        # The last attempt's uploader may still be at work.
        with FileLock(self._folder.path / f".{self._spec.name}.lock"):
            tracker = self._make_tracker()
            failures = self._follow(tracker)
            self._finish(tracker, failures)

    def watchdog(self) -> None:
        """Wait for the run to end, and then exit this process if the upload passes its deadline."""
        self._run_state = sys.stdin.readline().strip() or self._run_state
        self._deadline = max(self._deadline, time.monotonic() + SECONDS_OF_SILENCE)
        self._run_ended.set()
        while time.monotonic() < self._deadline:
            time.sleep(0.2)
        self._warn_once("it gives no answer")
        os._exit(0)

    def _follow(self, tracker: Tracker) -> int:
        """Send new metrics until the run ends. Return how many tries in a row have just failed."""
        failures = 0
        while not self._run_ended.is_set():
            try:
                self._send_metrics(tracker)
                tracker.poll()
                failures = 0
            except Exception as error:  # A tracker's library may raise anything.
                failures += 1
                if failures > 1:
                    self._warn_once(first_line(error)[:200])
            finally:
                self._save_state(tracker)
            self._run_ended.wait(min(MAX_PAUSE_SECONDS, 2 ** (failures + 1)))
        return failures

    def _finish(self, tracker: Tracker, failures: int) -> None:
        """Send the remaining metrics and close the tracker's run, with a few retries."""
        for attempt in range(tracker.final_tries):
            if attempt:
                time.sleep(2 ** (attempt - 1))
            try:
                self._send_metrics(tracker)
                tracker.finish(self._run_state)
                if self._run_state == "succeeded" and not tracker.state.offline:
                    tracker.state.has_all = delivery(self._job, self._spec.name)
                return
            except Exception as error:  # A tracker's library may raise anything.
                failures += 1
                if failures > 1 or attempt == tracker.final_tries - 1:
                    self._warn_once(first_line(error)[:200])
            finally:
                self._save_state(tracker)

    def _make_tracker(self) -> Tracker:
        module = importlib.import_module(f"tunewell.tracking.{self._spec.name}")
        tracker_class: type[Tracker] = getattr(module, self._spec.class_name)
        return tracker_class(
            job=self._job,
            folder=self._folder,
            state=self._load_state(tracker_class.resends_steps),
            say=self._say,
            expect_upload=self._expect_upload,
            export_step=self._export_step,
        )

    def _load_state(self, resends_steps: bool) -> TrackerState:
        """Load the record of what the tracker has received, rewound to resend repeated steps."""
        state = self._folder.read_tracker(self._spec.name)
        # The server and the experiment. A new registered name leaves the run where it is.
        place = destination(self._job, self._spec.name)[:2]
        if state.place != place:
            state = TrackerState(place=place, sent=0)

        # In another precision, steps that are done again come out differently.
        precision = self._job.compute.precision
        if resends_steps or state.precision != precision:
            kept = [line for line in self._folder.metrics() if line["step"] <= self._first_step]
            state.sent = min(state.sent, len(kept))
        state.precision = precision
        return state

    def _save_state(self, tracker: Tracker) -> None:
        state = tracker.state.to_dict()
        if state != self._saved_state:
            with suppress(OSError):
                self._folder.save_tracker(self._spec.name, tracker.state)
                self._saved_state = state

    def _send_metrics(self, tracker: Tracker) -> None:
        """Opens the tracker if need be, and sends it the lines that it lacks."""
        self._extend_deadline(SECONDS_OF_SILENCE)
        if not self._is_open:
            tracker.open(self._first_step)
            self._is_open = True

        for line in self._metrics.new_lines():
            self._lines_read += 1
            if self._lines_read > tracker.state.sent:
                self._unsent.append(json.loads(line))

        while self._unsent:
            lines = self._unsent[:LINES_AT_ONCE]
            tracker.log(lines)
            del self._unsent[: len(lines)]
            tracker.state.sent += len(lines)
            self._extend_deadline(SECONDS_OF_SILENCE)

    def _extend_deadline(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def _expect_upload(self, folder: Path, wait: float = 0) -> None:
        """Move the watchdog's deadline, to allow for `wait` seconds and the upload of a folder."""
        size = sum(file.stat().st_size for file in folder.rglob("*"))
        self._extend_deadline(wait + SECONDS_TO_START + size / SLOWEST_UPLOAD)

    def _export_step(self, step: int, into: Path) -> None:
        from tunewell.exporters.checkpoint import export_step  # This imports torch.

        export_step(into, self._folder, self._job, step)

    def _say(self, message: str) -> None:
        with suppress(OSError):
            print(json.dumps(secrets.redact(message)), file=self._messages)

    def _warn_once(self, cause: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        self._say(
            f"Warning: {self._spec.title} did not take the run ({cause}). All is kept in the "
            "run's folder. After the run, this sends whatever is still missing: "
            f"tunewell resume {shell_word(self._folder.path)}"
        )


def main(name: str, run: str, step: str) -> None:
    """Read the job from standard input, and send the run in the folder `run` to a tracker."""
    for number in (signal.SIGTERM, signal.SIGUSR2):  # These are meant for the workers.
        signal.signal(number, signal.SIG_IGN)
    os.environ["OMP_NUM_THREADS"] = "1"
    if name == "hub" and "SLURM_JOB_ID" in os.environ:
        os.environ.pop("HF_HUB_OFFLINE", None)  # The batch script sets this.
    job = loading.undumped(json.loads(sys.stdin.readline()))
    os.environ.update(job.env)
    uploader = Uploader(name, RunFolder(Path(run)), job, int(step))
    threading.Thread(target=uploader.watchdog, daemon=True).start()
    uploader.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # a library's threads could hold the run up
