"""Resumes a run on this machine or a cluster, or pushes its model. Imports torch lazily."""

from collections.abc import Sequence
from pathlib import Path

from tunewell.console import Transcript, shell_word, transcribed
from tunewell.errors import Refused, listed
from tunewell.hardware.machine import environment
from tunewell.job import code, loading, stored
from tunewell.job.schema import Job
from tunewell.prepare.inputs import open_inputs
from tunewell.runs import consent, effects
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import Status
from tunewell.tracking import uploaders
from tunewell.workflows import status, train_ray

CHANGEABLE = (
    "save",
    "compute",
    "env",
    "slurm",
    "ray",
    "track",
    "hub",
    "train.callbacks",
    "trust_remote_code",
)


def resume(folder: RunFolder, overrides: Sequence[str], under_torchrun: bool = False) -> None:
    """Resume a run on this machine, on Slurm or on Ray, as its job says with `overrides` applied.

    A run that has succeeded is not trained again. Its trackers are sent whatever they still lack.
    """
    stored_job = consent.job_of(folder, needs=())
    _require_changeable(stored_job, overrides)
    current = status.current_status(folder)
    if not under_torchrun:
        _require_not_submitted(current)
    remote_path = folder.remote_path()
    is_finished = current.state == "succeeded" and remote_path is None
    job = consent.job_of(folder, *overrides, needs=_needs(folder, overrides, is_finished))
    _require_same_rewards(stored_job, job)
    if remote_path and not job.ray:
        raise Refused(f"The run lies on its cluster, in {remote_path}. Resume it there.")
    if not current.is_active and not under_torchrun and not is_finished:
        stored.separate_hard_links(folder.path)
    if is_finished:
        if not under_torchrun:
            uploaders.catch_up(folder, job)
        return

    if job.submitted_to:
        code.require_portable(job)
    if job.ray and not under_torchrun:
        train_ray.resume(folder, job, overrides)
        return
    if not folder.read_setup().is_checked:
        raise Refused("Its cluster has not checked the run yet. Resume it there, or start anew.")
    with transcribed() as transcript:
        if folder.kind == "merge":
            _resume_merge(folder, job, transcript)
        elif under_torchrun:
            _resume_under_torchrun(folder, job, overrides, transcript)
        else:
            _resume_training(folder, job, overrides, transcript)


def _needs(folder: RunFolder, overrides: Sequence[str], is_finished: bool) -> Sequence[str] | None:
    """Return the job sections that need the user's consent for resuming, or None for all."""
    if not is_finished:
        return effects.ALL_BUT_DATA if folder.kind == "merge" else None
    # A finished run needs its `env` section only if it uploads to a tracker or the Hub.
    sends = any(effect.is_under("track", "hub") for effect in consent.untrusted(folder, *overrides))
    return ["track", "hub", "env"] if sends else []


def _resume_merge(folder: RunFolder, job: Job, transcript: Transcript) -> None:
    from tunewell.workflows.merge import attempt

    folder.forget_cluster()
    attempt.resume(folder, job, transcript)


def _resume_under_torchrun(
    folder: RunFolder, job: Job, overrides: Sequence[str], transcript: Transcript
) -> None:
    with environment(job.env):  # before torch is imported, which reads some variables
        from tunewell.workflows import train_local

        train_local.resume_under_torchrun(folder, lambda: open_inputs(job), overrides, transcript)


def _resume_training(
    folder: RunFolder, job: Job, overrides: Sequence[str], transcript: Transcript
) -> None:
    folder.require_idle()
    inputs = open_inputs(job)  # before torch is imported, so that a refusal comes at once
    from tunewell.workflows import train_local, train_slurm

    if job.slurm:
        train_slurm.resume(folder, inputs, overrides)
    else:
        train_local.resume(folder, inputs, overrides, transcript)


def _require_not_submitted(current: Status) -> None:
    """Refuse to resume a run whose Slurm or Ray job is still queued or running."""
    if current.slurm_job:
        cluster_job = f"Slurm job {current.slurm_job}"
    elif current.ray_job:
        cluster_job = f"Ray job {current.ray_job}"
    else:
        return
    if current.is_active:
        raise Refused(f"The run is still {current.state} as {cluster_job}. Cancel it first.")


def _require_changeable(stored_job: Job, overrides: Sequence[str]) -> None:
    """Refuse overrides of the job keys that determine a run's result."""
    # Code that was given from Python may be named again, as a file.
    references = code.references_in(stored_job)
    from_python = [key for key, reference in references if code.names_object(reference)]
    has_moved = Path(stored_job.model).is_absolute() and not Path(stored_job.model).exists()
    allowed = [*CHANGEABLE, *from_python, *(["model"] if has_moved else [])]
    allowed += ["grpo.rewards", "grpo.timeout"] if stored_job.grpo else []
    reason = "on resuming, since it fixes the result"
    loading.require_only(overrides, tuple(dict.fromkeys(allowed)), reason)


def _require_same_rewards(stored_job: Job, job: Job) -> None:
    """Refuse to resume with other rewards. Only a reward function's file may change."""
    if not stored_job.grpo or not job.grpo:
        return
    names = list(map(code.name_of, stored_job.grpo.rewards))
    if list(map(code.name_of, job.grpo.rewards)) != names:
        raise Refused(
            f"grpo.rewards: the run has {listed(names)}. On resuming, name the same rewards in the "
            "same order; only a function's file can change."
        )


def push(folder: RunFolder, repo: str, private: bool) -> str:
    """Uploads a finished run's model to the Hub. Returns the repository's address."""
    from huggingface_hub import constants

    from tunewell.tracking import hub

    overrides = [f"hub.repo={repo}", f"hub.private={private}"]
    settings = consent.job_of(folder, "hub=null", *overrides, needs=()).hub
    assert settings
    state = status.current_status(folder).state
    if state != "succeeded":
        raise Refused(
            f"The run {folder.path.name} has no model yet: it is {state}. "
            f"See `tunewell status {shell_word(folder.path)}`."
        )
    if folder.remote_path() is None:
        return hub.push(folder.model, settings, f"Upload {folder.path.name}")
    resume(folder, overrides)  # The model is on the cluster, which uploads it.
    return f"{constants.ENDPOINT}/{repo}"
