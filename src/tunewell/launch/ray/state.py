"""A Ray run's state, from its folder and from its Ray job."""

import time
from contextlib import suppress
from typing import Any

from tunewell.errors import Refused
from tunewell.launch.ray import lookup, mirror
from tunewell.launch.ray.jobs import Cluster, Gone, Unanswered
from tunewell.runs.folder import GOING, RunFolder

ACTIVE = ("PENDING", "RUNNING")


class Follower:
    """Asks the cluster at most every few seconds. Where the run lies elsewhere, it mirrors it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._next = folder, 0.0
        self._cluster: Cluster | None = None
        self._job: dict[str, Any] | Exception | None = None

    def status(self) -> dict[str, Any]:
        folder, record = self._folder, self._folder.read("ray")
        about = {"ray_job": record["submission"], "cluster": record["cluster"]}
        about |= {} if record.get("mounted") else {"folder_on_cluster": record["folder"]}
        if "ending" not in record and time.monotonic() >= self._next:
            self._ask(record)
        status, job = folder.read("status"), self._job
        if "ending" in record:
            return status | (record["ending"] if status["state"] in GOING else {}) | about
        if (
            isinstance(job, Gone)
            and record.get("mounted")
            and folder.status()["state"] == "running"
        ):
            return status | about  # on a local cluster of another machine
        if isinstance(job, Exception) and not isinstance(job, Gone):
            unasked = {"reason": f"The cluster can't be asked: {job}."}
            return status | about | (unasked if status["state"] in GOING else {})
        if isinstance(job, dict) and job["status"] in ACTIVE:
            # Its driver may be about to start it again.
            settled = status["state"] in ("succeeded", *GOING)
            return status | about | ({} if settled else {"state": "running"})
        ending = _ending(job) if status["state"] in GOING else {}
        with suppress(OSError):  # a folder that we may only read
            if folder.read("ray").get("submission") == record["submission"]:
                folder.write("ray", folder.read("ray") | {"ending": ending})
        return status | ending | about

    def _ask(self, record: dict[str, Any]) -> None:
        started = time.monotonic()
        try:
            cluster = self._cluster = self._cluster or lookup.reach(record)
            self._job = cluster.job(record["submission"])
            if self._job is None and self._folder.is_being_launched():
                self._job = {"status": "PENDING"}
            elif self._job and not record.get("mounted"):
                with suppress(OSError):
                    mirror.reflect(cluster.output(record["submission"]), self._folder)
        except (Unanswered, Refused) as error:
            self._job, self._cluster = error, None
        self._next = time.monotonic() + max(1.0, 10 * (time.monotonic() - started))


def _ending(job: dict[str, Any] | Exception | None) -> dict[str, str]:
    """For a run whose driver recorded none."""
    if not isinstance(job, dict):
        return {"state": "interrupted", "reason": "Its cluster is gone, or has started afresh."}
    if job["status"] == "STOPPED":
        return {"state": "cancelled", "reason": "Its Ray job was stopped."}
    said = (job.get("message") or "").strip().rpartition("\n")[2][-200:]
    return {"state": "interrupted", "reason": f"Its Ray job ended without a word ({said})."}


def cancel(folder: RunFolder) -> None:
    """Ray signals the driver, which has the workers save and stop."""
    record = folder.read("ray")
    lookup.reach(record).stop(record["submission"])
