"""A Ray run's state, from its folder and from its Ray job."""

import time
from contextlib import suppress
from typing import Any

from tunewell.errors import Refused
from tunewell.launch.ray import lookup, mirror
from tunewell.launch.ray.jobs import Cluster, Gone, Unanswered, Untrusted
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import RayJob, Status

ACTIVE = ("PENDING", "RUNNING")


class Follower:
    """Gives a run's current status, corrected by what Ray knows of its job.

    It asks the cluster at most once a second, and brings a mirrored folder up to date as it does.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._next_query = 0.0
        self._cluster: Cluster | None = None
        # Ray's description of the job, None if Ray doesn't know it, or why there is no answer.
        self._answer: dict[str, Any] | Exception | None = None

    def status(self) -> Status:
        """Return the run's current status, asking Ray again if its last answer is stale."""
        ray_job = self._folder.read_ray()
        if ray_job is None:  # it has been resumed elsewhere meanwhile
            return self._folder.status()
        if ray_job.ending is None and time.monotonic() >= self._next_query:
            self._query(ray_job)
        status = self._correct(self._folder.read_status(), ray_job)
        status = status.replace(ray_job=ray_job.submission, cluster=ray_job.cluster)
        if not ray_job.mounted:
            status.folder_on_cluster = ray_job.folder
        return status

    def has_active_job(self) -> bool:
        """Return whether Ray is still running the job, whatever the run's own state."""
        self.status()
        ray_job = self._folder.read_ray()
        if ray_job is None or ray_job.ending is not None:
            return False
        return isinstance(self._answer, dict) and self._answer["status"] in ACTIVE

    def _query(self, ray_job: RayJob) -> None:
        started = time.monotonic()
        try:
            if self._cluster is None:
                self._cluster = lookup.reach_cluster_of(ray_job)
            self._answer = self._cluster.job(ray_job.submission)
            if self._answer is None and self._folder.is_being_launched():
                self._answer = {"status": "PENDING"}
            elif self._answer and not ray_job.mounted:
                with suppress(OSError):
                    mirror.reflect(self._cluster.output(ray_job.submission), self._folder)
        except (Unanswered, Refused) as error:
            self._answer = error
            self._cluster = None
        # A slow cluster is kept busy for at most a tenth of the time.
        self._next_query = time.monotonic() + max(1.0, 10 * (time.monotonic() - started))

    def _correct(self, status: Status, ray_job: RayJob) -> Status:
        """Combine the status in the run's folder with Ray's latest answer about its job."""
        answer = self._answer
        if ray_job.ending is not None:
            return status.replace(**ray_job.ending) if status.is_active else status

        if isinstance(answer, Gone):
            if ray_job.mounted and self._folder.status().state == "running":
                return status  # on a local cluster of another machine
        elif isinstance(answer, Untrusted):
            if status.is_active:
                return status.replace(reason=_how_to_ask(self._folder, ray_job))
            return status
        elif isinstance(answer, Exception):
            if status.is_active:
                return status.replace(reason=f"The cluster can't be asked: {answer}.")
            return status
        elif answer is not None and answer["status"] in ACTIVE:
            if status.is_active or status.state == "succeeded":
                return status
            return status.replace(state="running")  # its driver may be about to start it again

        ending = _ending(answer) if status.is_active else {}
        self._remember(ending, ray_job.submission)
        return status.replace(**ending)

    def _remember(self, ending: dict[str, str], submission: str) -> None:
        """Stores how the job has ended, so that nobody need ask its cluster again."""
        with suppress(OSError):  # a folder that we may only read
            latest = self._folder.read_ray()
            if latest and latest.submission == submission:
                self._folder.save(latest.replace(ending=ending))


def _ending(answer: dict[str, Any] | Exception | None) -> dict[str, str]:
    """Returns the state and the reason for a run whose driver has recorded no end."""
    if not isinstance(answer, dict):
        return {"state": "interrupted", "reason": "Its cluster is gone, or has started afresh."}
    if answer["status"] == "STOPPED":
        return {"state": "cancelled", "reason": "Its Ray job was stopped."}
    last_line = (answer.get("message") or "").strip().rpartition("\n")[2][-200:]
    return {"state": "interrupted", "reason": f"Its Ray job ended unexpectedly ({last_line})."}


def require_trusted(folder: RunFolder) -> None:
    """Refuse a run whose recorded Ray cluster is not one that the user is known to use."""
    ray_job = folder.read_ray()
    if ray_job and not consent.knows_cluster(ray_job.cluster):
        raise Refused(_how_to_ask(folder, ray_job))


def _how_to_ask(folder: RunFolder, ray_job: RayJob) -> str:
    return (
        f"Its cluster is not asked, since that would send your Ray token to {ray_job.cluster}, and "
        "there is no record that you use that address. If you do, set RAY_ADDRESS to it, or see "
        f"{consent.trust_command(folder)}. If not, delete the run's ray.json."
    )


def cancel(folder: RunFolder) -> None:
    """Stops the run's Ray job. Ray signals the driver, which has the workers save and stop."""
    ray_job = folder.read_ray()
    if ray_job:
        lookup.reach_cluster_of(ray_job).stop(ray_job.submission)
