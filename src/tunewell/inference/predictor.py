"""A request's model, tokenizer and task, ready to run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tunewell.console import warn
from tunewell.data.examples import Example
from tunewell.data.targets import Targets
from tunewell.engines.native import Native
from tunewell.engines.world import World
from tunewell.errors import Refused, require_extra
from tunewell.hardware import devices
from tunewell.hardware.compute_plan import ComputePlan, choose
from tunewell.hardware.memory import Workload
from tunewell.inference.request import Purpose, Request
from tunewell.job.schema import WRITING
from tunewell.models import loading
from tunewell.models.assembly import assemble
from tunewell.models.spec import ModelSpec
from tunewell.tasks.base import Task
from tunewell.tasks.building import task_for
from tunewell.tasks.classify import Classify


class Loaded:
    def __init__(self, request: Request, purpose: Purpose, side: str | None = None) -> None:
        self.job = job = request.job
        answers = job.task == "dpo" and purpose != "eval"  # it is then a language model like any
        self.spec = ModelSpec(request.model, "sft" if answers else job.task, job.trust_remote_code)
        name = self.spec.task
        if purpose == "chat" and name not in WRITING:
            raise Refused(
                f"{request.model.name} is a model for {name}, which doesn't write. Use predict."
            )
        if side and name != "embed":
            raise Refused(
                f"--side is for embeddings, and this is a model for {name}. Leave it out."
            )
        if purpose != "eval":
            job.eval.samples = None
        if name == "embed" and purpose == "predict":
            own = self.spec.sentences.prefixes()
            given = job.data.query_prefix, job.data.passage_prefix
            prefixes = {o if g is None else g for o, g in zip(own, given, strict=True)}
            self.roles = request.side_roles(side, matters=len(prefixes) > 1)
        else:
            self.roles = request.roles(name, purpose)
        self.task: Task = task_for(self.spec, job, self.roles)
        job.compute.engine = "native"
        if job.compute.device == "xla":
            raise Refused("The xla device only trains. Leave compute.device out.")
        devices.claim(job.compute)
        self.quantize = _quantizes(request)
        workload = Workload(self.spec.size, 0, 0, quantized=self.quantize)
        self.compute_plan: ComputePlan = choose(job.compute, workload, devices.here(job.compute))
        self.compute_plan = replace(self.compute_plan, recompute=False)
        if isinstance(self.task, Classify):
            config = self.spec.config
            kinds = {problem: kind for kind, problem in loading.PROBLEMS.items()}
            kind = kinds.get(config.problem_type, "number" if config.num_labels == 1 else "single")
            names = [str(config.id2label[index]) for index in range(config.num_labels)]
            self.task.targets = Targets(kind, names)

    def load(self, dtype: torch.dtype) -> Any:
        return loading.for_inference(
            self.spec, dtype, quantize=self.quantize, device=self.compute_plan.device
        )

    def engine(
        self, sample: list[Example], load: Callable[[torch.dtype], Any] | None = None
    ) -> Native:
        """For the request's model, or for another of its architecture that `load` gives."""
        network, compute_plan = assemble(
            self.spec,
            load or self.load,
            self.compute_plan,
            self.task.probe,
            sample,
            training=False,
        )
        return Native(network, compute_plan, self.job, World())


def _quantizes(request: Request) -> bool:
    """A QLoRA run's base is loaded as it was trained, since it may fit in no other way."""
    if not (request.job.lora and request.job.lora.quantize):
        return False
    try:
        require_extra("qlora", "Loading the base model in 4 bits", "bitsandbytes")
    except Refused as missing:
        warn(f"{missing} It is loaded unquantized.")
        return False
    return True
