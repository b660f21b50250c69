"""Resolves each `auto` of the job's `compute` section. A resumed run reuses what was chosen."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from tunewell.errors import Refused
from tunewell.hardware import machine, products
from tunewell.job.schema import Compute
from tunewell.progress import say, warn

BF16_WORTH = 1.5  # the speed-up that pays for converting weights and for the rounding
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
        return f"{where}, {self.precision}, {self.micro_batch_tokens:,} tokens a pass{recomputing}"


def choose(
    compute: Compute,
    size: Size,
    longest: int,
    every_weight: bool,
    earlier: dict[str, Any] | None = None,
) -> Choices:
    """Also sets the process up: its threads and its allocator."""
    device = compute.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise Refused(
            f"compute.device is cuda, but torch {torch.__version__} sees no GPU. "
            "Install a CUDA build of torch, or set compute.device=cpu."
        )
    threads = machine.usable_cores()
    torch.set_num_threads(threads)
    if device == "cpu":
        machine.keep_freed_memory()
        measurement = products.measured()
        back_ends, fast_bf16 = measurement.back_ends, measurement.bf16_speedup >= BF16_WORTH
        memory, tokens = machine.usable_memory(), 1024 * max(1, threads // 8)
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
    fixed = size.weights * (16 if every_weight else width)
    per_token = ACTIVATION_WIDTHS * size.hidden * size.layers * width
    if settled["recompute"] is None:
        tokens = max(longest, settled["micro_batch_tokens"])
        settled["recompute"] = fixed + per_token * tokens > 0.8 * memory
    # Whoever sets the micro-batch means to bound the memory.
    kept = max(0, memory - fixed) // 4 // per_token if compute.micro_batch_tokens == "auto" else 0
    choices = Choices(
        device=device, threads=threads, back_ends=back_ends, kept_tokens=kept, **settled
    )
    for key, value in asdict(choices).items():
        if earlier and earlier.get(key, value) != value and key not in ("back_ends", "kept_tokens"):
            say(f"The run's {key} changes from {earlier[key]} to {value}.")
    return choices
