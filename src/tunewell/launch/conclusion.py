"""Works out how an attempt at a run has ended, once its workers have exited.

An attempt is one start or restart of the workers. The main worker records its own end if it can.
This module covers the cases where it could not, and tells any launcher whether another attempt
makes sense. The launcher decides how often to restart.
"""

from dataclasses import dataclass
from enum import Enum, auto

from tunewell.runs import endings, watch
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import Status

# How long a launcher lets the other workers end by themselves, once one has reported a fault.
SECONDS_AFTER_A_FAULT = 2 * watch.GRACE_SECONDS


class Outcome(Enum):
    """The ways in which one start of a run's workers can end."""

    SUCCEEDED = auto()
    CANCELLED = auto()  # by the user, so it is never restarted
    OUT_OF_MEMORY = auto()  # the next attempt will use smaller micro-batches
    INTERRUPTED = auto()  # from outside, so the same attempt could succeed
    FAILED = auto()


@dataclass(frozen=True)
class Conclusion:
    """How a run's workers have ended, with the status and the first error that they left."""

    folder: RunFolder
    outcome: Outcome
    status: Status  # as the workers left it
    fault: watch.Fault | None

    @property
    def reason(self) -> str | None:
        """The error message that the workers recorded, or None if they recorded none."""
        if self.fault:
            return self.fault.message
        return self.status.reason

    def record_failure(self, reason: str) -> None:
        self.folder.set_status(state="failed", reason=reason)

    def with_diagnosis(self, reason: str) -> str:
        """Return `reason`, preceded by any known causes of failure in this attempt's log."""
        return endings.diagnosis(self.folder, self.status.log_start) + reason


def conclude(
    folder: RunFolder,
    *,
    cancelled: bool = False,
    interrupted: bool = False,
    may_restart: bool = True,
) -> Conclusion:
    """Decide how a run's workers ended, from its status, their errors and the launcher's flags.

    Args:
        folder: The run's folder. The caller must hold its writer's lock (`RunFolder.owned`).
        cancelled: The user has cancelled the run.
        interrupted: The launcher knows of a cause outside the run, such as a lost node.
        may_restart: If False, running out of memory is a fault like any other.
    """
    status = folder.read_status()
    fault = watch.first_fault(folder)
    if status.state == "succeeded":
        outcome = Outcome.SUCCEEDED
    elif cancelled:
        outcome = Outcome.CANCELLED
    elif fault and fault.out_of_memory and may_restart:
        outcome = Outcome.OUT_OF_MEMORY
    elif interrupted or (fault is None and _stopped_on_request(folder, status)):
        outcome = Outcome.INTERRUPTED
    else:
        outcome = Outcome.FAILED
    return Conclusion(folder, outcome, status, fault)


def _stopped_on_request(folder: RunFolder, status: Status) -> bool:
    if status.state == "interrupted":
        return True
    # Workers that were told to stop may have been killed while a tracker kept them waiting.
    return status.state == "running" and folder.stop_request() == "requeue"
