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
from tunewell.runs import consent, outputs
from tunewell.runs.folder import RunFolder, create, removed_if_refused
from tunewell.runs.records import MergeOrder, RayJob, Setup, SlurmJob


def start(job: Job) -> RunFolder:
    """Makes a new run with copies of the job's files, and submits it."""
    connection = submission.connect(job)
    originals: dict[str, str] = {}

    def fill(folder: RunFolder) -> None:
        sent_job = job.model_copy(deep=True, update={"name": folder.path.name})
        originals.update(upload.pack(sent_job, folder.path, connection.storage))
        code.copy_into(folder.path, sent_job)
        write_text(folder.job, dump(sent_job))

    try:
        folder = _create_and_submit(job, connection, fill, tracking.chosen(job))
    except Refused as refusal:  # Its message may name a file's copy, which is now removed.
        raise Refused(_name_originals(str(refusal), originals)) from None
    outputs.protect(job)
    return folder


def merge(job: Job, source: str, overrides: Sequence[str]) -> RunFolder:
    """Submits a merge. `source` is a path, a Hub id, or a run that only the cluster has."""

    def fill(folder: RunFolder) -> None:
        write_text(folder.job, dump(job))
        order = MergeOrder(source=upload.on_cluster(source), overrides=list(overrides))
        folder.save(Setup(merge_order=order))

    return _create_and_submit(job, submission.connect(job), fill, tracking.chosen(job, "merge"))


def resume(folder: RunFolder, job: Job, overrides: Sequence[str]) -> None:
    """Submit a run to Ray again. `job` is its stored job, with `overrides` applied."""
    connection = submission.connect(job)
    ray_job = submission.submit(folder, job, connection, tracking.chosen(job), overrides)
    folder.remove(SlurmJob)
    if folder.read_status().state != "succeeded":
        _announce(folder, ray_job)


def described(job: Job, folder: Path) -> dict[str, Any]:
    """Returns what `start` would submit, for `--dry-run`."""
    assert job.ray
    return {
        "cluster": job.ray.cluster,
        "entrypoint": submission.command("SUBMISSION"),
        "folder": str(folder),
        "job": dump(job),
    }


def _create_and_submit(
    job: Job,
    connection: submission.Connection,
    fill: Callable[[RunFolder], None],
    trackers: list[str],
) -> RunFolder:
    folder = create(Path(job.output), job.name, job.model, fill)
    consent.remember(folder)
    with removed_if_refused(folder):
        ray_job = submission.submit(folder, job, connection, trackers, new=True)
    _announce(folder, ray_job)
    return folder


def _announce(folder: RunFolder, ray_job: RayJob) -> None:
    say(
        f"Submitted to {ray_job.cluster} as the Ray job {ray_job.submission}. "
        f"Follow it with: tunewell logs --follow {shell_word(folder.path)}"
    )


def _name_originals(message: str, originals: dict[str, str]) -> str:
    """Rewrite a message so that it names the user's files, not their copies in the run folder."""
    for copy, original in originals.items():
        while f"/{copy}" in message:
            before, _, after = message.partition(f"/{copy}")
            path_start = before.rfind(" /") + 1
            message = before[:path_start] + short_path(original) + after
    return message
