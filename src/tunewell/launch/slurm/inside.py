"""The steps that the batch script takes around training.

Usage: python -m tunewell.launch.slurm.inside begin|check|warn|end RUN ...
"""

import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tunewell.errors import Refused
from tunewell.hardware import machine
from tunewell.launch.slurm import cluster, state
from tunewell.runs import endings, watch
from tunewell.runs.folder import RunFolder

UNFIT = "is not fit to train"


def begin(folder: RunFolder, requeues: str) -> None:
    """Prints a free port for the rendezvous. Each job starts its search at a port of its own."""
    job_id, restarts = os.environ["SLURM_JOB_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))
    with folder.owned(wait=60):
        if folder.read("status")["state"] == "succeeded":
            raise Refused("The run has already succeeded.")
        own = folder.read("slurm").get("job_id") in (None, job_id)  # else submitted by hand
        cancelled = own and folder.stop_request() == "cancel"
        folder.write("slurm", {"job_id": job_id, "log_start": folder.log_size()})
        if cancelled or restarts > int(requeues):
            folder.set_status(state="interrupted")
            sys.exit(1)
        folder.forget_stop_requests()
        shutil.rmtree(folder.workers, ignore_errors=True)
        folder.queue()
    _say(f"Slurm job {job_id}, start {restarts + 1}, on {os.environ.get('SLURM_JOB_NODELIST')}.")
    for offset in range(10_000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := 20_000 + (int(job_id) + offset) % 10_000))
            print(port)
            return


def check(folder: RunFolder) -> None:
    """On every node. The devices and a collective are checked by the workers, which have torch."""
    try:
        with tempfile.TemporaryFile(dir=folder.path):
            needs = folder.read("setup")["needs"]
    except (OSError, KeyError):
        fault = f"it can't write the run's folder, {folder.path}. Set output to a shared folder"
    else:
        free = shutil.disk_usage(folder.path).free
        needed = needs["checkpoint_bytes"] * (1 if folder.checkpoints.is_dir() else 2)
        limit, too_low = machine.lockable_memory()
        if missing := [path for path in needs["paths"] if not Path(path).exists()]:
            fault = (
                f"it can't see {missing[0]}. Put the data, the model and HF_HOME in shared folders"
            )
        elif free < needed:
            fault = f"{free >> 20:,} MiB of disk are free, and {needed >> 20:,} needed. Make room"
        elif too_low and int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) > 1:
            fault = f"InfiniBand may lock only {limit}. Ask an administrator to lift that limit"
        else:
            return
    _say(f"Node {machine.node_name()} {UNFIT}: {fault}.")
    sys.exit(1)


def warn(folder: RunFolder, ahead: str) -> None:
    """Slurm may signal a minute early, and that minute is still trained. Preemption shortens it."""
    with suppress(cluster.Unanswered):
        entry = cluster.entry(os.environ["SLURM_JOB_ID"])
        if entry and not _is_preempted() and 0 < (spare := entry.seconds_left - int(ahead)) <= 90:
            time.sleep(spare)
    if not folder.read("slurm").get("ended"):
        folder.request_stop("requeue")


def end(folder: RunFolder, code: str, stage: str, requeues: str) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    record, job_id = folder.read("slurm"), os.environ["SLURM_JOB_ID"]
    if record.get("job_id") != job_id:
        return  # the run is another job's
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    with folder.owned(wait=20):
        status, ending = folder.read("status"), state.logged_ending(folder)
        fault, request = watch.first_fault(folder), folder.stop_request()
        # Workers that were told to stop may have been ended while a tracker kept them waiting.
        stopped = status["state"] == "interrupted" or (status["state"], request) == (
            "running",
            "requeue",
        )
        if status["state"] == "succeeded":
            pass
        elif request == "cancel" or ending == "CANCELLED":
            folder.set_status(state="cancelled", reason=state.ENDINGS["CANCELLED"][1])
        elif ending or (fault.out_of_memory if fault else stopped):
            again = ending or fault or request == "requeue" or _is_preempted()
            if restarts < int(requeues) and again:
                folder.queue()
                _say(f"Requeueing: {restarts + 1} of at most {requeues} times.")
                if _requeued(job_id):
                    return
            used = f"It has used its {requeues} requeues. " if restarts >= int(requeues) else ""
            folder.set_status(state="interrupted", reason=used + endings.stopped(folder))
        else:
            reason = (
                fault.message if fault else status.get("reason") or _failure(folder, code, stage)
            )
            folder.set_status(state="failed", reason=reason)
            _say(endings.diagnosis(folder, record["log_start"]) + reason)
        folder.write("slurm", record | {"ended": True})


def _is_preempted() -> bool:
    with suppress(cluster.Unanswered):
        about = cluster.command("scontrol", "show", "job", os.environ["SLURM_JOB_ID"])
        return bool(re.search(r"\bPreemptTime=\d", about))
    return False


def _requeued(job_id: str) -> bool:
    """Tries through a brief outage. After a preemption Slurm may have done it already."""
    for _ in range(6):
        with suppress(cluster.Unanswered):
            cluster.command("scontrol", "requeue", job_id)
            return True
        with suppress(cluster.Unanswered):
            entry = cluster.entry(job_id)
            return entry is not None and entry.state in (*state.WAITING, "COMPLETING")
        time.sleep(5)
    return False


def _failure(folder: RunFolder, code: str, stage: str) -> str:
    printed = folder.log_since(folder.read("slurm")["log_start"]).strip().splitlines()
    if unfit := [line for line in printed if UNFIT in line]:
        return unfit[0]
    said = (
        f" ({printed[-1][-200:]})" if stage.startswith("slurm.setup") and len(printed) > 1 else ""
    )
    return endings.failure(folder, f"The job failed at {stage}, with exit status {code}{said}")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        step = {each.__name__: each for each in (begin, check, warn, end)}[sys.argv[1]]
        step(RunFolder(Path(sys.argv[2])), *sys.argv[3:])
    except Refused as refusal:
        sys.exit(str(refusal))
