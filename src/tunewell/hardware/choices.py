"""Resolves each `auto` of the job's `compute` section. A resumed run reuses what was chosen."""

import os
from dataclasses import asdict, dataclass
from typing import Any

import torch

from tunewell.errors import Refused
from tunewell.hardware import machine, products
from tunewell.job.schema import Compute
from tunewell.progress import say, warn

BF16_WORTH = 1.5  # the speed-up that pays for converting weights and for the rounding
SHARD_BEYOND = 0.7  # of a worker's memory, for weights, gradients and optimizer state
MOST_THREADS = 16  # beyond which one process gains little from more
WORTH_WORKERS = 10**14  # tokens times weights; a shorter run would not repay their start
ACTIVATION_WIDTHS = 24  # values that a layer keeps for each token, in hidden sizes


@dataclass(frozen=True)
class Size:
    weights: int
    layer_weights: int  # without the embedding tables and the head
    hidden: int
    layers: int


@dataclass(frozen=True)
class Choices:
    device: str
    threads: int
    precision: str
    micro_batch_tokens: int
    recompute: bool
    back_ends: products.BackEnds
    kept_tokens: int = 0  # whose activations a coupled task may hold, and so need not replay
    workers: int = 1  # on all nodes together
    engine: str = "native"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def __str__(self) -> str:
        where = (
            f"cpu with {self.threads} thread{'s' * (self.threads > 1)}"
            if self.device == "cpu"
            else self.device
        )
        recomputing = ", recomputing activations" if self.recompute else ""
        if self.workers > 1 or self.engine != "native":
            where = f"{self.workers} x {where} ({self.engine})"
        return f"{where}, {self.precision}, {self.micro_batch_tokens:,} tokens a pass{recomputing}"


def device_of(compute: Compute) -> str:
    if compute.device == "cuda" and not torch.cuda.is_available():
        raise Refused(
            f"compute.device is cuda, but torch {torch.__version__} sees no GPU. "
            "Install a CUDA build of torch, or set compute.device=cpu."
        )
    return "cuda" if compute.device != "cpu" and torch.cuda.is_available() else "cpu"


def count_workers(compute: Compute, size: Size, every_weight: bool, step: int, tokens: int) -> int:
    """On this node. `step` counts one step's examples, and `tokens` those of the whole run."""
    gpus = torch.cuda.device_count() if device_of(compute) == "cuda" else 0
    if isinstance(compute.workers, int):
        if 0 < gpus < compute.workers:
            raise Refused(
                f"compute.workers is {compute.workers}, but torch sees {gpus} GPUs, and each "
                "worker needs its own. Lower it, or set compute.workers=auto."
            )
        return compute.workers
    if gpus or "OMP_NUM_THREADS" in os.environ or tokens * size.layer_weights < WORTH_WORKERS:
        return gpus or 1
    cores = machine.usable_cores()
    wanted = max(cores // MOST_THREADS, min(machine.sockets(), cores // 4))
    copies = machine.usable_memory() // 2 // _fixed_bytes(size, every_weight, 4)
    return max(1, min(wanted, copies, step // 2))


def claim(compute: Compute, worker: int = 0, workers: int = 1) -> None:
    """Sets this process up as one of a node's workers: its threads, its GPU and its allocator."""
    torch.set_num_threads(machine.usable_cores(workers))
    if device_of(compute) == "cpu":
        machine.keep_freed_memory()
    elif workers > 1:
        torch.cuda.set_device(worker % torch.cuda.device_count())


def _fixed_bytes(size: Size, every_weight: bool, width: int) -> int:
    return size.weights * (16 if every_weight else width)


def choose(
    compute: Compute,
    size: Size,
    longest: int,
    every_weight: bool,
    earlier: dict[str, Any] | None = None,
    workers: int = 1,
    on_this_node: int = 1,
) -> Choices:
    """For a process that has made its `claim`."""
    device, threads = device_of(compute), torch.get_num_threads()
    if device == "cpu":
        measurement = products.measured()
        back_ends, fast_bf16 = measurement.back_ends, measurement.bf16_speedup >= BF16_WORTH
        memory, tokens = machine.usable_memory() // on_this_node, 1024 * max(1, threads // 8)
        if compute.precision == "bf16" and measurement.bf16_speedup < 1:
            warn(
                f"bf16 runs at {measurement.bf16_speedup:.0%} of fp32's speed on this CPU. "
                "compute.precision=auto would be faster."
            )
    else:
        back_ends, fast_bf16 = products.BackEnds(), torch.cuda.get_device_capability()[0] >= 8
        memory, tokens = torch.cuda.mem_get_info()[0], 8192
    automatic: dict[str, Any] = {
        "precision": "bf16" if fast_bf16 else "fp32",
        "micro_batch_tokens": tokens,
        "recompute": None,
    }
    if earlier and earlier["device"] == device:
        automatic = {key: earlier[key] for key in automatic}
        if earlier["threads"] == threads:
            back_ends = products.BackEnds(**earlier["back_ends"])
    settled = {
        k: v if getattr(compute, k) == "auto" else getattr(compute, k) for k, v in automatic.items()
    }
    width = 2 if settled["precision"] == "bf16" else 4
    fixed, engine = _fixed_bytes(size, every_weight, width), compute.engine_asked
    if engine == "auto":
        engine = "fsdp2" if workers > 1 and fixed > SHARD_BEYOND * memory else "native"
    fixed //= 1 if engine == "native" else workers
    per_token = ACTIVATION_WIDTHS * size.hidden * size.layers * width
    if settled["recompute"] is None:
        tokens = max(longest, settled["micro_batch_tokens"])
        settled["recompute"] = fixed + per_token * tokens > 0.8 * memory
    # Whoever sets the micro-batch means to bound the memory.
    kept = max(0, memory - fixed) // 4 // per_token if compute.micro_batch_tokens == "auto" else 0
    choices = Choices(
        device=device,
        threads=threads,
        back_ends=back_ends,
        kept_tokens=kept,
        workers=workers,
        engine=engine,
        **settled,
    )
    for key, value in asdict(choices).items():
        if earlier and earlier.get(key, value) != value and key not in ("back_ends", "kept_tokens"):
            say(f"The run's {key} changes from {earlier[key]} to {value}.")
    return choices
