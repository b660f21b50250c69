"""Reads a run's status and log, cancels it or waits for it, without importing torch."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewell.console import say, shell_word
from tunewell.errors import Failed, Interrupted
from tunewell.files.follow import Tail
from tunewell.launch.ray import jobs
from tunewell.launch.ray import state as on_ray
from tunewell.launch.slurm import cluster
from tunewell.launch.slurm import state as on_slurm
from tunewell.runs import repeats
from tunewell.runs.folder import RunFolder, opened
from tunewell.runs.records import Status

SCORES = ("eval/", "test/", "merge/max_logit_difference")
SECONDS_BETWEEN_CANCELS = 10


@dataclass(frozen=True)
class Run:
    """A handle on a run's folder, which every verb takes in place of a path.

    Each property reads the folder afresh.

    Example:
        run = tunewell.train("job.yaml")
        print(run.state, run.summary["eval/loss"], run.path / "model")
    """

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def state(self) -> str:
        """queued, running, succeeded, failed, cancelled or interrupted."""
        return current_status(opened(self.path)).state

    @property
    def summary(self) -> dict[str, Any]:
        """The final metrics; empty until the run has succeeded."""
        return self._up_to_date_folder().read_summary().to_dict()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One entry for each step and each evaluation."""
        return self._up_to_date_folder().metrics()

    def _up_to_date_folder(self) -> RunFolder:
        folder = opened(self.path)
        if folder.remote_path():
            current_status(folder)  # This syncs the local copy of the remote run.
        return folder


def current_status(folder: RunFolder) -> Status:
    """Return a run's status, after asking its cluster if it has one.

    If the run has ended and its report.html is out of date, also rewrite that.
    """
    status = _follower(folder).status()
    if status.state != "succeeded":  # The stored step is that of the last heartbeat.
        status = status.replace(step=max(status.step, folder.last_logged_step()))
    if not status.is_active and _page_is_out_of_date(folder, status):
        from tunewell.tracking.report import live

        live.write(folder, status.state, status.reason)
    return status


def _page_is_out_of_date(folder: RunFolder, status: Status) -> bool:
    """Return whether an ended run's report.html is missing or was written while it still ran.

    That happens when its process is killed or its machine is lost.
    """
    if not folder.report.exists():
        return status.step > 0 and folder.read_status().is_active
    with suppress(OSError), folder.report.open("rb") as page:
        head = page.read(2**13)
        return b'<meta http-equiv="refresh"' in head or b'<meta name="spare-page">' in head
    return False


def _follower(folder: RunFolder) -> on_ray.Follower | on_slurm.Follower:
    """Return the object that reads a run's status from Ray, from Slurm or from its folder."""
    if folder.read_ray():
        return on_ray.Follower(folder)
    return on_slurm.Follower(folder)  # This follows a local run too.


def status_of(folder: RunFolder) -> dict[str, Any]:
    """Returns what `tunewell status` shows: the run's name, path, status and scores."""
    status = current_status(folder)  # This comes first, since it may fetch the summary.
    summary = folder.read_summary()
    scores = summary.select(*SCORES, "pruned")
    metric = summary.to_dict().get("verdict/metric")
    if metric:
        scores["metric"] = metric
    for split in repeats.SPLITS:
        scores |= repeats.only_scores(summary.to_dict(), split)
    for split, count in repeats.in_scores(folder).items():
        scores[f"trained_on/{split}"] = count
    return {"name": folder.path.name, "path": str(folder.path), **status.to_dict(), **scores}


def cancel(folder: RunFolder) -> None:
    """Asks the run to save and stop, and waits until it has."""
    follower = _follower(folder)
    status = follower.status()
    if not status.is_active:
        say(f"The run {folder.path.name} has already ended: {status.state}.")
        return

    on_ray.require_trusted(folder)
    say("Waiting for the run to finish its step and save.")
    last_cancel = -math.inf
    while status.is_active:
        folder.request_stop("cancel")  # Ask each time: a run clears requests as it starts.
        # That request reaches neither a job in Slurm's queue nor a run that is only mirrored here.
        waits_in_slurm = status.slurm_job is not None and status.state == "queued"
        is_due = time.monotonic() > last_cancel + SECONDS_BETWEEN_CANCELS
        if is_due and (waits_in_slurm or folder.remote_path()):
            last_cancel = time.monotonic()
            try:
                if waits_in_slurm:
                    on_slurm.cancel(folder)
                else:
                    on_ray.cancel(folder)
            except cluster.Unanswered as error:
                say(f"Slurm can't be asked ({error}). The run will stop as soon as it starts.")
                return
            except jobs.Unanswered as error:
                raise Failed(f"The cluster can't be asked: {error}. Try again.") from None
        time.sleep(0.2)
        status = follower.status()
    say(f"The run {folder.path.name} has ended: {status.state}.")


def wait_for_job_to_exit(folder: RunFolder) -> None:
    """Waits for a run's Slurm or Ray job, which outlasts the run's success by some seconds."""
    follower = _follower(folder)
    while follower.has_active_job():
        time.sleep(0.5)


def log_lines(folder: RunFolder, follow: bool, offset: int = 0) -> Iterator[str]:
    """Yields the log's lines from byte `offset` on.

    With `follow` it goes on until the run ends, and says why a queued run waits.
    """
    follower = _follower(folder)
    log = Tail(folder.log, offset)
    if follow:
        last_reason = None
        status = follower.status()
        while status.is_active:
            on_ray.require_trusted(folder)
            yield from map(_decode, log.new_lines())
            if status.state == "queued" and status.reason and status.reason != last_reason:
                last_reason = status.reason
                say(status.reason)
            time.sleep(0.5)
            status = follower.status()
    elif folder.remote_path():
        follower.status()  # This syncs the local copy of the remote run.
    yield from map(_decode, log.new_lines(final=True))


def _decode(line: bytes) -> str:
    return line.decode(errors="replace").removesuffix("\n")


def wait(folder: RunFolder) -> None:
    """Print a submitted run's log until it ends, and raise an error unless it has succeeded.

    Ctrl-C stops the waiting, and leaves the run going.
    """
    from tunewell.tracking.report.live import shown_in_notebook

    run = shell_word(folder.path)
    try:
        with shown_in_notebook(folder):
            for line in log_lines(folder, follow=True, offset=folder.read_status().log_start):
                say(line)
    except KeyboardInterrupt:
        raise Interrupted(f"The run goes on. To stop it: tunewell cancel {run}") from None
    status = current_status(folder)
    if status.state == "failed":
        raise Failed(status.reason)
    if status.state != "succeeded":
        raise Interrupted(f"The run is {status.state}. Go on with: tunewell resume {run}")
