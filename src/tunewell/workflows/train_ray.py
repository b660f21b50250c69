"""Sends a run to a Ray cluster, whose head checks it. Needs neither torch, the model nor Ray."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunewell import tracking
from tunewell.console import say, shell_word, short_path
from tunewell.errors import Refused
from tunewell.files import write_text
from tunewell.job import code
from tunewell.job.loading import dump
from tunewell.job.schema import Job
from tunewell.launch.ray import submission, upload
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder, create, removed_if_refused


def start(job: Job) -> RunFolder:
    originals: dict[str, str] = {}

    def fill(temporary: RunFolder, storage: str | None) -> None:
        own = job.model_copy(deep=True, update={"name": temporary.path.name})
        originals.update(upload.pack(own, temporary.path, storage))
        code.copy_into(temporary.path, own)
        write_text(temporary.job, dump(own))

    try:
        folder = _new(job, fill, tracking.chosen(job))
    except Refused as refusal:  # it names the copy of a file, which is gone
        raise Refused(_with_originals(str(refusal), originals)) from None
    consent.remember_started(folder)
    return folder


def merge(job: Job, source: str, overrides: Sequence[str]) -> RunFolder:
    """`source` is a path, a Hub id, or the name of a run that only the cluster has."""

    def fill(temporary: RunFolder, _: str | None) -> None:
        write_text(temporary.job, dump(job))
        order = {"source": upload.on_cluster(source), "overrides": list(overrides)}
        temporary.write("setup", {"merge_order": order})

    return _new(job, fill, tracking.chosen(job, curves=False))


def resume(folder: RunFolder, job: Job, overrides: Sequence[str]) -> None:
    submission.submit(folder, job, submission.connect(job), tracking.chosen(job), overrides)
    (folder.path / "slurm.json").unlink(missing_ok=True)
    if folder.read("status")["state"] != "succeeded":
        _announce(folder)


def described(job: Job, folder: Path) -> dict[str, Any]:
    """What `start` would submit."""
    assert job.ray
    return {
        "cluster": job.ray.cluster,
        "entrypoint": submission.command("SUBMISSION"),
        "folder": str(folder),
        "job": dump(job),
    }


def _new(job: Job, fill: Callable[[RunFolder, str | None], None], trackers: list[str]) -> RunFolder:
    assert job.ray
    connection = submission.connect(job)
    storage = job.ray.storage or connection[1].storage
    folder = create(
        Path(job.output), job.name, job.model, lambda temporary: fill(temporary, storage)
    )
    with removed_if_refused(folder):
        submission.submit(folder, job, connection, trackers, new=True)
    _announce(folder)
    return folder


def _announce(folder: RunFolder) -> None:
    record = folder.read("ray")
    say(
        f"Submitted to {record['cluster']} as the Ray job {record['submission']}. "
        f"Follow it with: tunewell logs --follow {shell_word(folder.path)}"
    )


def _with_originals(message: str, originals: dict[str, str]) -> str:
    for copy, original in originals.items():
        while (end := message.find(f"/{copy}")) >= 0:
            start = message.rfind(" /", 0, end) + 1
            message = message[:start] + short_path(original) + message[end + 1 + len(copy) :]
    return message
