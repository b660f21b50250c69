"""A Slurm run's state, from its folder, the queue, and what Slurm has written into its log."""

import re
import time
from pathlib import Path
from typing import NamedTuple

from tunewell.errors import Refused
from tunewell.launch.slurm import cluster
from tunewell.runs import consent, effects
from tunewell.runs.folder import SILENCE_SECONDS, RunFolder
from tunewell.runs.records import SlurmJob, Status

ACTIVE = ("RUNNING", "CONFIGURING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING", "STOPPED")
MAX_PAUSE_SECONDS = 30


class Ending(NamedTuple):
    """What one of Slurm's final states means for a run."""

    state: str
    reason: str


ENDINGS = {
    "CANCELLED": Ending("cancelled", "The Slurm job was cancelled."),
    "TIMEOUT": Ending("interrupted", "Slurm's time limit ended it before it could requeue itself."),
    "PREEMPTED": Ending("interrupted", "Slurm gave its nodes to another job."),
    "NODE_FAIL": Ending("interrupted", "One of its nodes went down."),
    "OUT_OF_MEMORY": Ending("failed", "Slurm ended it for lack of memory. Raise slurm.memory."),
    "BOOT_FAIL": Ending("interrupted", "Slurm could not start one of its nodes."),
    "DEADLINE": Ending("interrupted", "Slurm ended it, since it could not meet its --deadline."),
}
_UNRECORDED = re.compile(r"^(The job failed at .*, and its Python could not record that\.)$", re.M)
# How Slurm words those states in a job's log.
_LOGGED_ENDING = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (?:DUE TO ([A-Z ]*[A-Z]))?")
_DUE_TO = {
    "TIME LIMIT": "TIMEOUT",
    "PREEMPTION": "PREEMPTED",
    "NODE FAILURE": "NODE_FAIL",
    "JOB REQUEUE": "REQUEUED",
}
# How srun gives up on a step because Slurm's own daemons are slow or restarting.
_UNANSWERED_STEP = re.compile(
    r"^srun: error: (?:Unable to (?:confirm allocation|create step)|Application launch failed)"
    r".*(?:Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted"
    r"|Communication connection failure|Job credential expired)",
    re.MULTILINE,
)


def is_waiting(state: str) -> bool:
    """Return whether a Slurm state means that the job is still in the queue.

    An unknown state counts as waiting, so that `resume` never submits a second job.
    """
    return state not in (*ACTIVE, *ENDINGS, "COMPLETED", "FAILED")


