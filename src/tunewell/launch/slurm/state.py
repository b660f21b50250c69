"""A Slurm run's state, from its folder, the queue, and what Slurm has written into its log."""

import re
import time
from typing import Any

from tunewell.launch.slurm import cluster
from tunewell.runs.folder import SILENCE_SECONDS, RunFolder

WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SUSPENDED", "SPECIAL_EXIT")
ACTIVE = ("RUNNING", "CONFIGURING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING", "STOPPED")
ENDINGS = {
    "CANCELLED": ("cancelled", "The Slurm job was cancelled."),
    "TIMEOUT": ("interrupted", "Slurm's time limit ended it before it could requeue itself."),
    "PREEMPTED": ("interrupted", "Slurm gave its nodes to another job."),
    "NODE_FAIL": ("interrupted", "One of its nodes went down."),
    "OUT_OF_MEMORY": ("failed", "Slurm ended it for lack of memory. Raise slurm.memory."),
}
_DUE_TO = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL",
           "JOB REQUEUE": "REQUEUED"}  # fmt: skip


class Follower:
    """Asks the controller at most every few seconds, and less often the longer it watches."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._pause, self._next = folder, 2.0, 0.0
        self._entry: cluster.Entry | cluster.Unanswered | None = None
        self._asked_at: tuple[object, ...] = ()

    def status(self) -> dict[str, Any]:
        folder = self._folder
        status, record = folder.read("status"), folder.read("slurm")
        if "job_id" not in record:
            return folder.status()
        status["slurm_job"] = record["job_id"]
        if record.get("ended"):
            return status
        if time.monotonic() >= self._next or self._asked_at != (status["state"], record):
            self._next, self._pause = time.monotonic() + self._pause, min(30, 1.5 * self._pause)
            self._asked_at = status["state"], record
            try:
                self._entry = cluster.entry(record["job_id"], folder.path.name)
            except cluster.Unanswered as error:
                self._entry = error
            status |= folder.read("status")  # it may have moved on meanwhile
        return status | self._changes(status)

    def _changes(self, status: dict[str, Any]) -> dict[str, Any]:
        entry, state = self._entry, status["state"]
        if state == "succeeded":
            return {}
        if isinstance(entry, cluster.Unanswered):
            alive = time.time() - status["heartbeat"] < SILENCE_SECONDS
            if state != "running" or alive:
                waiting = {"state": "queued"} if state == "interrupted" and alive else {}
                return waiting | {
                    "reason": status.get("reason") or f"Slurm can't be asked: {entry}."
                }
        elif entry and entry.state in WAITING:
            why = "" if entry.reason == "None" else f": {entry.reason}"  # until it has been weighed
            return {"state": "queued", "reason": f"Slurm has it {entry.state.lower()}{why}."}
        elif entry and entry.state in ACTIVE:
            # A run that has stopped is still to be requeued, or to have its end recorded.
            return (
                {"state": "queued", "reason": "Starting."}
                if state == "queued"
                else {"state": "running"}
            )
        if state in ("failed", "cancelled"):
            return {}
        known = entry.state if isinstance(entry, cluster.Entry) else logged_ending(self._folder)
        if known in ENDINGS:
            return dict(zip(("state", "reason"), ENDINGS[known], strict=True))
        if state == "queued" and self._folder.log_size() <= self._folder.read("slurm")["log_start"]:
            if known is None:
                return {"state": "cancelled", "reason": "It left the queue before it started."}
            return {"state": "failed", "reason": "It wrote no log. Do the nodes share its folder?"}
        gone = "Its Slurm job ended without a word. `tunewell doctor` may find the cause."
        return (
            {}
            if state == "interrupted"
            else {"state": "failed" if state == "queued" else "interrupted", "reason": gone}
        )


def logged_ending(folder: RunFolder) -> str | None:
    """Why Slurm ended this attempt. The log keeps that after Slurm has forgotten."""
    tail = folder.log_since(folder.read("slurm").get("log_start", 0))
    found = re.findall(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (?:DUE TO ([A-Z ]*[A-Z]))?", tail)
    return _DUE_TO.get(found[-1], "CANCELLED") if found else None


def cancel(folder: RunFolder) -> None:
    """A job that runs sees the request in its folder, and saves. One that waits is withdrawn."""
    record = folder.read("slurm")
    entry = cluster.entry(record["job_id"], folder.path.name)
    if entry and entry.state in WAITING:
        cluster.command("scancel", record["job_id"])
        with folder.owned():
            folder.set_status(state="cancelled", reason=ENDINGS["CANCELLED"][1])
        folder.write("slurm", record | {"ended": True})
