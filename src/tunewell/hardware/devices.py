"""What one worker computes on: a device of this machine, or one that is only named."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec

import torch

from tunewell.console import warn
from tunewell.errors import Refused, nearest, quoted, require_extra
from tunewell.hardware import gpus, heap, machine, matmul, mps
from tunewell.hardware.memory import GIB
from tunewell.job.schema import Compute, Slurm

BF16_WORTH = 1.5  # the speed-up that pays for converting weights and for the rounding
# GiB on each. Where a card comes in several sizes, the largest.
GPUS = {
    "T4": 15, "V100": 32, "A10": 22, "A10G": 22, "L4": 22, "A30": 24, "A40": 45, "L40": 45,
    "L40S": 45, "A100": 80, "H100": 79, "H200": 140, "B200": 179, "RTX-A5000": 24, "RTX-A6000": 48,
    "RTX-3090": 24, "RTX-4090": 24, "RTX-5090": 32,
}  # fmt: skip
WITHOUT_BF16 = ("T4", "V100")
TPUS = {"v3": 16, "v4": 32, "v5e": 16, "v5p": 95, "v6e": 32, "7x": 96}  # 7x: two to a chip
TPUS_PER_HOST = {"v4": 4, "v5p": 4}  # where it is not 8


@dataclass(frozen=True)
class Hardware:
    device: str
    name: str
    capacity: int  # bytes, for this worker or for each of XLA's chips
    free: int
    precision: str  # the fastest
    tokens: int  # the smallest pass that runs at full speed
    reasons: dict[str, str]  # for the device, the precision and the pass
    chips: int = 1  # that the one process of XLA drives
    threads: int = 1
    backends: matmul.Backends = field(default_factory=matmul.Backends)

    @property
    def has_bf16(self) -> bool:
        return self.device != "cuda" or self.precision == "bf16"

    @property
    def max_chips(self) -> int:
        """Of a TPU's kind, on one host."""
        return TPUS_PER_HOST.get(self.name.removeprefix("TPU "), 8)


def device_of(compute: Compute) -> str:
    """Starts no device, so that a launcher takes none from its workers."""
    asked = compute.device
    if "xla" in (asked, compute.engine):
        if {asked, compute.engine_asked} - {"auto", "xla"}:
            raise Refused("The xla device and the xla engine go together. Set the other to auto.")
        require_extra("xla", "The xla engine", "torch_xla")
        return "xla"
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if asked in present and not present[asked]:
        build = "a CUDA build of torch" if asked == "cuda" else "torch for Apple silicon"
        raise Refused(
            f"compute.device is {asked}, but torch {torch.__version__} sees no GPU. "
            f"Install {build}, or set compute.device=cpu."
        )
    alone = compute.workers in ("auto", 1) and compute.engine_asked in ("auto", "native")
    if asked == "mps" and not alone:
        raise Refused("MPS has one worker and no sharding. Set compute.workers and engine to auto.")
    if asked != "auto":
        return asked
    if alone and compute.engine == "auto" and machine.tpu() and find_spec("torch_xla"):
        return "xla"
    if present["cuda"]:
        return "cuda"
    return "mps" if present["mps"] and alone and mps.can_clear_graphs() else "cpu"


def require_granted_gpu(compute: Compute) -> None:
    """A job that was given a GPU doesn't go on without it, unless it asks for the CPU."""
    if compute.device == "auto" and device_of(compute) == "cpu":
        gpus.require_none_unseen()


def pin(compute: Compute, worker: int, workers: int) -> None:
    """Only a worker that computes on the CPU. A GPU's has NCCL's threads to run beside its own."""
    if compute.device == "cpu" or not torch.cuda.is_available():
        machine.pin(worker, workers)


def claim(compute: Compute, worker: int = 0, workers: int = 1) -> None:
    """Sets this process up as one of a node's workers: its threads, its GPU and its allocator."""
    torch.set_num_threads(machine.usable_cores(workers))
    if (device := device_of(compute)) == "cpu":
        heap.bound_kernel_caches()
        heap.keep_freed_memory()
    elif device == "cuda" and workers > 1:
        torch.cuda.set_device(worker % torch.cuda.device_count())


