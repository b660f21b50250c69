"""An engine runs passes and updates on a network, on one worker of a team. It knows no tasks."""

import importlib
from typing import Any

from tunewell.engines.base import Engine
from tunewell.engines.world import World
from tunewell.errors import Refused, require_extra
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job.schema import Job
from tunewell.models.network import Network

ENGINES = {
    "native": "Native",
    "pooled": "Pooled",
    "fsdp2": "Fsdp2",
    "deepspeed": "DeepSpeed",
    "xla": "Xla",
}


def start(network: Network, compute_plan: ComputePlan, job: Job, world: World) -> Engine:
    name = compute_plan.engine
    if (name, compute_plan.device) == ("native", "cpu") and world.size > 1:
        name = "pooled"
    module = importlib.import_module(f"tunewell.engines.{name}")
    engine: Engine = getattr(module, ENGINES[name])(network, compute_plan, job, world)
    return engine


def require_support(job: Job, compute_plan: ComputePlan, config: Any) -> None:
    engine, quantized = compute_plan.engine, bool(job.lora and job.lora.quantize)
    if quantized:
        require_extra("qlora", "lora.quantize", "bitsandbytes")
    on_xla = engine == "xla"
    elsewhere = "Train it on a GPU, or with compute.device=cpu"
    for applies, what, fix in (
        (
            quantized and engine != "native",
            "4-bit weights",
            "Set lora.quantize=null, or compute.engine=native",
        ),
        (
            compute_plan.precision == "fp16" and engine in ("deepspeed", "xla"),
            "fp16",
            "Set compute.precision=auto",
        ),
        (on_xla and job.task not in ("sft", "classify"), f"the task {job.task}", elsewhere),
        (on_xla and config.is_encoder_decoder, "an encoder-decoder", elsewhere),
        (
            on_xla and job.eval.samples,
            "eval.samples",
            "Remove the key, and use `tunewell eval` later",
        ),
        (
            on_xla and compute_plan.workers > 1,
            "several workers",
            "One drives all chips: set compute.workers=1",
        ),
    ):
        if applies:
            raise Refused(f"The {engine} engine can't run {what}. {fix}.")
