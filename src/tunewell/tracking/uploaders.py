"""Starts an uploader for each of a job's trackers, and passes on what it says.

An uploader is a process, so that no import, outage or hang of a tracker's library touches training.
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
from tunewell.job.trackers import TRACKERS
from tunewell.runs.folder import RunFolder


class _UploaderProcess:
    """Starts one uploader process, writes to it, and shows its messages to the user."""

    def __init__(self, name: str, folder: RunFolder, job: Job, step: int) -> None:
        self._title = TRACKERS[name].title
        command = [sys.executable, "-P", "-m", "tunewell.tracking.uploader"]
        self._process = subprocess.Popen(
            [*command, name, str(folder.path), str(step)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self.send(json.dumps(dump(job)))
        # The thread runs in a copy of this context, so that its messages reach the run's log.
        context = contextvars.copy_context()
        self._listener = threading.Thread(target=context.run, args=(self._listen,), daemon=True)
        self._listener.start()

    def send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(f"{line}\n".encode())

    def wait(self) -> None:
        self._listener.join()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process:
            for line in self._process.stdout:
                with suppress(OSError):  # the log's disk may be full
                    say(json.loads(line))
        if self._process.returncode:
            warn(f"{self._title}'s process ended with status {self._process.returncode}.")


@contextmanager
def tracked(
    names: Sequence[str], folder: RunFolder, job: Job, step: int
) -> Iterator[Callable[[str], None]]:
    """Has the trackers of these `names` follow an attempt that starts from `step`.

    Yields a function that tells them the run's final state, and waits for them. If the block
    doesn't call it, they are told that the run was interrupted or has failed.

    Example:
        with tracked(tracking.chosen(job), folder, job, step=0) as end:
            train()
            end("succeeded")
    """
    running = [_UploaderProcess(name, folder, job, step) for name in names]

    def end(state: str) -> None:
        ending = list(running)
        running.clear()  # only the first call counts
        for uploader in ending:
            uploader.send(state)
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
    if not _trackers_behind(folder, job):
        say(f"The run {folder.path.name} has already succeeded; nothing is left to do.")
        return
    tracking.require(job, folder.kind)
    with folder.owned():
        last_step = folder.read_status().step
        with tracked(_trackers_behind(folder, job), folder, job, last_step) as end:
            end("succeeded")
    behind = _trackers_behind(folder, job)
    if behind:
        title = TRACKERS[behind[0]].title
        raise Failed(f"{title} still lacks some of the run. Fix the cause above, and try again.")


def _trackers_behind(folder: RunFolder, job: Job) -> list[str]:
    """Return the names of the job's trackers that have not yet received the whole run."""
    behind = []
    for name in tracking.chosen(job, folder.kind):
        wanted = tracking.delivery(job, name)
        delivered = folder.read_tracker(name).has_all or []
        if delivered[: len(wanted)] != wanted:  # One that also has the rows lacks nothing.
            behind.append(name)
    return behind
