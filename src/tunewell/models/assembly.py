"""From a model spec to a checked network on its device, in its precision."""

import gc
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tunewell.console import say, warn
from tunewell.data.examples import Example
from tunewell.errors import first_line, is_out_of_memory
from tunewell.hardware.compute_plan import ComputePlan, block_length
from tunewell.hardware.memory import LARGE
from tunewell.job.schema import Lora
from tunewell.models import blocks, fast, precision, sentences
from tunewell.models.batch import Batch
from tunewell.models.fast import check
from tunewell.models.network import Network, Objective
from tunewell.models.spec import ModelSpec
from tunewell.models.twin import Twin

MAX_SLOTS = 64


@dataclass(frozen=True)
class _Findings:
    verdict: check.Verdict
    pooling: str = "first"  # under XLA
    precision_fault: str | None = None


def assemble(
    spec: ModelSpec,
    load: Callable[[torch.dtype], Any],
    compute_plan: ComputePlan,
    objective: Objective,
    examples: list[Example],
    *,
    training: bool,
    lora: Lora | None = None,
    lengths: np.ndarray | None = None,
    once: Callable[[Callable[[], Any]], Any] = operator.call,
) -> tuple[Network, ComputePlan]:
    """Also returns the choices, less any that the model turns out not to support.

    `once` has one worker run the self-check for all. A sharded engine's network stays on the CPU.
    XLA needs the `lengths` of all the job's examples.
    """
    large, sharded = spec.size.weights > LARGE, compute_plan.engine != "native"
    needs_twin, frozen = large or sharded, not training or lora is not None
    with spec.refusing("loaded", only_out_of_memory=True):
        model = load(compute_plan.dtype if large and frozen else torch.float32)
    network = _network(spec, model if training else model.requires_grad_(False), compute_plan)
    network.rehearsal = objective, check.shortened(examples, spec.task)
    if training and compute_plan.device == "mps":  # whose fused attention may refuse dropout
        network.core.set_attn_implementation("eager")

    def examine(work: Callable[..., Any], *arguments: Any) -> Any:
        return once(spec.refusing("run on the data")(partial(work, *arguments)))

    if needs_twin:  # before the model itself takes the device's memory
        found = examine(_examine_twin, spec, network, lora, compute_plan, training)
        gc.collect()  # the twin's patches refer to it
    if not sharded:
        with spec.refusing(f"moved to {compute_plan.device}", only_out_of_memory=True):
            network.to(compute_plan.device)
    if not needs_twin:
        found = examine(_examine, network, compute_plan, training)
    if compute_plan.device == "xla":
        assert lengths is not None
        blocks.install(network, packed=bool(found.verdict.paths))
        network.layout = _layout(spec, lengths, bool(found.verdict.paths), found.pooling)
    else:
        fast.use(network, found.verdict.paths)
    why = found.precision_fault
    if (
        needs_twin and compute_plan.precision == "fp16" and not why
    ):  # overflow needs the real weights
        batch = Batch(network.rehearsal[1], compute_plan.device)
        why = examine(precision.find_fault, network, objective, batch, compute_plan)
    say(str(found.verdict))
    if why:
        warn(f"This model can't compute in {compute_plan.precision} ({why}), so it runs in fp32.")
        compute_plan = replace(compute_plan, precision="fp32")
    if compute_plan.recompute and not network.can_recompute:
        warn("This model can't recompute activations, so it keeps them.")
        compute_plan = replace(compute_plan, recompute=False)

    if spec.task == "dpo":  # dropout would set the model apart from its reference
        for module in network.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0

    with spec.refusing(f"held in {compute_plan.precision}", only_out_of_memory=True):
        precision.cast(network, compute_plan.dtype)
    if training and compute_plan.recompute and compute_plan.device != "xla":
        network.recompute_activations()
    return network.train(training), compute_plan


def _layout(spec: ModelSpec, lengths: np.ndarray, packed: bool, pooling: str) -> blocks.Layout:
    """The engine sets the rows."""
    longest = int(lengths.max())
    length = block_length(longest)
    # A model's own tables for its positions may be no longer than its limit.
    length = max(longest, min(length, spec.length_limit or length))
    slots = min(MAX_SLOTS, math.ceil(2 * length / np.median(lengths))) if packed else 1
    return blocks.Layout(1, length, slots, pooling)


def _network(spec: ModelSpec, model: Any, compute_plan: ComputePlan) -> Network:
    typed = "token_type_ids" in spec.tokenizer.model_input_names
    head = sentences.Head(spec.sentences) if spec.task == "embed" else None
    network = Network(model, spec.task, compute_plan.back_ends, typed, head)
    network.device = compute_plan.device
    return network


def _examine(network: Network, compute_plan: ComputePlan, training: bool) -> _Findings:
    """The self-check, in fp32, and then a pass in the chosen precision."""
    objective, examples = network.rehearsal
    batch = Batch(examples, "cpu" if compute_plan.device == "xla" else compute_plan.device)
    if compute_plan.device == "xla":
        verdict, pooling = check.select_layout(network, objective, batch)
        network.unpatch()
    else:
        verdict, pooling = check.select(network, objective, batch, gradients=training), ""
    return _Findings(
        verdict, pooling, precision.find_fault(network, objective, batch, compute_plan)
    )


def _examine_twin(
    spec: ModelSpec, network: Network, lora: Lora | None, compute_plan: ComputePlan, training: bool
) -> _Findings:
    objective, examples = network.rehearsal
    twin = Twin(spec, network.model, lora, examples)
    for build in twin.builders():
        try:
            small = _network(spec, build(), compute_plan)
            small.rehearsal = objective, twin.examples
            if small.head is not None:  # whose dense layers have the real model's width
                small.head.stages = torch.nn.Sequential()
            small.to("cpu" if compute_plan.device == "xla" else compute_plan.device)
            return _examine(small, compute_plan, training)
        except Exception as error:  # the model's code insists on sizes that the twin lacks
            if is_out_of_memory(error):
                raise
            cause = first_line(error)
    return _Findings(check.Verdict([], {"packing": f"no small twin could be checked ({cause})"}))
