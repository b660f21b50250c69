"""A model that is loaded once, and then run by `predict`, `eval`, `chat` or a host program."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tunewell.console import warn
from tunewell.data.columns import Roles
from tunewell.data.examples import Example
from tunewell.engines.native import Native
from tunewell.engines.world import World
from tunewell.errors import Refused, require_extra
from tunewell.generation.local import LocalGenerator
from tunewell.hardware import devices
from tunewell.hardware.compute_plan import ComputePlan, choose
from tunewell.hardware.memory import Workload
from tunewell.inference.request import Request
from tunewell.job.schema import Columns, Job
from tunewell.job.unused_keys import useless
from tunewell.models import quantized
from tunewell.models.loading import model_loading
from tunewell.models.loading.assembly import assemble
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.models.loading.source import locate
from tunewell.models.network import Objective
from tunewell.models.spec import ModelSpec
from tunewell.tasks import building, registry
from tunewell.tasks.base import Task, TaskData, own_keys

# The fast paths are checked on these texts if a model is loaded before any row is seen.
SAMPLE_TEXTS = (
    "The first of three short texts, on which the fast paths are checked.",
    "A second, with 2 numbers: 17.",
    "And then the third one, of yet another length.",
)


class Predictor:
    """Holds a model for inference: its config and tokenizer, and its weights once needed.

    The weights are loaded late, so that a fault in the user's rows is reported without that wait.
    """

    def __init__(self, request: Request, *, claims_process: bool) -> None:
        """Read the model's config and choose how to compute.

        With `claims_process`, this may also tune the process's threads and allocator for speed.
        """
        self.request, job = request, request.job.model_copy(deep=True)
        if job.compute.device == "xla":
            raise Refused("The xla device only trains. Leave compute.device out.")
        job.compute.engine = "native"
        self._job = job
        head = registry.find(job.task).head if job.task else None
        with quiet_libraries():
            source = locate(job.model, job.revision, request.base)
            self.spec = ModelSpec(source, head, job.trust_remote_code)
        self.task_name = job.task or registry.for_head(self.spec.head)
        self.task_class = registry.find(self.task_name)
        if kind := self.spec.head.media:
            self.task_class = registry.for_roles(self.task_class, {kind.role: [kind.role]})
        self.inference_class = registry.for_inference(self.task_class)
        self._engine: Native | None = None

        if self.spec.media:
            self.spec.media.configure(job)
        if claims_process:
            devices.claim(job.compute)
        self.quantize = _quantizes(job, self.spec)
        workload = Workload(self.spec.size, 0, 0, quantized=self.quantize)
        compute_plan = choose(job.compute, workload, devices.here(job.compute))
        self.compute_plan: ComputePlan = replace(compute_plan, recompute=False)

    def build_task(self, task_class: type[Task], job: Job, roles: Roles) -> Task:
        """Build the task for one set of rows, and fill in the defaults of their `job`."""
        _refuse_other_tasks_keys(self.request, self.task_class)
        task_class = registry.for_roles(task_class, roles)
        job.task, job.data.columns = self.task_name, Columns.model_validate(roles)
        with quiet_libraries():
            building.configure(task_class, job, self.spec, [roles])
            targets = (
                self.spec.head.saved_targets(self.spec.config)
                if self.spec.head.saves_targets
                else None
            )
            if targets:
                targets.out_of_scope = job.data.out_of_scope
            task = task_class(self.spec, job, roles, TaskData(targets))
        if self.spec.head.has_classes:
            if job.eval.threshold and task.targets.kind == "number":
                raise useless("eval.threshold", "this model gives a number, not labels")
            # Use the saved thresholds, since nothing is fitted on new rows.
            if job.eval.threshold == "auto":
                job.eval.threshold = None
                is_asked_now = "eval.threshold=auto" in self.request.overrides
                rejects = any(task.targets.thresholds or ()) or task.targets.least_logit is not None
                if is_asked_now and task.targets.kind == "single" and not rejects:
                    warn(
                        "eval.threshold=auto rejects nothing, since the model has saved no "
                        "threshold, and none is fitted on new rows. Give a number, or train with "
                        "data.out_of_scope."
                    )
        return task

    def load_weights(self) -> None:
        """Load the weights now, so that the first request does not wait for them."""
        if self.spec.head.is_generative:
            _ = self.generator
        else:
            self.engine(self.spec.head.probe, self.sample())

    @cached_property
    def generator(self) -> LocalGenerator:
        """The generator of a language model's completions. The first use loads the weights."""
        plan = self.compute_plan
        with (
            quiet_libraries(),
            self.spec.refusing(f"moved to {plan.device}", only_out_of_memory=True),
        ):
            return LocalGenerator(
                self._load(plan.dtype).to(plan.device), self.spec, plan, self._job
            )

    def engine(self, probe: Objective, sample: list[Example]) -> Native:
        """Return the engine that runs the model.

        The first call loads the weights, and checks the fast paths with `probe` on `sample`.
        """
        if self._engine is None:
            self._engine = self.start_engine(self._load, probe, sample)
        return self._engine

    def start_engine(
        self, load: Callable[[torch.dtype], Any], probe: Objective, sample: list[Example]
    ) -> Native:
        """Start a new engine for the model that `load` returns, which has this architecture."""
        with quiet_libraries():
            network, plan = assemble(
                self.spec, load, self.compute_plan, probe, sample, training=False
            )
        return Native(network, plan, self._job, World())

    def _load(self, dtype: torch.dtype) -> Any:
        return model_loading.for_inference(
            self.spec, dtype, quantize=self.quantize, device=self.compute_plan.device
        )

    def sample(self) -> list[Example]:
        """Make up a few examples on which the fast paths can be checked."""
        if self.spec.media and self.spec.head.media:
            return [self.spec.media.stand_in]
        examples = []
        for index, text in enumerate(SAMPLE_TEXTS):
            tokens = np.array(self.spec.tokenizer(text)["input_ids"])
            examples.append(Example(index, tokens, self.spec.head.sample_fields(tokens)))
        return examples


def _refuse_other_tasks_keys(request: Request, task_class: type[Task]) -> None:
    """Refuse an override that this model's task would ignore."""
    of_others = set(registry.owners_by_key()) - set(own_keys(task_class))
    if not (task_class.head.is_generative or task_class.reads_conversations):
        of_others |= {"data.template", "data.loss_on"}
    if not task_class.head.has_classes:
        of_others.add("data.labels")
    for override in request.overrides:
        key = override.partition("=")[0]
        if key in of_others:
            raise useless(key, f"the model is {task_class.head.title}")


def _quantizes(job: Job, spec: ModelSpec) -> bool:
    """Whether to hold the model in 4 bits, as it is stored or as a QLoRA run has trained it."""
    if quantized.is_stored_in_4_bits(spec):
        require_extra("qlora", "A model that is stored in 4 bits", "bitsandbytes")
        return True
    if not (job.lora and job.lora.quantize):
        return False
    try:
        require_extra("qlora", "Loading the base model in 4 bits", "bitsandbytes")
    except Refused as missing:
        warn(f"{missing} It is loaded unquantized.")
        return False
    return True
