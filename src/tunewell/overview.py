"""Looking at runs from outside. Needs no torch."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewell.progress import say
from tunewell.runs.folder import RunFolder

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
        return str(RunFolder(self.path).status()["state"])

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
    return {"name": folder.path.name, "path": str(folder.path)} | folder.status() | scores


def cancel(folder: RunFolder) -> None:
    """Asks the run to save and stop, and waits until it has."""
    if (state := folder.status()["state"]) not in ("queued", "running"):
        say(f"The run {folder.path.name} has already ended: {state}.")
        return
    say("Waiting for the run to finish its step and save.")
    while folder.status()["state"] in ("queued", "running"):
        folder.request_stop("cancel")  # again, as an attempt that is just starting forgets them
        time.sleep(0.2)
    say(f"The run {folder.path.name} has ended: {folder.status()['state']}.")


def log_lines(folder: RunFolder, follow: bool) -> Iterator[str]:
    done = 0
    while True:
        alive = follow and folder.status()["state"] in ("queued", "running")
        if folder.log.exists():
            with folder.log.open("rb") as file:
                file.seek(done)
                for line in file:
                    if line.endswith(b"\n") or not alive:
                        done += len(line)
                        yield line.decode(errors="replace").removesuffix("\n")
        if not alive:
            return
        time.sleep(0.5)
