"""Follows a run's folder, and sends what is new to one tracker. See `uploaders`.

Usage: python -m tunewell.tracking.uploader TRACKER RUN STEP.
Standard input gives the job, and later how the run has ended.
Standard output takes what the user is to see.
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

from filelock import FileLock

from tunewell.console import shell_word
from tunewell.errors import first_line
from tunewell.job import loading, secrets
from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder
from tunewell.tracking import TITLES
from tunewell.tracking.base import Line, Tracker
from tunewell.tracking.uploaders import target

CLASSES = {"tensorboard": "TensorBoard", "mlflow": "Mlflow", "wandb": "Wandb", "hub": "Hub"}
SECONDS_TO_START = 120
SECONDS_OF_SILENCE = 30  # for which a tracker may keep a run that has ended waiting
SLOWEST_UPLOAD = 250_000  # bytes a second
LINES_AT_ONCE = 100


class Uploader:
    def __init__(self, name: str, folder: RunFolder, job: Job, step: int) -> None:
        self._name, self._folder, self._job, self._step = name, folder, job, step
        self._voice = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # what the libraries print may hold a token
        self._ended, self._state = threading.Event(), "interrupted"
        self._deadline = time.monotonic() + SECONDS_TO_START
        self._warned, self._read, self._offset = False, 0, 0
        self._unsent: list[Line] = []

    def watch(self) -> None:
        self._state = sys.stdin.readline().strip() or self._state
        self._deadline = max(self._deadline, time.monotonic() + SECONDS_OF_SILENCE)
        self._ended.set()
        while time.monotonic() < self._deadline:
            time.sleep(0.2)
        self._warn("it gives no answer")
        os._exit(0)

    def run(self) -> None:
        with FileLock(self._folder.path / f".{self._name}.lock"):  # against the last attempt's
            tracker, opened, failures, last_tries = self._tracker(), False, 0, 0
            while last_tries < tracker.last_tries:
                last = self._ended.is_set()
                self._allow()
                try:
                    if not opened:
                        tracker.open(self._step)
                        opened = True
                    self._send(tracker)
                    if last:
                        tracker.finish(self._state)
                        if self._state == "succeeded":
                            tracker.record["has_all"] = target(self._job, self._name)
                        return
                    tracker.tend()
                    failures = 0
                except Exception as error:  # whatever the library raises
                    failures, last_tries = failures + 1, last_tries + last
                    if failures > 1 or last_tries == tracker.last_tries:
                        self._warn(first_line(error)[:200])
                finally:
                    self._keep(tracker)
                if not last:
                    self._ended.wait(min(60, 2 ** min(failures + 1, 6)))
                elif last_tries < tracker.last_tries:
                    time.sleep(2 ** (last_tries - 1))

    def _tracker(self) -> Tracker:
        module = importlib.import_module(f"tunewell.tracking.{self._name}")
        kind, record = getattr(module, CLASSES[self._name]), self._folder.read(self._name)
        place, precision = target(self._job, self._name)[:2], self._job.compute.precision
        if record.get("place") != place:
            record = {"place": place, "sent": 0}
        # In another precision, steps that are done again come out differently.
        if kind.repeats or record.get("precision") != precision:
            kept = sum(line["step"] <= self._step for line in self._folder.metrics())
            record["sent"] = min(record["sent"], kept)
        record["precision"], self._kept = precision, ""
        tracker: Tracker = kind(
            self._job, self._folder, record, self._say, self._allow, self._export
        )
        return tracker

    def _send(self, tracker: Tracker) -> None:
        with suppress(FileNotFoundError), (self._folder.path / "metrics.jsonl").open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset, self._read = self._offset + len(line), self._read + 1
                    if self._read > tracker.record["sent"]:
                        self._unsent.append(json.loads(line))
        while lines := self._unsent[:LINES_AT_ONCE]:
            tracker.log(lines)
            del self._unsent[: len(lines)]
            tracker.record["sent"] += len(lines)
            self._allow()

    def _keep(self, tracker: Tracker) -> None:
        if self._kept != (now := json.dumps(tracker.record)):
            with suppress(OSError):
                self._folder.write(self._name, tracker.record)
                self._kept = now

    def _allow(self, upload: Path | None = None) -> None:
        size = sum(file.stat().st_size for file in upload.rglob("*")) if upload else 0
        more = SECONDS_TO_START + size / SLOWEST_UPLOAD if upload else SECONDS_OF_SILENCE
        self._deadline = time.monotonic() + more

    def _export(self, step: int, into: Path) -> None:
        from tunewell.exporters.checkpoint import export_step

        export_step(into, self._folder, self._job, step)

    def _say(self, message: str) -> None:
        with suppress(OSError):
            print(json.dumps(secrets.masked(message)), file=self._voice)

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            self._say(
                f"Warning: {TITLES[self._name]} did not take the run ({cause}). All is kept in the "
                "run's folder. After the run, this sends whatever is still missing: "
                f"tunewell resume {shell_word(self._folder.path)}"
            )


def main(name: str, run: str, step: str) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR2):  # meant for the workers, which then tell us
        signal.signal(number, signal.SIG_IGN)
    os.environ["OMP_NUM_THREADS"] = "1"
    if name == "hub" and "SLURM_JOB_ID" in os.environ:
        os.environ.pop("HF_HUB_OFFLINE", None)  # which the batch script sets
    job = loading.undumped(json.loads(sys.stdin.readline()))
    os.environ.update(job.env)
    uploader = Uploader(name, RunFolder(Path(run)), job, int(step))
    threading.Thread(target=uploader.watch, daemon=True).start()
    uploader.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # a library's threads could hold the run up
