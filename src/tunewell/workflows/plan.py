"""Forecasts a job's hardware choices, peak memory and time, for the `plan` command."""

from typing import Any

from tunewell import engines
from tunewell.console import warn
from tunewell.errors import Refused
from tunewell.hardware import devices, memory_check
from tunewell.hardware.compute_plan import ComputePlan, choose, idle_gpus
from tunewell.hardware.memory import GIB
from tunewell.job.schema import Compute
from tunewell.models.loading import model_loading
from tunewell.prepare import frozen_layers
from tunewell.prepare.examples import Prepared
from tunewell.tasks.base import CoupledTask
from tunewell.tasks.protocols import SamplesRollouts
from tunewell.training.oom import cause_of
from tunewell.workflows import new_run, timed_steps


def forecast(prepared: Prepared, on: str | None, measure: bool, started: float) -> dict[str, Any]:
    """Describe the hardware that a job would use, and estimate its time and peak memory.

    `on` names other hardware than this machine's. With `measure`, a few real steps are timed where
    that is possible. `started` is the time at which preparation began, which counts toward the
    estimate.
    """
    job = prepared.job
    frozen_layers.require_possible(job, prepared.spec)
    workload = prepared.workload
    if isinstance(prepared.task, SamplesRollouts):
        prepared.task.try_rewards()
    cluster = job.slurm or job.ray
    elsewhere = _elsewhere(prepared, on)
    lacking = None
    try:
        hardware, workers_a_node = elsewhere or _here(prepared)
    except Refused as refusal:  # the job may be meant for another machine
        lacking, job.compute = refusal, Compute(device="cpu")
        hardware, workers_a_node = _here(prepared)
    nodes = cluster.nodes if cluster and elsewhere else 1
    workers = workers_a_node * nodes
    compute_plan = choose(job.compute, workload, hardware, None, workers, nodes)
    objection = memory_check.objection(workload, hardware, compute_plan)
    if not on and not lacking:  # Refuse whatever `train` would refuse on this machine.
        if not objection:  # A lack of memory is reported first, and needs only the config.
            model_loading.check_weights(prepared.spec)
        engines.require_support(job, compute_plan, prepared.spec, prepared.task.runs_on_xla)
        if not job.ray:
            new_run.require_runnable(prepared, workers)
    idle = idle_gpus(workload, workers)
    if idle and compute_plan.device == "cuda":
        warn(idle)
        prepared.facts["warnings"].append(idle)

    estimate = {"seconds": None, "peak_gib": _peak_gib(prepared, compute_plan), "measured": False}
    basis = "Calculated from the model's config alone, without its weights"
    if lacking:
        basis += f", for this CPU ({cause_of(lacking)}). Name other hardware with --on"
    elif cluster and not elsewhere:
        basis += ", for this machine. Name the cluster's hardware with --on"
    elif measure and not elsewhere and not objection and compute_plan.engine in ("native", "xla"):
        try:
            measured = timed_steps.measure(prepared, compute_plan, started)
        except Refused:
            raise
        except Exception as error:  # the data's preview is worth having even so
            basis += f", since no step could be run ({cause_of(error)})"
        else:
            compute_plan = measured.compute_plan
            estimate["seconds"], estimate["measured"] = measured.seconds, True
            estimate["peak_gib"] = measured.peak_gib or estimate["peak_gib"]
            basis = f"Measured on {measured.steps} real steps"
            if workers > 1:
                basis += f" of one worker, as if {workers} shared them evenly"
    return {
        "hardware": _describe(hardware, compute_plan, workers),
        "estimate": estimate
        | {"basis": f"{basis}.", "fits": not objection, "objection": objection},
    }


def _peak_gib(prepared: Prepared, compute_plan: ComputePlan) -> float:
    """Estimate a worker's peak memory in GiB, without running the model."""
    tokens = compute_plan.micro_batch_tokens
    workload = prepared.workload
    if isinstance(prepared.task, CoupledTask):  # It keeps the graphs of several micro-batches.
        tokens = max(tokens, min(compute_plan.kept_tokens, workload.step_tokens))
    return compute_plan.memory_estimate(workload).peak(tokens, compute_plan.recompute) / GIB


def _describe(hardware: devices.Hardware, plan: ComputePlan, workers: int) -> dict[str, Any]:
    shown = {key: value for key, value in plan.recorded().items() if key in plan.reasons}
    shown |= {"name": hardware.name, "workers": workers}
    shown |= {"chips": plan.chips, "replicas": plan.replicas}
    if plan.device == "cpu":
        shown["cores"] = plan.threads
    return shown | {"memory_gib": hardware.capacity / GIB, "reasons": plan.reasons}


def _here(prepared: Prepared) -> tuple[devices.Hardware, int]:
    """Set this process up as the first worker, and return the local hardware and worker count."""
    if not prepared.job.submitted_to:
        devices.require_granted_gpu(prepared.job.compute)
    workers = prepared.workers()
    devices.claim(prepared.job.compute, 0, workers)
    return devices.here(prepared.job.compute, workers), workers


def _elsewhere(prepared: Prepared, on: str | None) -> tuple[devices.Hardware, int] | None:
    """Return the hardware that `on` or the job's Slurm settings name, and its workers per node.

    Return None if neither names any.
    """
    if on:
        return devices.named(on)
    job = prepared.job
    return devices.granted(job.slurm, job.compute) if job.slurm else None
