"""What `plan` adds to the data's preview: the hardware choices, the peak memory and the time."""

from typing import Any

from tunewell.console import warn
from tunewell.errors import Refused
from tunewell.hardware import devices, fitting
from tunewell.hardware.compute_plan import choose, idle_gpus
from tunewell.hardware.memory import GIB
from tunewell.job.schema import Compute
from tunewell.prepare.examples import Prepared
from tunewell.tasks.base import Coupled
from tunewell.training.oom import cause_of
from tunewell.workflows import timed_steps


def forecast(prepared: Prepared, on: str | None, measure: bool, started: float) -> dict[str, Any]:
    """`started`: when the work began that a run would also do before its first step."""
    job, workload = prepared.job, prepared.workload
    cluster, elsewhere = job.slurm or job.ray, _elsewhere(prepared, on)
    lacking = None
    if elsewhere:
        hardware, local = elsewhere
    else:
        try:
            hardware, local = _here(prepared)
        except Refused as refusal:  # the job may be meant for another machine
            lacking, job.compute = refusal, Compute(device="cpu")
            hardware, local = _here(prepared)
    nodes = cluster.nodes if cluster and elsewhere else 1
    workers = local * nodes
    compute_plan = choose(job.compute, workload, hardware, None, workers, nodes)
    if compute_plan.device == "cuda" and (idle := idle_gpus(workload, workers)):
        warn(idle)
        prepared.facts["warnings"].append(idle)
    objection = fitting.objection(workload, hardware, compute_plan)
    kept = (
        min(compute_plan.kept_tokens, workload.step_tokens)
        if isinstance(prepared.task, Coupled)
        else 0
    )
    peak = compute_plan.memory_estimate(workload).peak(
        max(kept, compute_plan.micro_batch_tokens), compute_plan.recompute
    )
    estimate = {"seconds": None, "peak_gib": peak / GIB, "measured": False}
    basis = "Calculated from the model's config alone, without its weights"
    if lacking:
        basis += f", for this CPU ({cause_of(lacking)}). Name other hardware with --on"
    elif cluster and not elsewhere:
        basis += ", for this machine. Name the cluster's hardware with --on"
    elif measure and not elsewhere and not objection and compute_plan.engine in ("native", "xla"):
        try:
            compute_plan, found, steps = timed_steps.measured(prepared, compute_plan, started)
        except Exception as error:  # the data's preview is worth having even so
            basis += f", since no step could be run ({cause_of(error)})"
        else:
            estimate |= found | {"measured": True}
            basis = f"Measured on {steps} real steps"
            basis += f" of one worker, as if {workers} shared them evenly" * (workers > 1)
    shown = {
        key: value for key, value in compute_plan.recorded().items() if key in compute_plan.reasons
    }
    about = {"name": hardware.name, "workers": workers, "chips": compute_plan.chips}
    about["replicas"] = compute_plan.replicas
    about |= {"cores": compute_plan.threads} if compute_plan.device == "cpu" else {}
    return {
        "hardware": shown
        | about
        | {"memory_gib": hardware.capacity / GIB, "reasons": compute_plan.reasons},
        "estimate": estimate
        | {"basis": f"{basis}.", "fits": not objection, "objection": objection},
    }


def _here(prepared: Prepared) -> tuple[devices.Hardware, int]:
    if not prepared.job.submitted_to:
        devices.require_granted_gpu(prepared.job.compute)
    workers = prepared.workers()
    devices.claim(prepared.job.compute, 0, workers)
    return devices.here(prepared.job.compute, workers), workers


def _elsewhere(prepared: Prepared, on: str | None) -> tuple[devices.Hardware, int] | None:
    slurm = prepared.job.slurm
    return (
        devices.named(on) if on else devices.granted(slurm, prepared.job.compute) if slurm else None
    )