def here(compute: Compute, workers: int = 1) -> Hardware:
    """For a process that has made its `claim`, as one of this node's `workers`."""
    device = device_of(compute)
    if device == "cuda":
        return _cuda()
    capacity, free = machine.usable_memory() // workers, machine.worker_memory(workers)
    if device == "mps":
        if not mps.can_clear_graphs():
            warn("Before torch 2.13, MPS takes more memory with every new shape. Upgrade torch.")
        most = min(capacity, torch.mps.recommended_max_memory())
        reasons = {
            "device": "Apple's GPU is there",
            "precision": "MPS gains little from less, and lacks bf16 before macOS 14",
            "micro_batch_tokens": "enough to keep Apple's GPU busy",
        }
        return Hardware("mps", "Apple's GPU", capacity, most, "fp32", 2048, reasons)
    if device == "xla":
        from tunewell.hardware import spmd

        chips = int(spmd.mesh().size())
        if kind := machine.tpu():
            return _tpu(kind, chips)
        reasons = dict.fromkeys(
            ("device", "precision", "micro_batch_tokens"), "XLA has no TPU here"
        )
        return Hardware("xla", "XLA", capacity // chips, free // chips, "fp32", 512, reasons, chips)
    threads, found = torch.get_num_threads(), matmul.measured()
    if compute.precision == "bf16" and found.bf16_speedup < 1:
        warn(
            f"bf16 runs at {found.bf16_speedup:.0%} of fp32's speed on this CPU. "
            "compute.precision=auto would be faster."
        )
    idle = "a TPU is there, but not torch-xla" if machine.tpu() else "torch sees no GPU"
    if torch.backends.mps.is_available() and not mps.can_clear_graphs():
        idle = "Apple's GPU leaks memory before torch 2.13"
    reasons = {
        "device": idle,
        "cores": "OMP_NUM_THREADS" if os.environ.get("OMP_NUM_THREADS") else "all that it may use",
        "precision": f"bf16 measures {found.bf16_speedup:.2g} times fp32's speed here",
        "micro_batch_tokens": "larger products measure no faster here",
    }
    precision = "bf16" if found.bf16_speedup >= BF16_WORTH else "fp32"
    tokens = max(found.rows, 1024 * (threads // 8))
    return Hardware(
        "cpu", "this CPU", capacity, free, precision, tokens, reasons, 1, threads, found.backends
    )


def _cuda() -> Hardware:
    (free, capacity), name = torch.cuda.mem_get_info(), torch.cuda.get_device_name()
    generation = torch.cuda.get_device_capability()[0]
    precision = "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    tokens = matmul.full_speed_rows("cuda", matmul.DTYPES[precision], 8192, 32768)
    reasons = {
        "device": f"torch sees {name}",
        "precision": "the fastest that this card has",
        "micro_batch_tokens": "larger products measure no faster here",
    }
    free += torch.cuda.memory_reserved()
    return Hardware("cuda", name, capacity, free, precision, tokens, reasons)


def _tpu(kind: str, chips: int) -> Hardware:
    memory, reasons = TPUS.get(kind, 16) * GIB, _assumed(f"a TPU {kind}")
    return Hardware("xla", f"TPU {kind}", memory, memory, "bf16", 4096, reasons, chips)


def _assumed(name: str) -> dict[str, str]:
    return {
        "device": name,
        "precision": "the fastest that it has",
        "micro_batch_tokens": "assumed to keep it busy",
    }


def named(written: str) -> tuple[Hardware, int]:
    """From H100:8, A100-40GB:4 or v5e:8. Also gives the workers on each node."""
    found = re.fullmatch(
        r"(.+?)(?:[-_ ](\d+) ?GI?B?)?(?::([1-9]\d{0,3}))?", written.strip().upper()
    )
    kind, size, count = found.groups() if found else ("", None, None)
    kind = re.sub(r"^(GPU:)?(NVIDIA-|TESLA-|TPU-?)*", "", re.sub(r"[_ ]", "-", kind))
    kind, count = re.sub(r"^(RTX)?-?(A[56]000|\d090)$", r"RTX-\2", kind), int(count or 1)
    if kind.lower() in TPUS:
        tpu = _tpu(kind.lower(), count)
        if count > tpu.max_chips:
            raise Refused(
                f"{quoted(written)} is a slice of several hosts, and tunewell drives one. "
                f"Give at most {kind.lower()}:{tpu.max_chips}."
            )
        return tpu, 1
    if kind not in GPUS and not size:
        raise Refused(
            f"{quoted(written)} is no known hardware.{nearest(kind, GPUS)} Give one of "
            f"{', '.join([*GPUS, *TPUS])} with a number, as in H100:8; "
            "or a size, as in MI300-192G:8."
        )
    memory = int(size or GPUS[kind]) * GIB
    precision = "fp16" if kind in WITHOUT_BF16 else "bf16"
    return Hardware("cuda", kind, memory, memory, precision, 8192, _assumed(kind)), count


def granted(slurm: Slurm, compute: Compute) -> tuple[Hardware, int] | None:
    """The GPUs that a job asks Slurm for, if it names a type that is known."""
    with suppress(Refused):
        if compute.device in ("auto", "cuda"):
            hardware, count = named(slurm.gpus_per_node or "")
            return hardware, compute.workers if isinstance(compute.workers, int) else count
    return None
