"""Resolves each `auto` of the job's `compute` section. A resumed run reuses what was chosen."""

import math
import os
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from tunewell.console import say
from tunewell.errors import Refused
from tunewell.hardware import machine, matmul
from tunewell.hardware.devices import Hardware, device_of
from tunewell.hardware.memory import GIB, LIBRARIES, MemoryEstimate, Workload
from tunewell.job import zero
from tunewell.job.schema import Compute

SHARD_BEYOND = 0.7  # of a worker's memory, for weights, gradients and optimizer state
FILL = 0.9  # of the free memory, for all that is calculated
MAX_THREADS = 16  # beyond which one process gains little from more
WORTH_WORKERS = 10**14  # tokens times weights; a shorter run would not repay their start
BLOCK = 128  # a TPU's tile, to which XLA's rows are rounded


@dataclass(frozen=True)
class ComputePlan:
    device: str
    threads: int
    precision: str
    micro_batch_tokens: int
    recompute: bool
    back_ends: matmul.Backends
    kept_tokens: int = 0  # whose activations a coupled task may hold, and so need not replay
    workers: int = 1  # on all nodes together
    engine: str = "native"
    chips: int = 1
    reasons: dict[str, str] = field(default_factory=dict, compare=False)
    replicas: int = 1  # under FSDP2: nodes that each shard a copy of their own

    @property
    def dtype(self) -> torch.dtype:
        return matmul.DTYPES[self.precision]

    def recorded(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "reasons"}

    def memory_estimate(self, workload: Workload) -> MemoryEstimate:
        shares = self.workers * self.chips // self.replicas
        return MemoryEstimate(
            workload, self.device, self.precision, self.engine, shares, self.replicas
        )

    def shrunk(self, longest: int) -> "ComputePlan | None":
        """The next that needs less memory for a step with that longest example, if any."""
        if self.micro_batch_tokens > longest:
            tokens = max(longest, self.micro_batch_tokens // 2)
            return replace(self, micro_batch_tokens=tokens, kept_tokens=0)
        return None if self.recompute else replace(self, recompute=True, kept_tokens=0)

    def __str__(self) -> str:
        threads = f" with {self.threads} thread{'s' * (self.threads > 1)}" * (self.device == "cpu")
        where = self.device + threads
        if self.workers > 1 or self.engine != "native":
            engine = f"{self.engine} within each node" if self.replicas > 1 else self.engine
            where = f"{self.workers * self.chips} x {where} ({engine})"
        recomputing = ", recomputing activations" if self.recompute else ""
        return f"{where}, {self.precision}, {self.micro_batch_tokens:,} tokens a pass{recomputing}"


def count_workers(compute: Compute, workload: Workload, step: int, tokens: int) -> int:
    """On this node. `step` counts one step's examples, and `tokens` those of the whole run."""
    device = device_of(compute)
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if isinstance(compute.workers, int):
        if 0 < gpus < compute.workers:
            raise Refused(
                f"compute.workers is {compute.workers}, but torch sees {gpus} GPUs, and each "
                "worker needs its own. Lower it, or set compute.workers=auto."
            )
        return compute.workers
    short = tokens * workload.size.layer_weights < WORTH_WORKERS
    if device != "cpu" or "OMP_NUM_THREADS" in os.environ or short:
        return gpus or 1
    cores = machine.usable_cores()
    wanted = max(cores // MAX_THREADS, min(machine.sockets(), cores // 4))
    copies = (
        machine.usable_memory() / 2 // MemoryEstimate(workload, "cpu", "fp32", "native", 1).model()
    )
    return max(1, min(wanted, int(copies), step // 2))


def choose(
    compute: Compute,
    workload: Workload,
    hardware: Hardware,
    earlier: dict[str, Any] | None = None,
    workers: int = 1,
    nodes: int = 1,
) -> ComputePlan:
    """`nodes`: among which the `workers` are divided evenly."""
    reasons, back_ends = dict(hardware.reasons), hardware.backends
    precision, tokens, recompute = hardware.precision, hardware.tokens, None
    if precision == "fp16" and compute.engine_asked == "deepspeed":
        precision, reasons["precision"] = "fp32", "the card has no bf16, and DeepSpeed no fp16"
    if (in_file := zero.precision(compute)) and (in_file == "fp32" or hardware.has_bf16):
        precision, reasons["precision"] = in_file, "the DeepSpeed file's bf16.enabled"
    if reused := bool(earlier and earlier["device"] == hardware.device):
        assert earlier
        precision, tokens = earlier["precision"], earlier["micro_batch_tokens"]
        recompute = earlier["recompute"]
        if earlier["threads"] == hardware.threads:
            back_ends = matmul.Backends(**earlier["back_ends"])
    precision = precision if compute.precision == "auto" else compute.precision
    recompute = recompute if compute.recompute == "auto" else bool(compute.recompute)

    engine, reasons["engine"] = _engine(compute, workload, hardware, precision, workers)
    memory_estimate = MemoryEstimate(
        workload, hardware.device, precision, engine, workers * hardware.chips
    )
    if engine == "xla" and not reused:  # a block is computed whole, however little it holds
        tokens = min(tokens, math.ceil(1.1 * workload.step_tokens / hardware.chips))
    automatic = compute.micro_batch_tokens == "auto"
    fastest = tokens if automatic else int(compute.micro_batch_tokens)
    room = FILL * hardware.free
    # Recomputing costs a third more work, and a pass of a quarter of the size less than that.
    candidates = [
        (max(fastest >> halvings, min(fastest, workload.longest), 1), again)
        for again in ((False, True) if recompute is None else (recompute,))
        for halvings in range(1 if not automatic else 3 if recompute is None and not again else 9)
    ]
    tokens, recompute = next(
        (c for c in candidates if memory_estimate.peak(*c) <= room), candidates[-1]
    )
    replicas = 1
    if engine == "fsdp2" and 1 < nodes < workers:  # links within a node are far faster
        by_node = replace(memory_estimate, shares=workers // nodes, replicas=nodes)
        if by_node.peak(tokens, recompute) <= room:
            memory_estimate, replicas = by_node, nodes
    if tokens < fastest:
        reasons["micro_batch_tokens"] = f"{fastest:,} would not fit in {room / GIB:.1f} GiB"
    reasons["recompute"] = f"the activations {'do not ' * recompute}fit in {room / GIB:.1f} GiB"
    for key in ("device", "precision", "engine", "micro_batch_tokens", "recompute"):
        if getattr(compute, key) != "auto":
            reasons[key] = f"compute.{key}"
    if replicas > 1:
        reasons["engine"] += "; each node shards a copy of its own"

    # Whoever sets the micro-batch means to bound the memory.
    spare = min(
        (hardware.capacity - memory_estimate.model()) / 4,
        room - memory_estimate.peak(tokens, recompute),
    )
    kept = int(max(0, spare) // memory_estimate.per_token(False)) * automatic
    compute_plan = ComputePlan(
        hardware.device, hardware.threads, precision, tokens, recompute, back_ends, kept,
        workers, engine, hardware.chips, reasons, replicas,
    )  # fmt: skip
    for key, value in compute_plan.recorded().items():
        if earlier and earlier.get(key, value) != value and key not in ("back_ends", "kept_tokens"):
            say(f"The run's {key} changes from {earlier[key]} to {value}.")
    return compute_plan


def idle_gpus(workload: Workload, gpus: int) -> str | None:
    """A warning, if a step has too few examples to give each GPU one."""
    examples = workload.step_examples
    if not 0 < examples < gpus:
        return None
    return (
        f"A step has at most {examples} examples for {gpus} GPUs, so {gpus - examples} would idle. "
        f"Set train.batch_size to {gpus} or more, or ask for fewer GPUs."
    )


def _engine(
    compute: Compute, workload: Workload, hardware: Hardware, precision: str, workers: int
) -> tuple[str, str]:
    if hardware.device == "xla":
        return "xla", "it shards over all chips"
    if compute.engine_asked != "auto":
        return compute.engine_asked, "compute.deepspeed"
    if workers == 1 or workload.quantized:
        return "native", "4-bit weights are not sharded" if workers > 1 else "there is one worker"
    whole = MemoryEstimate(workload, hardware.device, precision, "native", 1).model()
    # Sharding saves nothing of the libraries.
    beyond = whole - LIBRARIES[hardware.device] > SHARD_BEYOND * hardware.capacity
    return "fsdp2" if beyond else "native", f"a whole copy takes {whole / GIB:.1f} GiB"


def block_length(longest: int) -> int:
    return BLOCK * math.ceil(longest / BLOCK)
