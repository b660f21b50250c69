"""The steps that the batch script takes around training.

Usage: python -m tunewell.launch.slurm.inside begin|mounts|check|warn|end RUN ...
"""

import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tunewell.errors import Refused
from tunewell.hardware import machine
from tunewell.launch.conclusion import Conclusion, Outcome, conclude
from tunewell.launch.slurm import cluster, state
from tunewell.runs import endings
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import SlurmJob

UNFIT = "is not fit to train"
PORTS = range(20_000, 30_000)
MAX_EARLY_SECONDS = 90  # Slurm may send its signal up to a minute early


def begin(folder: RunFolder, requeues: str, log_start: str | None = None) -> None:
    """Record that this Slurm job now trains the run, and print a free rendezvous port.

    Exit with status 1 if the run was cancelled or has used up its requeues.
    """
    if not _take_over(folder, requeues, log_start):
        sys.exit(1)
    job_id = os.environ["SLURM_JOB_ID"]
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    _say(f"Slurm job {job_id}, start {_restart_count() + 1}, on {nodes}.")
    _print_free_port(int(job_id))


def _take_over(folder: RunFolder, requeues: str, log_start: str | None) -> bool:
    """Record that this Slurm job now owns the run, and return whether it should train."""
    job_id = os.environ["SLURM_JOB_ID"]
    with folder.owned(wait=60):
        if folder.read_status().state == "succeeded":
            raise Refused("The run has already succeeded.")
        earlier_job = folder.read_slurm() or SlurmJob()
        # A cancellation of the earlier job doesn't hold for a script that was submitted by hand.
        is_same_job = earlier_job.job_id in (None, job_id)
        cancelled = is_same_job and folder.stop_request() == "cancel"
        start = folder.log_size() if log_start is None else int(log_start)
        folder.save(SlurmJob(job_id=job_id, log_start=start, cluster=earlier_job.cluster))
        if cancelled or _restart_count() > int(requeues):
            folder.set_status(state="interrupted")
            return False
        folder.forget_stop_requests()
        folder.forget_workers()
        folder.queue()
        folder.set_status(log_start=start)  # so that a diagnosis reads what the setup printed
    return True


def _print_free_port(job_id: int) -> None:
    """Print a free port on this node for the workers' rendezvous.

    The search starts at a port that depends on the job's id, so two jobs don't take the same one.
    """
    for offset in range(len(PORTS)):
        port = PORTS[(job_id + offset) % len(PORTS)]
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            print(port)
            return


def mounts(folder: RunFolder, *further: str) -> None:
    """Print the folders that a container must mount, in Apptainer's and Pyxis's format."""
    needs = folder.read_setup().needs
    caches = [os.environ["HF_HUB_CACHE"], os.environ["TUNEWELL_CACHE"]]
    paths = [folder.path, *map(Path, [*caches, *(needs.paths if needs else ())])]
    paths += [path.resolve() for path in paths]
    folders = {path if path.is_dir() else path.parent for path in paths if path.exists()}
    outermost = sorted(str(path) for path in folders if not folders.intersection(path.parents))
    for path in outermost:
        if re.search("[,:]", path):
            raise Refused(f"A container can't mount {path}, for its comma or colon. Rename it.")
    print(",".join(path if ":" in path else f"{path}:{path}" for path in (*outermost, *further)))


def check(folder: RunFolder) -> None:
    """Exit with status 1 if this node's storage or locked-memory limit is unfit for the run.

    The workers check the devices later, since that needs torch.
    """
    problem = _find_problem(folder)
    if problem:
        _say(f"Node {machine.node_name()} {UNFIT}: {problem}.")
        sys.exit(1)


def _find_problem(folder: RunFolder) -> str | None:
    """Return why this node can't train the run, or None if it can."""
    needs = None
    with suppress(OSError), tempfile.TemporaryFile(dir=folder.path):
        needs = folder.read_setup().needs
    if needs is None:
        return f"it can't write the run's folder, {folder.path}. Set output to a shared folder"

    for path in needs.paths:
        if not Path(path).exists():
            return f"it can't see {path}. Put the data, the model and HF_HOME in shared folders"

    free = shutil.disk_usage(folder.path).free
    needed = needs.checkpoint_bytes
    if not folder.checkpoints.is_dir():
        needed *= 2  # a new checkpoint is complete before the old one goes
    if free < needed:
        return f"{free >> 20:,} MiB of disk are free, and {needed >> 20:,} needed. Make room"

    limit, too_low = machine.lockable_memory()
    if too_low and int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) > 1:
        return f"InfiniBand may lock only {limit}. Ask an administrator to lift that limit"
    return None


