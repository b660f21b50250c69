"""Looking at runs from outside. Needs no torch."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewell.console import say, shell_word
from tunewell.errors import Failed, Interrupted
from tunewell.launch.ray import jobs
from tunewell.launch.ray import state as on_ray
from tunewell.launch.slurm import cluster
from tunewell.launch.slurm import state as on_slurm
from tunewell.runs.folder import GOING, RunFolder

SCORES = ("eval/", "test/", "merge/max_logit_difference")


@dataclass(frozen=True)
class Run:
    """A run's folder. Each property reads it afresh."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def state(self) -> str:
        """queued, running, succeeded, failed, cancelled or interrupted."""
        return str(_follower(RunFolder(self.path)).status()["state"])

    @property
    def summary(self) -> dict[str, Any]:
        """The final figures; empty until the run has succeeded."""
        return self._current().read("summary")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One entry for each step and each evaluation."""
        return self._current().metrics()

    def _current(self) -> RunFolder:
        if (folder := RunFolder(self.path)).elsewhere():
            _follower(folder).status()
        return folder


def _follower(folder: RunFolder) -> on_ray.Follower | on_slurm.Follower:
    return on_ray.Follower(folder) if folder.read("ray") else on_slurm.Follower(folder)


def status_of(folder: RunFolder) -> dict[str, Any]:
    status = _follower(folder).status()  # first, since it may fetch the summary
    summary = folder.read("summary")
    scores = {key: value for key, value in summary.items() if key.startswith(SCORES)}
    return {"name": folder.path.name, "path": str(folder.path)} | status | scores


def cancel(folder: RunFolder) -> None:
    """Asks the run to save and stop, and waits until it has."""
    follower, withdrawn_at = _follower(folder), -math.inf
    if (status := follower.status())["state"] not in GOING:
        say(f"The run {folder.path.name} has already ended: {status['state']}.")
        return
    say("Waiting for the run to finish its step and save.")
    while status["state"] in GOING:
        folder.request_stop("cancel")  # again, as an attempt that is just starting forgets them
        waits_in_slurm = "slurm_job" in status and status["state"] == "queued"
        if (waits_in_slurm or folder.elsewhere()) and time.monotonic() > withdrawn_at + 10:
            withdrawn_at = time.monotonic()
            try:
                (on_slurm if waits_in_slurm else on_ray).cancel(folder)
            except cluster.Unanswered as error:
                say(f"Slurm can't be asked ({error}). The run will stop as soon as it starts.")
                return
            except jobs.Unanswered as error:
                raise Failed(f"The cluster can't be asked: {error}. Try again.") from None
        time.sleep(0.2)
        status = follower.status()
    say(f"The run {folder.path.name} has ended: {status['state']}.")


def log_lines(folder: RunFolder, follow: bool, done: int = 0) -> Iterator[str]:
    """From byte `done` on. While following, it also says why a run waits."""
    follower, reason = _follower(folder), None
    while True:
        status = follower.status() if follow or folder.elsewhere() else {}
        alive = follow and status.get("state") in GOING
        if folder.log.exists():
            with folder.log.open("rb") as file:
                file.seek(done)
                for line in file:
                    if line.endswith(b"\n") or not alive:
                        done += len(line)
                        yield line.decode(errors="replace").removesuffix("\n")
        if not alive:
            return
        if status["state"] == "queued" and status.get("reason", reason) != reason:
            say(reason := status["reason"])
        time.sleep(0.5)


def wait(folder: RunFolder) -> None:
    """Shows a submitted run's log, and ends as the run does. Ctrl-C leaves the run going."""
    from tunewell.tracking.report.live import shown_in_notebook

    where = shell_word(folder.path)
    try:
        with shown_in_notebook(folder):
            for line in log_lines(folder, True, folder.read("status").get("log_start", 0)):
                say(line)
    except KeyboardInterrupt:
        raise Interrupted(f"The run goes on. To stop it: tunewell cancel {where}") from None
    status = _follower(folder).status()
    if status["state"] == "failed":
        raise Failed(status["reason"])
    if status["state"] != "succeeded":
        raise Interrupted(f"The run is {status['state']}. Go on with: tunewell resume {where}")
