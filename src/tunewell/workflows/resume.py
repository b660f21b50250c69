"""Takes up a run that exists, wherever it is to go on. Imports torch only where it trains."""

from collections.abc import Sequence

from tunewell.console import shell_word, transcribed
from tunewell.errors import Refused
from tunewell.hardware.machine import environment
from tunewell.job import code, loading
from tunewell.job.schema import Job
from tunewell.prepare.inputs import open_inputs
from tunewell.runs import consent
from tunewell.runs.folder import GOING, RunFolder
from tunewell.tracking import uploaders
from tunewell.workflows import status, train_ray
from tunewell.workflows.merge.request import job_of

CHANGEABLE = ("save", "compute", "env", "slurm", "ray", "track", "hub", "train.callbacks",
              "trust_remote_code")  # fmt: skip


def resume(folder: RunFolder, overrides: Sequence[str], under_torchrun: bool = False) -> None:
    stored = job_of(folder, ())
    _require_changeable(stored, overrides)
    now, setup = status.status_of(folder), folder.read("setup")
    for key, where in (("slurm_job", "Slurm"), ("ray_job", "Ray")):
        if key in now and now["state"] in GOING and not under_torchrun:
            raise Refused(
                f"The run is still {now['state']} as {where} job {now[key]}. Cancel it first."
            )
    job = job_of(folder, overrides)
    if folder.elsewhere() and not job.ray:
        raise Refused(f"The run lies on its cluster, in {folder.elsewhere()}. Resume it there.")
    if now["state"] == "succeeded" and not folder.elsewhere():
        if not under_torchrun:
            uploaders.catch_up(folder, job)
        return
    consent.require_to_resume(folder, stored, job, overrides)
    if job.submitted_to:
        code.require_portable(job)
    if job.ray and not under_torchrun:
        train_ray.resume(folder, job, overrides)
        return
    if not {"merge", "fingerprints"} & setup.keys():
        raise Refused("The run's cluster has yet to check it. Resume it there, or start anew.")
    with transcribed() as transcript:
        if "merge" in setup:
            from tunewell.workflows.merge import attempt

            folder.forget_cluster()
            attempt.resume(folder, overrides, transcript)
        elif under_torchrun:
            with environment(job.env):
                from tunewell.workflows import train_local

                train_local.resume_under_torchrun(
                    folder, lambda: open_inputs(job), overrides, transcript
                )
        else:
            folder.require_idle()
            inputs = open_inputs(job)
            from tunewell.workflows import train_local, train_slurm

            if job.slurm:
                train_slurm.resume(folder, inputs, overrides)
            else:
                train_local.resume(folder, inputs, overrides, transcript)


def _require_changeable(stored: Job, overrides: Sequence[str]) -> None:
    # Code that was given from Python may be named again, as a file.
    lost = [key for key, reference in code.references_in(stored) if code.names_object(reference)]
    allowed = tuple(dict.fromkeys([*CHANGEABLE, *lost]))
    loading.require_only(overrides, allowed, "on resuming, since it fixes the result")


def push(folder: RunFolder, repo: str, private: bool) -> str:
    from huggingface_hub import constants

    from tunewell.tracking import hub

    overrides = [f"hub.repo={repo}", f"hub.private={private}"]
    settings = job_of(folder, overrides).hub
    assert settings
    if (state := status.status_of(folder)["state"]) != "succeeded":
        raise Refused(
            f"The run {folder.path.name} has no model yet: it is {state}. "
            f"See `tunewell status {shell_word(folder.path)}`."
        )
    if not folder.elsewhere():
        return hub.push(folder.model, settings, f"Upload {folder.path.name}")
    resume(folder, overrides)  # its cluster uploads it
    return f"{constants.ENDPOINT}/{repo}"
