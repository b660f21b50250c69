"""Loads a model, checks its fast paths, and puts it on its device in its precision."""

import gc
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tunewell.console import say, warn
from tunewell.data.examples import Example
from tunewell.errors import first_line, is_out_of_memory
from tunewell.hardware.compute_plan import ComputePlan, block_length
from tunewell.hardware.memory import LARGE
from tunewell.job.schema import Lora
from tunewell.models import blocks, fast, precision
from tunewell.models.batch import Batch
from tunewell.models.fast import check
from tunewell.models.loading.proxy import ProxyModel
from tunewell.models.network import Network, Objective, ProbeBatch
from tunewell.models.spec import ModelSpec

MAX_SLOTS = 64


@dataclass(frozen=True)
class _Findings:
    """What the start-up check found: the valid fast paths, and any fault of the precision."""

    verdict: check.CheckResult
    pooling: str = "first"  # under XLA
    precision_fault: str | None = None


def assemble(
    spec: ModelSpec,
    load: Callable[[torch.dtype], Any],
    plan: ComputePlan,
    objective: Objective,
    examples: list[Example],
    *,
    training: bool,
    lora: Lora | None = None,
    lengths: np.ndarray | None = None,
    from_main: Callable[[Callable[[], Any]], Any] = operator.call,
) -> tuple[Network, ComputePlan]:
    """Load the model, checks its fast paths, and move it to its device and precision.

    Args:
        load: Loads the weights in a dtype.
        objective: The loss on which the fast paths are checked, using shortened `examples`.
        lengths: The lengths of all the job's examples. They fix the shape of XLA's micro-batches.
        from_main: Runs a function on one worker and gives its result to all.

    Returns:
        The network, and the plan without any settings that the model turns out not to support.
        A sharded engine's network stays on the CPU.
    """
    is_large = spec.size.weights > LARGE
    is_sharded = plan.engine != "native"
    is_frozen = not training or lora is not None
    with spec.refusing("loaded", only_out_of_memory=True):
        model = load(plan.dtype if is_large and is_frozen else torch.float32)
    network = _wrap(spec, model, plan, ProbeBatch(objective, check.shorten(examples)))
    if not training:
        network.requires_grad_(False)
    if training and plan.device == "mps":  # Its fused attention may refuse dropout.
        network.core.set_attn_implementation("eager")

    if (is_large or is_sharded) and spec.head.media:
        findings = _Findings(check.CheckResult([], {}))  # no proxy is made of a model for media
        if not is_sharded:
            _move(spec, network, plan.device)
    elif is_large or is_sharded:
        # The proxy goes first, before the model itself takes the device's memory.
        findings = from_main(lambda: _check_proxy(spec, network, lora, plan))
        gc.collect()  # the proxy's patches refer to it
        if not is_sharded:
            _move(spec, network, plan.device)
    else:
        _move(spec, network, plan.device)
        findings = from_main(lambda: _check_model(spec, network, plan))
    _install_fast_paths(spec, network, findings, lengths)

    precision_fault = findings.precision_fault
    if (is_large or is_sharded) and plan.precision == "fp16" and not precision_fault:
        # Whether fp16 overflows depends on the real weights.
        precision_fault = from_main(lambda: _check_precision(spec, network, plan))
    say(findings.verdict.for_images() if network.media else str(findings.verdict))
    plan = _supported(plan, network, precision_fault)

    with spec.refusing(f"held in {plan.precision}", only_out_of_memory=True):
        precision.cast(network, plan.dtype)
    if training and plan.recompute and plan.device != "xla":  # XLA has its own checkpointing.
        network.recompute_activations()
    return network.train(training), plan


def _wrap(spec: ModelSpec, model: Any, plan: ComputePlan, probe_batch: ProbeBatch) -> Network:
    network = Network(model, spec, plan.back_ends)
    network.device = plan.device
    network.probe_batch = probe_batch
    return network


