"""Checks a job and its data on the login node, and submits its run to Slurm."""

from collections.abc import Sequence

from tunewell.console import Transcript, warn
from tunewell.errors import Refused
from tunewell.hardware import devices, fitting
from tunewell.hardware.compute_plan import choose, idle_gpus
from tunewell.hardware.memory import OPTIMIZER_BYTES
from tunewell.job.schema import Job
from tunewell.launch.slurm import script, submission
from tunewell.models.libraries import quiet_libraries
from tunewell.prepare.examples import Prepared, prepare
from tunewell.prepare.inputs import Inputs
from tunewell.runs.folder import RunFolder, removed_if_refused
from tunewell.workflows.new_run import frozen, require_means


def start(inputs: Inputs, transcript: Transcript) -> RunFolder:
    submission.fit(inputs.job)
    with quiet_libraries():
        prepared = prepare(inputs)
    require_means(prepared, _slurm_workers(prepared.job))
    _require_fit(prepared)
    needs = _needs(prepared, inputs)
    folder = frozen(prepared)
    with removed_if_refused(folder):
        folder.write("setup", folder.read("setup") | {"needs": needs})
        transcript.attach(folder.log)
        submission.submit(folder, prepared.job)
    return folder


def resume(folder: RunFolder, inputs: Inputs, overrides: Sequence[str]) -> None:
    submission.fit(inputs.job)
    setup = folder.read("setup")
    with quiet_libraries():
        prepared = prepare(inputs, setup["fingerprints"])
    require_means(prepared, _slurm_workers(prepared.job), overrides)
    folder.write("setup", setup | {"needs": _needs(prepared, inputs)})
    (folder.path / "ray.json").unlink(missing_ok=True)
    submission.submit(folder, prepared.job, overrides)


def _require_fit(prepared: Prepared) -> None:
    job = prepared.job
    if job.slurm and (gpus := devices.granted(job.slurm, job.compute)):
        workers, nodes = _slurm_workers(job), job.slurm.nodes
        compute_plan = choose(job.compute, prepared.workload, gpus[0], None, workers, nodes)
        if objection := fitting.objection(prepared.workload, gpus[0], compute_plan):
            raise Refused(objection)
    on_gpus = job.slurm and script.gpus_of(job.slurm)[1] and job.compute.device != "cpu"
    if on_gpus and (idle := idle_gpus(prepared.workload, _slurm_workers(job))):
        warn(idle)


def _slurm_workers(job: Job) -> int:
    return script.workers_of(job) * (job.slurm.nodes if job.slurm else 1)


def _needs(prepared: Prepared, inputs: Inputs) -> dict[str, object]:
    """What each node is to check. The weights are fetched here, since nodes are often offline."""
    job, source = prepared.job, prepared.spec.source
    paths = [source.weights(), source.root.weights()]
    paths += [
        path for rows in inputs.rows.values() if not rows.source.title for path, _ in rows.files
    ]
    size = prepared.workload.trained * (4 + OPTIMIZER_BYTES[job.train.optimizer])
    return {"paths": list(dict.fromkeys(map(str, paths))), "checkpoint_bytes": size}