def warn(folder: RunFolder, save_ahead: str) -> None:
    """Asks the workers to save and stop, `save_ahead` seconds before the time limit."""
    with suppress(cluster.Unanswered):
        entry = cluster.entry(os.environ["SLURM_JOB_ID"])
        if entry and not _is_preempted():
            seconds_early = entry.seconds_left - int(save_ahead)
            if 0 < seconds_early <= MAX_EARLY_SECONDS:
                time.sleep(seconds_early)  # Training goes on meanwhile.
    slurm_job = folder.read_slurm()
    if slurm_job is None or not slurm_job.ended:
        folder.request_stop("requeue")


def end(
    folder: RunFolder, exit_code: str, stage: str, requeues: str, log_start: str | None = None
) -> None:
    """Records how the attempt has ended, and requeues the job if it can go on."""
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    if log_start is not None and stage.startswith("slurm.setup"):  # Setup runs before `begin`.
        with suppress(Refused):
            _take_over(folder, requeues, log_start)
    slurm_job = folder.read_slurm()
    if slurm_job is None or slurm_job.job_id != os.environ["SLURM_JOB_ID"]:
        return  # Another Slurm job has taken the run over.

    with folder.owned(wait=20):
        slurm_ending = state.logged_ending(folder)
        # A run that is still queued has started no worker, so the fault can't be its own.
        was_outage = folder.read_status().state == "queued" and state.step_went_unanswered(folder)
        if was_outage:
            _say("Slurm did not answer, so the workers could not start.")
        is_slurms_doing = was_outage or slurm_ending is not None
        conclusion = conclude(
            folder,
            cancelled=folder.stop_request() == "cancel" or slurm_ending == "CANCELLED",
            interrupted=is_slurms_doing,
        )
        if conclusion.outcome is Outcome.CANCELLED:
            folder.set_status(state="cancelled", reason=state.ENDINGS["CANCELLED"].reason)
        elif conclusion.outcome is Outcome.FAILED:
            reason = conclusion.reason or _failure(folder, slurm_job, exit_code, stage)
            conclusion.record_failure(reason)
            _say(conclusion.with_diagnosis(reason))
        elif conclusion.outcome in (Outcome.INTERRUPTED, Outcome.OUT_OF_MEMORY):
            reason = endings.stopped(folder)
            if _restart_count() >= int(requeues):
                reason = f"It has used its {requeues} requeues. {reason}"
            elif is_slurms_doing or _wants_requeue(conclusion):
                folder.queue()
                _say(f"Requeueing: {_restart_count() + 1} of at most {requeues}.")
                if _requeue(os.environ["SLURM_JOB_ID"]):
                    return
            folder.set_status(state="interrupted", reason=reason)
        folder.save(slurm_job.replace(ended=True))


def _wants_requeue(conclusion: Conclusion) -> bool:
    """Return whether a stopped run should be requeued: not if a user's signal stopped it."""
    if conclusion.outcome is Outcome.OUT_OF_MEMORY:
        return True
    return conclusion.folder.stop_request() == "requeue" or _is_preempted()


def _restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _is_preempted() -> bool:
    with suppress(cluster.Unanswered):
        description = cluster.command("scontrol", "show", "job", os.environ["SLURM_JOB_ID"])
        return bool(re.search(r"\bPreemptTime=\d", description))
    return False


def _requeue(job_id: str) -> bool:
    """Requeues the job, trying through a brief outage. Returns whether it is requeued."""
    for _ in range(6):
        with suppress(cluster.Unanswered):
            cluster.command("scontrol", "requeue", job_id)
            return True
        with suppress(cluster.Unanswered):  # after a preemption Slurm may have done it already
            entry = cluster.entry(job_id)
            return entry is not None and (
                state.is_waiting(entry.state) or entry.state == "COMPLETING"
            )
        time.sleep(5)
    return False


def _failure(folder: RunFolder, slurm_job: SlurmJob, exit_code: str, stage: str) -> str:
    """Returns the message for a job that failed outside its workers."""
    printed = folder.log_since(slurm_job.log_start).strip().splitlines()
    for line in printed:
        if UNFIT in line:
            return line
    cause = f"The job failed at {stage}, with exit status {exit_code}"
    if stage.startswith("slurm.setup") and printed and not printed[-1].startswith("Slurm job "):
        cause += f" ({printed[-1][-200:]})"
    return endings.failure(folder, cause)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


STEPS: dict[str, Callable[..., None]] = {
    step.__name__: step for step in (begin, mounts, check, warn, end)
}

if __name__ == "__main__":
    step, run, *arguments = sys.argv[1:]
    try:
        STEPS[step](RunFolder(Path(run)), *arguments)
    except Refused as refusal:
        sys.exit(str(refusal))