def _move(spec: ModelSpec, network: Network, device: str) -> None:
    with spec.refusing(f"moved to {device}", only_out_of_memory=True):
        network.to(device)


def _install_fast_paths(
    spec: ModelSpec, network: Network, findings: _Findings, lengths: np.ndarray | None
) -> None:
    """Install the fast paths that passed the self-check, or under XLA the fixed-shape blocks."""
    if network.device != "xla":
        fast.use(network, findings.verdict.paths)
        return
    assert lengths is not None
    packed = bool(findings.verdict.paths)
    blocks.install(network, packed)
    longest = int(lengths.max())
    length = block_length(longest)
    # A model's own tables for its positions may be no longer than its limit.
    length = max(longest, min(length, spec.length_limit or length))
    slots = min(MAX_SLOTS, math.ceil(2 * length / np.median(lengths))) if packed else 1
    # The engine sets the number of rows later.
    network.layout = blocks.BlockShape(1, length, slots, findings.pooling)


def _supported(plan: ComputePlan, network: Network, precision_fault: str | None) -> ComputePlan:
    """Return the plan without a precision or gradient checkpointing that the model can't use."""
    if precision_fault:
        warn(
            f"This model can't compute in {plan.precision} ({precision_fault}), so it runs in fp32."
        )
        plan = replace(plan, precision="fp32")
    if plan.recompute and not network.can_recompute:
        warn("This model has no gradient checkpointing, so it keeps its activations.")
        plan = replace(plan, recompute=False)
    return plan


def _check_model(spec: ModelSpec, network: Network, plan: ComputePlan) -> _Findings:
    """Check the fast paths and the precision on the real model, not on a small proxy."""
    with spec.refusing("run on the data"):
        return _self_check(network, plan)


def _check_proxy(
    spec: ModelSpec, network: Network, lora: Lora | None, plan: ComputePlan
) -> _Findings:
    """Check the fast paths and the precision on a small random model with the same code.

    This proxy stands in for a model that is sharded, or too large to run in fp32.
    """
    with spec.refusing("run on the data"):
        proxy = ProxyModel(spec, network.model, lora, network.probe_batch.examples)
        probe_batch = ProbeBatch(network.probe_batch.objective, proxy.examples)
        for build in proxy.builders():
            try:
                small = _wrap(spec, build(), plan, probe_batch)
                if small.sentence_head:  # whose dense layers have the real model's width
                    small.sentence_head.stages = torch.nn.Sequential()
                return _self_check(small.to(_checking_device(plan)), plan)
            except Exception as error:  # the model's code insists on sizes that the proxy lacks
                if is_out_of_memory(error):
                    raise
                cause = first_line(error)
    return _Findings(
        check.CheckResult([], {"packing": f"no small proxy model could be checked ({cause})"})
    )


def _check_precision(spec: ModelSpec, network: Network, plan: ComputePlan) -> str | None:
    """Return why the model can't compute in the plan's precision, or None if it can."""
    batch = Batch(network.probe_batch.examples, plan.device)
    with spec.refusing("run on the data"):
        return precision.find_fault(network, network.probe_batch.objective, batch, plan)


def _self_check(network: Network, plan: ComputePlan) -> _Findings:
    """Compare the fast paths with the plain model in fp32, then try the chosen precision."""
    objective = network.probe_batch.objective
    batch = Batch(network.probe_batch.examples, _checking_device(plan))
    pooling = "first"
    if plan.device == "xla":
        verdict, pooling = check.select_layout(network, objective, batch)
        network.unpatch()
    else:
        verdict = check.select(network, objective, batch)
    return _Findings(verdict, pooling, precision.find_fault(network, objective, batch, plan))


def _checking_device(plan: ComputePlan) -> str:
    """Return the device for the start-up check. It is the CPU under XLA, to avoid compiling."""
    return "cpu" if plan.device == "xla" else plan.device
