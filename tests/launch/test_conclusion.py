from pathlib import Path

import pytest

from tunewell.files import write_json
from tunewell.launch.conclusion import Outcome, conclude
from tunewell.launch.slurm import cluster, inside
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import SlurmJob

OUT_OF_MEMORY = {"message": "Memory ran out. More.", "out_of_memory": True}
CRASH = {"message": "Worker 1 failed."}
TIMED_OUT = "Socket timed out on send/recv operation"


@pytest.fixture
def slurm_commands(monkeypatch):
    """Puts the test inside Slurm job 7, and collects the commands that it gives to Slurm."""
    commands = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(cluster, "command", lambda *words: commands.append(words) or "")
    return commands


def left_by_workers(state, fault=None, request=None):
    folder = RunFolder(Path("run").absolute())
    folder.workers.mkdir(parents=True)
    folder.log.touch()
    folder.set_status(state=state)
    if fault:
        write_json(folder.workers / "1.fault", fault)
    if request:
        folder.request_stop(request)
    return folder


@pytest.mark.parametrize(
    ("state", "fault", "seen", "expected"),
    [
        ("succeeded", CRASH, {"cancelled": True}, Outcome.SUCCEEDED),
        ("failed", OUT_OF_MEMORY, {"cancelled": True}, Outcome.CANCELLED),
        ("failed", OUT_OF_MEMORY, {"interrupted": True}, Outcome.OUT_OF_MEMORY),
        ("failed", OUT_OF_MEMORY, {"may_restart": False}, Outcome.FAILED),
        ("running", CRASH, {"interrupted": True}, Outcome.INTERRUPTED),
        ("interrupted", None, {}, Outcome.INTERRUPTED),
        ("interrupted", CRASH, {}, Outcome.FAILED),
        ("running", None, {}, Outcome.FAILED),
    ],
)
def test_an_attempts_outcome_follows_from_its_evidence(state, fault, seen, expected):
    assert conclude(left_by_workers(state, fault), **seen).outcome is expected


@pytest.mark.parametrize(
    ("state", "fault", "request_", "requeues", "expected", "reason"),
    [
        ("succeeded", None, "requeue", 1, "succeeded", ""),
        ("interrupted", None, "requeue", 1, "queued", ""),
        ("running", None, "requeue", 1, "queued", ""),
        ("failed", OUT_OF_MEMORY, None, 1, "queued", ""),
        ("interrupted", None, "requeue", 0, "interrupted", "It has used its 0 requeues. Stopped."),
        ("interrupted", None, "interrupt", 1, "interrupted", "Stopped."),
        ("interrupted", None, "cancel", 1, "cancelled", "The Slurm job was cancelled."),
        ("running", CRASH, None, 1, "failed", "Worker 1 failed."),
        ("queued", None, None, 1, "failed", "The job failed at training, with exit status 9."),
    ],
)
def test_a_slurm_job_is_requeued_only_if_it_can_go_on(
    slurm_commands, state, fault, request_, requeues, expected, reason
):
    folder = left_by_workers(state, fault, request_)
    folder.save(SlurmJob(job_id="7"))
    inside.end(folder, "9", "training", str(requeues))
    status, is_requeued = folder.read_status(), ("scontrol", "requeue", "7") in slurm_commands
    assert status.state == expected and (status.reason or "").startswith(reason)
    assert is_requeued == (expected == "queued") != folder.read_slurm().ended


@pytest.mark.parametrize(
    ("state", "logged", "expected"),
    [
        ("queued", f"Unable to confirm allocation for job 7: {TIMED_OUT}", "queued"),
        ("queued", "Unable to create step for job 7: Unable to contact slurm controller", "queued"),
        ("queued", "Unable to create step for job 7: Memory required by task is not available", "failed"),
        ("running", f"Unable to confirm allocation for job 7: {TIMED_OUT}", "failed"),
    ],
)  # fmt: skip
def test_a_job_is_requeued_if_an_outage_kept_its_workers_from_starting(
    slurm_commands, state, logged, expected
):
    folder = left_by_workers(state)
    folder.save(SlurmJob(job_id="7"))
    folder.log.write_text(f"srun: error: {logged}\n")
    inside.end(folder, "1", "the check of each node", "1")
    assert folder.read_status().state == expected
    assert (("scontrol", "requeue", "7") in slurm_commands) == (expected == "queued")
