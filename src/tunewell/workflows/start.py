"""Starts a new run wherever its job says: here, on Slurm or on Ray."""

from pathlib import Path

from tunewell.console import Transcript
from tunewell.job import code
from tunewell.job.schema import Job
from tunewell.prepare.inputs import open_inputs
from tunewell.runs.folder import RunFolder, require_free


def start(job: Job, transcript: Transcript) -> RunFolder:
    """Start a new run on this machine, on Slurm or on Ray, and return its folder.

    A local run is trained to its end. For a cluster, this returns once the run is submitted.
    """
    require_free(Path(job.output), job.name)
    if job.submitted_to:
        code.require_portable(job)
    if job.ray:
        from tunewell.workflows import train_ray

        return train_ray.start(job)
    inputs = open_inputs(job)  # before torch is imported, so that a refusal comes at once
    from tunewell.workflows import train_local, train_slurm

    return (train_slurm if job.slurm else train_local).start(inputs, transcript)
