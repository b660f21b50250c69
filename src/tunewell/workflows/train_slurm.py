"""Checks a job and its data on the login node, and submits its run to Slurm."""

from collections.abc import Sequence
from pathlib import Path

from tunewell.console import Transcript, warn
from tunewell.errors import Refused
from tunewell.hardware import devices, memory_check
from tunewell.hardware.compute_plan import choose, idle_gpus
from tunewell.hardware.memory import OPTIMIZER_BYTES
from tunewell.job.schema import Job
from tunewell.job.slurm_gpus import gpus_of
from tunewell.launch.slurm import script, submission
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.prepare.examples import Prepared, prepare
from tunewell.prepare.inputs import Inputs
from tunewell.runs.folder import RunFolder, removed_if_refused
from tunewell.runs.records import NodeNeeds, RayJob
from tunewell.workflows.new_run import create_run, require_runnable


def start(inputs: Inputs, transcript: Transcript) -> RunFolder:
    """Makes a new run, and submits it. A job that is refused leaves no folder."""
    submission.fit(inputs.job)
    with quiet_libraries():
        prepared = prepare(inputs)
    require_runnable(prepared, _world_size(prepared.job))
    _require_enough_gpu_memory(prepared)
    _warn_of_idle_gpus(prepared)
    needs = _node_needs(prepared, inputs)
    folder = create_run(prepared)
    with removed_if_refused(folder):
        folder.update_setup(needs=needs)
        transcript.attach(folder.log)
        submission.submit(folder, prepared.job)
    return folder


def resume(folder: RunFolder, inputs: Inputs, overrides: Sequence[str]) -> None:
    """Submit a run to Slurm again. `inputs` holds its job, with `overrides` applied."""
    submission.fit(inputs.job)
    with quiet_libraries():
        prepared = prepare(inputs, folder.read_setup().fingerprints)
    require_runnable(prepared, _world_size(prepared.job), overrides)
    folder.update_setup(needs=_node_needs(prepared, inputs))
    folder.remove(RayJob)
    submission.submit(folder, prepared.job, overrides)


def _require_enough_gpu_memory(prepared: Prepared) -> None:
    """Refuses a model that is too large for the requested GPUs, if their type is known."""
    job = prepared.job
    assert job.slurm
    granted = devices.granted(job.slurm, job.compute)
    if not granted:
        return
    hardware = granted[0]
    compute_plan = choose(
        job.compute, prepared.workload, hardware, None, _world_size(job), job.slurm.nodes
    )
    objection = memory_check.objection(prepared.workload, hardware, compute_plan)
    if objection:
        raise Refused(objection)


def _warn_of_idle_gpus(prepared: Prepared) -> None:
    job = prepared.job
    assert job.slurm
    if gpus_of(job.slurm).number and job.compute.device != "cpu":
        warning = idle_gpus(prepared.workload, _world_size(job))
        if warning:
            warn(warning)


def _world_size(job: Job) -> int:
    assert job.slurm
    return script.workers_of(job) * job.slurm.nodes


def _node_needs(prepared: Prepared, inputs: Inputs) -> NodeNeeds:
    """Return the paths that each node must be able to read, and the size of a checkpoint.

    This also downloads the model's weights, since compute nodes are often offline.
    """
    source = prepared.spec.source
    paths = [source.weights(), source.root.weights()]
    opened = [source.rows for split in inputs.sources.values() for source in split]
    for rows in [*opened, inputs.corpus]:
        if rows and not rows.source.title:  # rows from Python are in the run's folder
            paths += [path for path, _ in rows.files]
    if Path(prepared.job.data.template).is_absolute():
        paths.append(Path(prepared.job.data.template))
    bytes_per_weight = 4 + OPTIMIZER_BYTES[prepared.job.train.optimizer]
    return NodeNeeds(
        paths=list(dict.fromkeys(str(path) for path in paths)),
        checkpoint_bytes=prepared.workload.trained * bytes_per_weight,
    )
