"""Looking at runs from outside. Needs no torch."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewell.errors import Failed, Interrupted
from tunewell.launch.slurm import state
from tunewell.launch.slurm.cluster import Unanswered
from tunewell.launch.slurm.state import Follower
from tunewell.progress import say, shell_word
from tunewell.runs.folder import RunFolder

GOING = ("queued", "running")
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
        return str(Follower(RunFolder(self.path)).status()["state"])

    @property
    def summary(self) -> dict[str, Any]:
        """The final figures; empty until the run has succeeded."""
        return RunFolder(self.path).read("summary")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One entry for each step and each evaluation."""
        return RunFolder(self.path).metrics()


def status_of(folder: RunFolder) -> dict[str, Any]:
    summary = folder.read("summary")
    scores = {key: value for key, value in summary.items() if key.startswith(SCORES)}
    return {"name": folder.path.name, "path": str(folder.path)} | Follower(folder).status() | scores


def cancel(folder: RunFolder) -> None:
    """Asks the run to save and stop, and waits until it has."""
    follower, withdrawn_at = Follower(folder), -math.inf
    if (status := follower.status())["state"] not in GOING:
        say(f"The run {folder.path.name} has already ended: {status['state']}.")
        return
    say("Waiting for the run to finish its step and save.")
    while status["state"] in GOING:
        folder.request_stop("cancel")  # again, as an attempt that is just starting forgets them
        if (
            "slurm_job" in status
            and status["state"] == "queued"
            and time.monotonic() > withdrawn_at + 10
        ):
            withdrawn_at = time.monotonic()
            try:
                state.cancel(folder)
            except Unanswered as error:
                say(f"Slurm can't be asked ({error}). The run will stop as soon as it starts.")
                return
        time.sleep(0.2)
        status = follower.status()
    say(f"The run {folder.path.name} has ended: {status['state']}.")


def log_lines(folder: RunFolder, follow: bool, done: int = 0) -> Iterator[str]:
    """From byte `done` on. While following, it also says why a run waits."""
    follower, reason = Follower(folder), None
    while True:
        status = follower.status() if follow else {}
        alive = status.get("state") in GOING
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
    where = shell_word(folder.path)
    try:
        for line in log_lines(folder, True, folder.read("status").get("log_start", 0)):
            say(line)
    except KeyboardInterrupt:
        raise Interrupted(f"The run goes on. To stop it: tunewell cancel {where}") from None
    status = Follower(folder).status()
    if status["state"] == "failed":
        raise Failed(status["reason"])
    if status["state"] != "succeeded":
        raise Interrupted(f"The run is {status['state']}. Go on with: tunewell resume {where}")
