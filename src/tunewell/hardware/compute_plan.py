"""Chooses the `compute` settings that a job leaves as `auto`. A resumed run reuses its choices."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from tunewell.console import say
from tunewell.errors import Refused, plural
from tunewell.hardware import machine
from tunewell.hardware.cpu import matmul
from tunewell.hardware.devices import Hardware, device_of
from tunewell.hardware.memory import GIB, LIBRARIES, MemoryEstimate, Workload
from tunewell.job import zero
from tunewell.job.schema import Compute

# A model is sharded if its weights, gradients and optimizer state exceed this share of memory.
SHARD_BEYOND = 0.7
MEMORY_SHARE = 0.9  # The estimated peak may fill this share of the free memory.
MAX_THREADS = 16  # One process gains little from more threads than this.
# A run with fewer tokens times weights than this would not repay starting several CPU workers.
MIN_WORK_FOR_WORKERS = 10**14
MAX_HALVINGS = 8  # of the micro-batch
# Gradient checkpointing costs a third more work. A quarter of the micro-batch costs less than that.
HALVINGS_BEFORE_CHECKPOINTING = 2
BLOCK = 128  # a TPU's tile, to which XLA's rows are rounded

T = TypeVar("T")


@dataclass(frozen=True)
class ComputePlan:
    """A run's resolved compute settings, such as its device, precision and micro-batch size.

    Run folders store these fields by name.
    """

    device: str
    threads: int
    precision: str
    micro_batch_tokens: int
    recompute: bool  # gradient checkpointing
    back_ends: matmul.Backends
    # Under gradient caching, a step of up to this many tokens keeps its activations, and so
    # needs no second forward pass.
    kept_tokens: int = 0
    workers: int = 1  # on all nodes together
    engine: str = "native"
    chips: int = 1  # Under XLA, one process drives this many chips.
    # `tunewell plan` shows these reasons for the fields' values.
    reasons: dict[str, str] = field(default_factory=dict, compare=False)
    replicas: int = 1  # under FSDP2: nodes that each shard a copy of their own

    @property
    def dtype(self) -> torch.dtype:
        return matmul.DTYPES[self.precision]

    def recorded(self) -> dict[str, Any]:
        """Return the fields that a run stores. On resuming, `choose` takes them as `earlier`."""
        fields = asdict(self)
        del fields["reasons"]
        return fields

    def memory_estimate(self, workload: Workload) -> MemoryEstimate:
        """Returns the estimate of one worker's memory under this plan."""
        shards = self.workers * self.chips // self.replicas
        return MemoryEstimate(
            workload, self.device, self.precision, self.engine, shards, self.replicas
        )

    def shrunk(self, longest: int) -> "ComputePlan | None":
        """Returns the next plan that needs less memory, or None if there is none.

        Args:
            longest: The tokens of the step's longest example, which can't be split.
        """
        if self.micro_batch_tokens > longest:
            tokens = max(longest, self.micro_batch_tokens // 2)
            return replace(self, micro_batch_tokens=tokens, kept_tokens=0)
        if not self.recompute:
            return replace(self, recompute=True, kept_tokens=0)
        return None

    def __str__(self) -> str:
        where = self.device
        if self.device == "cpu":
            where += f" with {plural(self.threads, 'thread')}"
        if self.workers > 1 or self.engine != "native":
            engine = self.engine
            if self.replicas > 1:
                engine += " within each node"
            where = f"{self.workers * self.chips} x {where} ({engine})"
        parts = [where, self.precision, f"{self.micro_batch_tokens:,} tokens a micro-batch"]
        if self.recompute:
            parts.append("gradient checkpointing")
        return ", ".join(parts)


@dataclass(frozen=True)
class _Choice(Generic[T]):
    value: T
    reason: str


class _MicroBatch(NamedTuple):
    tokens: int
    recompute: bool


def choose(
    compute: Compute,
    workload: Workload,
    hardware: Hardware,
    earlier: dict[str, Any] | None = None,
    workers: int = 1,
    nodes: int = 1,
) -> ComputePlan:
    """Chooses the precision, the engine, and the fastest micro-batch that fits in memory.

    Args:
        compute: The job's `compute` section. Whatever it sets is kept.
        workload: What the job asks of the model.
        hardware: One worker's device.
        earlier: When resuming, the last attempt's plan, as `recorded` gave it.
        workers: The number of workers on all nodes together.
        nodes: The number of nodes, among which the workers are divided evenly.

    Example:
        compute_plan = choose(job.compute, workload, devices.here(job.compute))
    """
    # Choices that were made for another kind of device say nothing about this one.
    reusable = earlier if earlier and earlier["device"] == hardware.device else None
    precision = _choose_precision(compute, hardware, reusable)
    engine = _choose_engine(compute, workload, hardware, precision.value, workers)

    budget = MEMORY_SHARE * hardware.free
    shards = workers * hardware.chips
    estimate = MemoryEstimate(workload, hardware.device, precision.value, engine.value, shards)
    fastest = _fastest_tokens(compute, workload, hardware, engine.value, reusable)
    for micro_batch in _candidates(compute, fastest, workload.longest, reusable):
        if estimate.peak(micro_batch.tokens, micro_batch.recompute) <= budget:
            break
    # If none fits, the smallest is kept, and `memory_check.objection` decides whether to try it.
    tokens, recompute = micro_batch

    # Links within a node are far faster, so each node shards a copy of its own if that fits.
    if engine.value == "fsdp2" and 1 < nodes < workers:
        within_nodes = replace(estimate, shards=workers // nodes, replicas=nodes)
        if within_nodes.peak(tokens, recompute) <= budget:
            estimate = within_nodes

    kept_tokens = 0
    if compute.micro_batch_tokens == "auto":  # A user who sets the size means to bound the memory.
        unused = budget - estimate.peak(tokens, recompute)
        spare = min(unused, (hardware.capacity - estimate.model()) / 4)
        kept_tokens = int(max(0, spare) // estimate.per_token(recompute=False))

    reasons = hardware.reasons | {"precision": precision.reason, "engine": engine.reason}
    if tokens < fastest:
        reasons["micro_batch_tokens"] = f"{fastest:,} would not fit in {budget / GIB:.1f} GiB"
    verb = "do not fit" if recompute else "fit"
    reasons["recompute"] = f"the activations {verb} in {budget / GIB:.1f} GiB"
    reasons |= _set_by_job(compute)
    if estimate.replicas > 1:
        reasons["engine"] += "; each node shards a copy of its own"

    compute_plan = ComputePlan(
        device=hardware.device,
        threads=hardware.threads,
        precision=precision.value,
        micro_batch_tokens=tokens,
        recompute=recompute,
        back_ends=_choose_backends(hardware, reusable),
        kept_tokens=kept_tokens,
        workers=workers,
        engine=engine.value,
        chips=hardware.chips,
        reasons=reasons,
        replicas=estimate.replicas,
    )
    if earlier:
        _announce_changes(earlier, compute_plan)
    return compute_plan


def count_workers(
    compute: Compute, workload: Workload, step_examples: int, total_tokens: int
) -> int:
    """Returns how many workers to start on this node.

    Args:
        compute: The job's `compute` section.
        workload: What the job asks of the model.
        step_examples: The number of examples in one step, which the workers divide.
        total_tokens: The tokens of the whole run.
    """
    device = device_of(compute)
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if isinstance(compute.workers, int):
        if 0 < gpus < compute.workers:
            raise Refused(
                f"compute.workers is {compute.workers}, but torch sees {plural(gpus, 'GPU')}, "
                "and each "
                "worker needs its own. Lower it, or set compute.workers=auto."
            )
        return compute.workers
    if device != "cpu":
        return max(1, gpus)

    is_short = total_tokens * workload.size.layer_weights < MIN_WORK_FOR_WORKERS
    if is_short or "OMP_NUM_THREADS" in os.environ:
        return 1
    cores = machine.usable_cores()
    one_per_socket = min(machine.sockets(), cores // 4)
    useful = max(cores // MAX_THREADS, one_per_socket)
    model_bytes = MemoryEstimate(workload, "cpu", "fp32", "native", shards=1).model()
    copies_in_half_the_memory = int(machine.usable_memory() / 2 // model_bytes)
    return max(1, min(useful, copies_in_half_the_memory, step_examples // 2))


def idle_gpus(workload: Workload, gpus: int) -> str | None:
    """Returns a warning, if a step has too few examples to give each GPU one."""
    examples = workload.step_examples
    if not 0 < examples < gpus:
        return None
    return (
        f"A step has at most {plural(examples, 'example')} for {gpus} GPUs, "
        f"so {gpus - examples} would idle. "
        f"Set train.batch_size to {gpus} or more, or ask for fewer GPUs."
    )


def block_length(longest: int) -> int:
    """Returns the length of XLA's rows: the longest example's, rounded up to a TPU's tile."""
    return BLOCK * math.ceil(longest / BLOCK)


def _choose_precision(
    compute: Compute, hardware: Hardware, reusable: dict[str, Any] | None
) -> _Choice[str]:
    choice = _Choice(hardware.precision, hardware.reasons["precision"])
    if hardware.precision == "fp16" and compute.engine_asked == "deepspeed":
        choice = _Choice("fp32", "the card has no bf16, and DeepSpeed no fp16")
    in_file = zero.precision(compute)
    if in_file == "fp32" or (in_file == "bf16" and hardware.has_bf16):
        choice = _Choice(in_file, "the DeepSpeed file's bf16.enabled")
    if compute.precision != "auto":
        return _Choice(compute.precision, "compute.precision")
    if reusable:
        return replace(choice, value=reusable["precision"])
    return choice


def _choose_engine(
    compute: Compute, workload: Workload, hardware: Hardware, precision: str, workers: int
) -> _Choice[str]:
    if hardware.device == "xla":
        return _Choice("xla", "it shards over all chips")
    if compute.engine_asked != "auto":  # a `deepspeed` section asks for its engine too
        return _Choice(compute.engine_asked, "compute.deepspeed")
    if workers == 1:
        return _Choice("native", "there is one worker")
    if workload.quantized:
        return _Choice("native", "4-bit weights are not sharded")
    unsharded = MemoryEstimate(workload, hardware.device, precision, "native", shards=1).model()
    reason = f"a whole copy takes {unsharded / GIB:.1f} GiB"
    # Sharding doesn't reduce the memory that the libraries take.
    if unsharded - LIBRARIES[hardware.device] > SHARD_BEYOND * hardware.capacity:
        return _Choice("fsdp2", reason)
    return _Choice("native", reason)


def _choose_backends(hardware: Hardware, reusable: dict[str, Any] | None) -> matmul.Backends:
    """Choose the matmul backends. A resumed run keeps its own unless its thread count changes.

    Backends round differently, so changing them would change the run's numbers.
    """
    if reusable and reusable["threads"] == hardware.threads:
        return matmul.Backends(**reusable["back_ends"])
    return hardware.backends


def _fastest_tokens(
    compute: Compute,
    workload: Workload,
    hardware: Hardware,
    engine: str,
    reusable: dict[str, Any] | None,
) -> int:
    """Returns the tokens that a micro-batch would hold if memory were no limit."""
    if compute.micro_batch_tokens != "auto":
        return int(compute.micro_batch_tokens)
    if reusable:
        return reusable["micro_batch_tokens"]
    if engine == "xla":  # XLA computes the whole fixed shape, however much of it is padding.
        return min(hardware.tokens, math.ceil(1.1 * workload.step_tokens / hardware.chips))
    return hardware.tokens


def _candidates(
    compute: Compute, fastest: int, longest: int, reusable: dict[str, Any] | None
) -> Iterator[_MicroBatch]:
    """Yield the micro-batch sizes and checkpointing settings to try, the fastest first."""
    sizes = [max(fastest, 1)]
    if compute.micro_batch_tokens == "auto":
        smallest = max(min(fastest, longest), 1)  # an example can't be split
        sizes += [max(fastest // 2**halvings, smallest) for halvings in range(1, MAX_HALVINGS + 1)]

    if compute.recompute != "auto":
        recompute = bool(compute.recompute)
    elif reusable:
        recompute = reusable["recompute"]
    else:
        for tokens in sizes[: 1 + HALVINGS_BEFORE_CHECKPOINTING]:
            yield _MicroBatch(tokens, recompute=False)
        recompute = True
    for tokens in sizes:
        yield _MicroBatch(tokens, recompute)


def _set_by_job(compute: Compute) -> dict[str, str]:
    """Map each compute setting that the job sets itself to its key, as the plan's reason for it."""
    keys = ("device", "precision", "engine", "micro_batch_tokens", "recompute")
    return {key: f"compute.{key}" for key in keys if getattr(compute, key) != "auto"}


def _announce_changes(earlier: dict[str, Any], compute_plan: ComputePlan) -> None:
    for key, value in compute_plan.recorded().items():
        if key in ("back_ends", "kept_tokens") or key not in earlier:
            continue
        if earlier[key] != value:
            say(f"The run's {key} changes from {earlier[key]} to {value}.")
