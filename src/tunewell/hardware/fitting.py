"""Whether a job can fit at all, and the changes that would make it."""

from collections.abc import Iterator
from dataclasses import replace

from tunewell.hardware.compute_plan import ComputePlan
from tunewell.hardware.devices import Hardware
from tunewell.hardware.memory import GIB, MemoryEstimate, Workload

RANK = 8


def objection(workload: Workload, hardware: Hardware, compute_plan: ComputePlan) -> str | None:
    """Only where even one example at a time, with recomputation, is too much."""
    memory_estimate = compute_plan.memory_estimate(workload)
    if (least := memory_estimate.peak(1, True)) <= hardware.capacity:
        return None
    changes: dict[str, str] = {}
    for kind, change, other in _alternatives(memory_estimate, hardware):
        if other.peak(1, True) <= 0.9 * hardware.capacity:
            changes.setdefault(kind, change)
    return (
        f"The job can't fit: it needs at least {least / GIB:.1f} GiB on {hardware.name}, which has "
        f"{hardware.capacity / GIB:.1f}. Any of these would make it fit: "
        f"{'; '.join([*changes.values(), 'a smaller model'])}."
    )


def _alternatives(
    now: MemoryEstimate, hardware: Hardware
) -> Iterator[tuple[str, str, MemoryEstimate]]:
    """Of each kind, the mildest first."""
    workload = now.workload

    def asking(**changes: object) -> MemoryEstimate:
        return replace(now, workload=replace(workload, **changes))  # type: ignore[arg-type]

    adapter = RANK * workload.size.widths if workload.every_weight else workload.trained
    lora = f"lora.rank={RANK} " * workload.every_weight
    if lora:
        yield "lora", lora.strip(), asking(trained=adapter)
    if now.device != "xla" and not workload.quantized:
        quantized = replace(asking(trained=adapter, quantized=True), engine="native")
        yield "lora", f"{lora}lora.quantize=4bit", quantized
    if now.engine != "deepspeed":
        yield "optimizer", "train.optimizer=adafactor", asking(optimizer="adafactor")
    if now.precision == "fp32":
        yield "precision", "compute.precision=bf16", replace(now, precision="bf16")
    length = 1 << (workload.longest - 1).bit_length()
    while (length := length // 2) >= 128:
        yield "length", f"data.max_length={length}", asking(longest=length)
    if now.device in ("cuda", "xla") and not workload.quantized:
        engine = "fsdp2" if now.engine == "native" else now.engine
        if now.shares > 1 and engine != now.engine:
            yield "sharding", "compute.engine=fsdp2", replace(now, engine=engine)
        for count in (now.shares << doublings for doublings in range(1, 8)):
            if now.device == "xla" and count > hardware.max_chips:
                break
            more = f"{count} x {hardware.name} with compute.engine={engine}"
            yield "sharding", more, replace(now, engine=engine, shares=count)
