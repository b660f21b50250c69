"""Engines run a network's micro-batches and optimizer updates on one worker, for any task."""

import importlib

from tunewell.engines.base import Engine
from tunewell.engines.world import World
from tunewell.errors import Refused, require_extra
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job import code
from tunewell.job.schema import Job
from tunewell.models import quantized
from tunewell.models.network import Network
from tunewell.models.spec import ModelSpec

ENGINES = {
    "native": "Native",
    "pooled": "Pooled",
    "fsdp2": "Fsdp2",
    "deepspeed": "DeepSpeed",
    "xla": "Xla",
}


def start(network: Network, compute_plan: ComputePlan, job: Job, world: World) -> Engine:
    """Build the engine that the compute plan names. Several native CPU workers get `Pooled`."""
    name = compute_plan.engine
    if (name, compute_plan.device) == ("native", "cpu") and world.size > 1:
        name = "pooled"
    module = importlib.import_module(f"tunewell.engines.{name}")
    engine: Engine = getattr(module, ENGINES[name])(network, compute_plan, job, world)
    return engine


def require_support(
    job: Job, compute_plan: ComputePlan, spec: ModelSpec, task_has_xla: bool
) -> None:
    """Refuses a job that the plan's engine can't run."""
    engine = compute_plan.engine

    def refusal(what: str, fix: str) -> Refused:
        return Refused(f"The {engine} engine can't run {what}. {fix}.")

    if job.lora and job.lora.quantize:
        require_extra("qlora", "lora.quantize", "bitsandbytes")
        if engine != "native" and quantized.is_stored_in_4_bits(spec):
            fix = "Name the unquantized model, or set compute.engine=native on a CPU or a GPU"
            raise refusal(f"{spec.source.root.name}, which is stored in 4 bits", fix)
        if engine != "native":
            raise refusal("4-bit weights", "Set lora.quantize=null, or compute.engine=native")
    if compute_plan.precision == "fp16" and engine in ("deepspeed", "xla"):
        raise refusal("fp16", "Set compute.precision=auto")
    if engine != "xla":
        return
    elsewhere = "Train it on a GPU, or with compute.device=cpu"
    if job.distill:
        raise refusal("distill", elsewhere)
    if not task_has_xla:
        raise refusal(f"the task {code.name_of(str(job.task))} on these rows", elsewhere)
    if spec.config.is_encoder_decoder:
        raise refusal("an encoder-decoder", elsewhere)
    if job.eval.samples:
        raise refusal("eval.samples", "Remove the key, and use `tunewell eval` later")
    if compute_plan.workers > 1:
        raise refusal("several workers", "One drives all chips: set compute.workers=1")
