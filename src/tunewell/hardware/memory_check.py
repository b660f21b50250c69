"""Checks before training that a job can fit in memory, and suggests changes if it can't."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tunewell.hardware.compute_plan import MEMORY_SHARE, ComputePlan
from tunewell.hardware.devices import Hardware
from tunewell.hardware.memory import GIB, MemoryEstimate, Workload

LORA_RANK = 8  # of the adapter that is suggested
MIN_LENGTH = 128  # no shorter data.max_length is suggested


class _Alternative(NamedTuple):
    """A change to the job that saves memory, with the estimate after that change."""

    kind: str  # The message suggests at most one change of each kind.
    change: str
    estimate: MemoryEstimate


def objection(workload: Workload, hardware: Hardware, compute_plan: ComputePlan) -> str | None:
    """Return a message that says why the job can't fit and what would help, or None if it fits.

    A job fits if one example at a time does, with gradient checkpointing.
    """
    estimate = compute_plan.memory_estimate(workload)
    needed = _lowest_peak(estimate)
    if needed <= hardware.capacity:
        return None
    changes: dict[str, str] = {}
    for alternative in _alternatives(estimate, hardware):
        if _lowest_peak(alternative.estimate) <= MEMORY_SHARE * hardware.capacity:
            changes.setdefault(alternative.kind, alternative.change)
    return (
        f"The job can't fit: it needs at least {needed / GIB:.1f} GiB on {hardware.name}, which "
        f"has {hardware.capacity / GIB:.1f}. Any of these would make it fit: "
        f"{'; '.join([*changes.values(), 'a smaller model'])}."
    )


def _lowest_peak(estimate: MemoryEstimate) -> float:
    """Estimate the peak in bytes, with the smallest micro-batches and gradient checkpointing."""
    return estimate.peak(tokens=1, recompute=True)


def _alternatives(estimate: MemoryEstimate, hardware: Hardware) -> Iterator[_Alternative]:
    """Yield the changes that save memory. Among those of one kind, the mildest comes first."""
    yield from _with_lora(estimate)
    if estimate.engine != "deepspeed":
        adafactor = _with_workload(estimate, optimizer="adafactor")
        yield _Alternative("optimizer", "train.optimizer=adafactor", adafactor)
    if estimate.precision == "fp32":
        bf16 = replace(estimate, precision="bf16")
        yield _Alternative("precision", "compute.precision=bf16", bf16)
    next_power_of_two = 2 ** (estimate.workload.longest - 1).bit_length()
    length = next_power_of_two // 2
    while length >= MIN_LENGTH:
        shorter = _with_workload(estimate, longest=length)
        yield _Alternative("length", f"data.max_length={length}", shorter)
        length //= 2
    if estimate.device in ("cuda", "xla") and not estimate.workload.quantized:
        yield from _with_sharding(estimate, hardware)


def _with_lora(estimate: MemoryEstimate) -> Iterator[_Alternative]:
    """Yield LoRA and then QLoRA as alternatives, unless the job already uses them."""
    workload = estimate.workload
    overrides = []
    if workload.is_full_fine_tuning:
        overrides.append(f"lora.rank={LORA_RANK}")
        estimate = _with_workload(estimate, trained=LORA_RANK * workload.size.widths, frozen=0)
        yield _Alternative("lora", " ".join(overrides), estimate)
    if estimate.device != "xla" and not workload.quantized:
        overrides.append("lora.quantize=4bit")
        estimate = replace(_with_workload(estimate, quantized=True), engine="native")
        yield _Alternative("lora", " ".join(overrides), estimate)


def _with_sharding(estimate: MemoryEstimate, hardware: Hardware) -> Iterator[_Alternative]:
    """Yield alternatives that shard the model, over today's devices and then over more of them."""
    if estimate.engine == "native":
        estimate = replace(estimate, engine="fsdp2")
        if estimate.shards > 1:
            yield _Alternative("sharding", "compute.engine=fsdp2", estimate)
    for doublings in range(1, 8):
        shards = estimate.shards * 2**doublings
        if estimate.device == "xla" and shards > hardware.max_chips:
            break
        change = f"{shards} x {hardware.name} with compute.engine={estimate.engine}"
        yield _Alternative("sharding", change, replace(estimate, shards=shards))


def _with_workload(estimate: MemoryEstimate, **changes: Any) -> MemoryEstimate:
    """Return the estimate for a workload in which these fields are changed."""
    return replace(estimate, workload=replace(estimate.workload, **changes))