class Follower:
    """Reports a run's status, corrected by what Slurm says of its job, if it has one.

    It asks Slurm's controller at most every few seconds, and less often the longer it is used.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._pause = 2.0
        self._next_query = 0.0
        self._answer: cluster.Entry | cluster.Unanswered | None = None
        self._queried_for: tuple[str, SlurmJob] | None = None

    def status(self) -> Status:
        """Return the run's current status, asking Slurm again if its last answer is stale."""
        status = self._folder.read_status()
        slurm_job = self._folder.read_slurm()
        if slurm_job is None or slurm_job.job_id is None:
            return self._folder.status()
        if not slurm_job.ended:
            has_changed = self._queried_for != (status.state, slurm_job)
            if has_changed or time.monotonic() >= self._next_query:
                self._queried_for = (status.state, slurm_job)
                self._query(slurm_job.job_id, slurm_job.cluster)
                status = self._folder.read_status()  # it may have moved on meanwhile
            status = self._correct(status, slurm_job)
        return status.replace(slurm_job=slurm_job.job_id)

    def has_active_job(self) -> bool:
        """Return whether Slurm is still running the job, whatever the run's own state."""
        self.status()
        slurm_job = self._folder.read_slurm()
        if slurm_job is None or slurm_job.ended:
            return False
        return isinstance(self._answer, cluster.Entry) and self._answer.state in ACTIVE

    def _query(self, job_id: str, cluster_name: str | None) -> None:
        self._next_query = time.monotonic() + self._pause
        self._pause = min(MAX_PAUSE_SECONDS, 1.5 * self._pause)
        try:
            self._answer = cluster.entry(job_id, self._folder.path.name, cluster_name)
        except cluster.Unanswered as error:
            self._answer = error

    def _correct(self, status: Status, slurm_job: SlurmJob) -> Status:
        """Combine the status in the run's folder with Slurm's latest answer about its job."""
        answer = self._answer
        if status.state == "succeeded":
            return status

        if isinstance(answer, cluster.Unanswered):
            is_alive = time.time() - status.heartbeat < SILENCE_SECONDS
            if status.state == "running" and not is_alive:
                return self._after_job(status, slurm_job, logged_ending(self._folder))
            reason = status.reason or f"Slurm can't be asked: {answer}."
            if status.state == "interrupted" and is_alive:  # it is about to be requeued
                return status.replace(state="queued", reason=reason)
            return status.replace(reason=reason)

        if answer is None:
            return self._after_job(status, slurm_job, logged_ending(self._folder))
        if is_waiting(answer.state):
            reason = f"Slurm has it {answer.state.lower()}"
            if answer.reason != "None":  # It is "None" until the scheduler has seen the job.
                reason += f": {answer.reason}"
            return status.replace(state="queued", reason=f"{reason}.")
        if answer.state in ACTIVE:
            if status.state == "queued":
                return status.replace(reason="Starting.")
            # A run that has stopped is still to be requeued, or to have its end recorded.
            return status.replace(state="running")
        return self._after_job(status, slurm_job, answer.state)

    def _after_job(self, status: Status, slurm_job: SlurmJob, final_state: str | None) -> Status:
        """Returns the status of a run whose job is over, but has not recorded its own end."""
        if status.state in ("failed", "cancelled"):
            return status
        if final_state in ENDINGS:
            ending = ENDINGS[final_state]
            return status.replace(state=ending.state, reason=ending.reason)
        if status.state == "interrupted":
            return status

        unexplained = "Its Slurm job ended unexpectedly. `tunewell doctor` may find the cause."
        if status.state != "queued":
            return status.replace(state="interrupted", reason=unexplained)
        if self._folder.log_size() > slurm_job.log_start:
            causes = _UNRECORDED.findall(self._folder.log_since(slurm_job.log_start))
            return status.replace(state="failed", reason=causes[-1] if causes else unexplained)
        if final_state is None:
            return status.replace(state="cancelled", reason="It left the queue before it started.")
        no_log = "It wrote no log. Do the nodes share its folder?"
        return status.replace(state="failed", reason=no_log)


def logged_ending(folder: RunFolder) -> str | None:
    """Return the Slurm state, such as TIMEOUT, that ended this attempt, or None.

    It is read from the run's log, because Slurm soon forgets a finished job.
    """
    slurm_job = folder.read_slurm() or SlurmJob()
    causes = _LOGGED_ENDING.findall(folder.log_since(slurm_job.log_start))
    if not causes:
        return None
    return _DUE_TO.get(causes[-1], "CANCELLED")


def step_went_unanswered(folder: RunFolder) -> bool:
    """Return whether this attempt's log shows that srun got no answer when it started a step."""
    slurm_job = folder.read_slurm() or SlurmJob()
    return bool(_UNANSWERED_STEP.search(folder.log_since(slurm_job.log_start)))


def cancel(folder: RunFolder) -> None:
    """Cancel a run's Slurm job if it is still waiting in the queue.

    A running job is left alone: it finds the stop request in its folder, and saves first.
    """
    slurm_job = folder.read_slurm()
    if slurm_job is None or slurm_job.job_id is None:
        return
    entry = cluster.entry(slurm_job.job_id, folder.path.name, slurm_job.cluster)
    if entry and is_waiting(entry.state):
        _require_own_job(folder, slurm_job)
        cluster.command("scancel", *cluster.on(slurm_job.cluster), slurm_job.job_id)
        with folder.owned():
            folder.set_status(state="cancelled", reason=ENDINGS["CANCELLED"].reason)
        folder.save(slurm_job.replace(ended=True))


def _require_own_job(folder: RunFolder, slurm_job: SlurmJob) -> None:
    """Raise `Refused` unless the job id in slurm.json is known to belong to this run.

    The run may have come from somebody else, and the id may be that of another of the user's jobs.
    """
    assert slurm_job.job_id
    if consent.is_agreed(effects.of_slurm_job(slurm_job), folder):
        return
    script = cluster.script_of(slurm_job.job_id, slurm_job.cluster)
    if script is None or Path(script).resolve() != (folder.path / "slurm.sh").resolve():
        raise Refused(
            f"The run {folder.path.name} names the Slurm job {slurm_job.job_id}, but that was not "
            f"submitted from its folder. If you mean that job, run `scancel {slurm_job.job_id}`."
        )
