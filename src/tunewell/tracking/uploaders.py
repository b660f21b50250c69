"""Starts a courier for each of a job's trackers, and passes on what it says.

A courier is a process, so that no import, outage or hang of a tracker's library touches training.
It ends by itself within a bounded time of the run's end, however the run ends.
"""

import contextvars
import json
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from tunewell import tracking
from tunewell.console import say, warn
from tunewell.errors import Failed
from tunewell.job.loading import dump
from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder
from tunewell.tracking import TITLES


class _Courier:
    def __init__(self, name: str, folder: RunFolder, job: Job, step: int) -> None:
        self._name = name
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "tunewell.tracking.uploader",
                name,
                str(folder.path),
                str(step),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self.tell(json.dumps(dump(job)))
        self._listener = threading.Thread(
            target=contextvars.copy_context().run, args=(self._listen,), daemon=True
        )
        self._listener.start()

    def tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(f"{line}\n".encode())

    def _listen(self) -> None:
        with self._process:
            for line in self._process.stdout or ():
                with suppress(OSError):  # the log's disk may be full
                    say(json.loads(line))
        if self._process.returncode:
            warn(f"{TITLES[self._name]}'s process ended with status {self._process.returncode}.")

    def wait(self) -> None:
        self._listener.join()


@contextmanager
def tracked(
    names: Sequence[str], folder: RunFolder, job: Job, step: int
) -> Iterator[Callable[[str], None]]:
    """Yields a function that tells the trackers how the run has ended, and waits for them."""
    couriers = [_Courier(name, folder, job, step) for name in names]

    def end(state: str) -> None:
        ending, couriers[:] = list(couriers), []
        for uploader in ending:
            uploader.tell(state)
        for uploader in ending:
            uploader.wait()

    try:
        yield end
    except KeyboardInterrupt:
        end("interrupted")
        raise
    finally:
        end("failed")


def catch_up(folder: RunFolder, job: Job) -> None:
    """Sends a run that has succeeded to those of the job's trackers that lack some of it."""
    curves = "merge" not in folder.read("setup")

    def lacking() -> list[str]:
        names = tracking.chosen(job, curves=curves)
        return [name for name in names if folder.read(name).get("has_all") != target(job, name)]

    if not lacking():
        say(f"The run {folder.path.name} has already succeeded; nothing is left to do.")
        return
    tracking.require(job, curves=curves)
    with folder.owned(), tracked(lacking(), folder, job, folder.read("status")["step"]) as end:
        end("succeeded")
    for name in lacking():
        raise Failed(f"{TITLES[name]} still lacks some of the run. Try again later.")


def target(job: Job, name: str) -> list[object]:
    """Where a tracker's copy lies. Another place has none of what this one was sent."""
    if name == "hub":
        return [job.hub and job.hub.repo]
    more = [job.track.experiment, job.track.registered_name] if name == "mlflow" else []
    return [getattr(job.track, name), *more]
