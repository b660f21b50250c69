"""Describes a worker's device: one on this machine, or one given by a name such as H100:8."""

import os
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import NamedTuple

import torch

from tunewell.console import warn
from tunewell.errors import Refused, nearest, quoted, require_extra
from tunewell.hardware import gpus, machine, mps
from tunewell.hardware.cpu import heap, matmul
from tunewell.hardware.memory import GIB
from tunewell.job.schema import Compute, Slurm
from tunewell.job.slurm_gpus import gpus_of

MIN_BF16_SPEEDUP = 1.5  # the speed-up that pays for converting weights and for the rounding
# This is each GPU's memory in GiB. A card that comes in several sizes has its largest.
GPUS = {
    "T4": 15, "V100": 32, "A10": 22, "A10G": 22, "L4": 22, "A30": 24, "A40": 45, "L40": 45,
    "L40S": 45, "A100": 80, "H100": 79, "H200": 140, "B200": 179, "RTX-A5000": 24, "RTX-A6000": 48,
    "RTX-3090": 24, "RTX-4090": 24, "RTX-5090": 32,
}  # fmt: skip
WITHOUT_BF16 = ("T4", "V100")
# GiB for each device. A 7x chip has two devices.
TPUS = {"v3": 16, "v4": 32, "v5e": 16, "v5p": 95, "v6e": 32, "7x": 96}
TPUS_PER_HOST = {"v4": 4, "v5p": 4}  # where it is not 8
_NAME = re.compile(r"(?P<kind>.+?)(?:[-_ ](?P<gib>\d+) ?GI?B?)?(?::(?P<count>[1-9]\d{0,3}))?")


@dataclass(frozen=True)
class Hardware:
    """One worker's device, and the settings at which it is fastest."""

    device: str
    name: str
    capacity: int  # bytes, for this worker or for each of XLA's chips
    free: int
    precision: str  # the precision in which the device is fastest
    tokens: int  # the smallest micro-batch that runs at full speed
    reasons: dict[str, str]  # why the device, precision and micro-batch size were chosen
    chips: int = 1  # Under XLA, one process drives this many chips.
    threads: int = 1
    backends: matmul.Backends = field(default_factory=matmul.Backends)

    @property
    def has_bf16(self) -> bool:
        return self.device != "cuda" or self.precision == "bf16"

    @property
    def max_chips(self) -> int:
        """The most chips that one host has of this kind of TPU."""
        return TPUS_PER_HOST.get(self.name.removeprefix("TPU "), 8)


class Node(NamedTuple):
    """A machine described by a name such as H100:8: one worker's device, and the worker count."""

    hardware: Hardware
    workers: int


def device_of(compute: Compute) -> str:
    """Returns the job's device: "cpu", "cuda", "mps" or "xla". Refuses one that isn't here.

    It starts no device, so that a launcher takes none from its workers.
    """
    if "xla" in (compute.device, compute.engine):
        if compute.device not in ("auto", "xla") or compute.engine_asked not in ("auto", "xla"):
            raise Refused("The xla device and the xla engine go together. Set the other to auto.")
        require_extra("xla", "The xla engine", "torch_xla")
        return "xla"

    has_cuda = torch.cuda.is_available()
    has_mps = torch.backends.mps.is_available()
    if compute.device == "cuda" and not has_cuda:
        raise _no_gpu("cuda", "a CUDA build of torch")
    if compute.device == "mps" and not has_mps:
        raise _no_gpu("mps", "torch for Apple silicon")
    one_worker = compute.workers in ("auto", 1) and compute.engine_asked in ("auto", "native")
    if compute.device == "mps" and not one_worker:
        raise Refused("MPS has one worker and no sharding. Set compute.workers and engine to auto.")
    if compute.device != "auto":
        return compute.device

    if one_worker and compute.engine == "auto" and machine.tpu() and find_spec("torch_xla"):
        return "xla"
    if has_cuda:
        return "cuda"
    if has_mps and one_worker and mps.can_clear_graphs():
        return "mps"
    return "cpu"


def _no_gpu(device: str, build: str) -> Refused:
    return Refused(
        f"compute.device is {device}, but torch {torch.__version__} sees no GPU. "
        f"Install {build}, or set compute.device=cpu."
    )


def require_granted_gpu(compute: Compute) -> None:
    """Refuse to fall back on the CPU if the job was granted a GPU that torch can't see.

    A job that asks for the CPU is not refused.
    """
    if compute.device == "auto" and device_of(compute) == "cpu":
        gpus.require_none_unseen()


def pin(compute: Compute, worker: int, workers: int) -> None:
    """Pin a CPU worker to cores of its own. A GPU's worker is left free, for NCCL's threads."""
    if compute.device == "cpu" or not torch.cuda.is_available():
        machine.pin(worker, workers)


def claim(compute: Compute, worker: int = 0, workers: int = 1) -> None:
    """Sets this process up as one of a node's workers: its threads, its GPU and its allocator."""
    torch.set_num_threads(machine.usable_cores(workers))
    device = device_of(compute)
    if device == "cpu":
        heap.bound_kernel_caches()
        heap.keep_freed_memory()
    elif device == "cuda" and workers > 1:
        torch.cuda.set_device(worker % torch.cuda.device_count())


def here(compute: Compute, workers: int = 1) -> Hardware:
    """Describes this process's device, and measures its speed. Call `claim` first.

    Args:
        compute: The job's `compute` section.
        workers: How many workers share this node's memory.
    """
    device = device_of(compute)
    if device == "cuda":
        return _cuda()
    capacity = machine.usable_memory() // workers
    if device == "mps":
        return _mps(capacity)
    free = machine.worker_memory(workers)
    if device == "xla":
        return _xla(capacity, free)
    return _cpu(compute, capacity, free)


def _cpu(compute: Compute, capacity: int, free: int) -> Hardware:
    threads = torch.get_num_threads()
    measurement = matmul.measured()
    speedup = measurement.bf16_speedup
    if compute.precision == "bf16" and speedup < 1:
        warn(
            f"bf16 runs at {speedup:.0%} of fp32's speed on this CPU. "
            "compute.precision=auto would be faster."
        )
    reasons = {
        "device": _why_no_accelerator(),
        "cores": "OMP_NUM_THREADS" if os.environ.get("OMP_NUM_THREADS") else "all that it may use",
        "precision": f"bf16 measures {speedup:.2g} times fp32's speed here",
        "micro_batch_tokens": "larger ones measure no faster here",
    }
    return Hardware(
        device="cpu",
        name="this CPU",
        capacity=capacity,
        free=free,
        precision="bf16" if speedup >= MIN_BF16_SPEEDUP else "fp32",
        tokens=max(measurement.rows, 1024 * (threads // 8)),
        reasons=reasons,
        threads=threads,
        backends=measurement.backends,
    )


def _why_no_accelerator() -> str:
    if torch.backends.mps.is_available() and not mps.can_clear_graphs():
        return "Apple's GPU leaks memory before torch 2.13"
    if machine.tpu():
        return "a TPU is there, but not torch-xla"
    return "torch sees no GPU"


def _mps(capacity: int) -> Hardware:
    if not mps.can_clear_graphs():
        warn("Before torch 2.13, MPS takes more memory with every new shape. Upgrade torch.")
    free = min(capacity, torch.mps.recommended_max_memory())
    reasons = {
        "device": "Apple's GPU is there",
        "precision": "MPS gains little from bf16, and lacks it before macOS 14",
        "micro_batch_tokens": "enough to keep Apple's GPU busy",
    }
    return Hardware("mps", "Apple's GPU", capacity, free, "fp32", tokens=2048, reasons=reasons)


def _xla(capacity: int, free: int) -> Hardware:
    from tunewell.hardware import spmd

    chips = int(spmd.mesh().size())
    kind = machine.tpu()
    if kind:
        return _tpu(kind, chips)
    # XLA's CPU backend, whose devices share this machine's memory.
    reasons = dict.fromkeys(("device", "precision", "micro_batch_tokens"), "XLA has no TPU here")
    return Hardware(
        "xla",
        "XLA",
        capacity // chips,
        free // chips,
        "fp32",
        tokens=512,
        reasons=reasons,
        chips=chips,
    )


def _cuda() -> Hardware:
    free, capacity = torch.cuda.mem_get_info()
    name = torch.cuda.get_device_name()
    generation = torch.cuda.get_device_capability()[0]
    if generation >= 8:  # Ampere and later
        precision = "bf16"
    elif generation == 7:  # Volta and Turing
        precision = "fp16"
    else:
        precision = "fp32"
    tokens = matmul.full_speed_rows("cuda", matmul.DTYPES[precision], 8192, 32768)
    reasons = {
        "device": f"torch sees {name}",
        "precision": "the fastest that this card has",
        "micro_batch_tokens": "larger ones measure no faster here",
    }
    free += torch.cuda.memory_reserved()
    return Hardware("cuda", name, capacity, free, precision, tokens, reasons)


def _tpu(kind: str, chips: int) -> Hardware:
    memory = TPUS.get(kind, 16) * GIB
    reasons = _assumed_reasons(f"a TPU {kind}")
    return Hardware(
        "xla", f"TPU {kind}", memory, memory, "bf16", tokens=4096, reasons=reasons, chips=chips
    )


def _assumed_reasons(name: str) -> dict[str, str]:
    """Return the explanations that `plan` shows for a device whose speed is not measured."""
    return {
        "device": name,
        "precision": "the fastest that it has",
        "micro_batch_tokens": "assumed to keep it busy",
    }


def named(written: str) -> Node:
    """Describes a node from a name such as H100:8, A100-40GB:4 or v5e:8.

    Example:
        hardware, workers = named("H100:8")
    """
    match = _NAME.fullmatch(written.strip().upper())
    parts = match.groupdict() if match else {}
    kind = _usual_spelling(parts.get("kind", ""))
    gib = parts.get("gib")
    count = int(parts.get("count") or 1)
    if kind.lower() in TPUS:
        tpu = _tpu(kind.lower(), count)
        if count > tpu.max_chips:
            raise Refused(
                f"{quoted(written)} is a slice of several hosts, and tunewell drives one. "
                f"Give at most {kind.lower()}:{tpu.max_chips}."
            )
        return Node(tpu, workers=1)
    if kind not in GPUS and not gib:
        raise Refused(
            f"{quoted(written)} is not known hardware.{nearest(kind, GPUS)} Give one of "
            f"{', '.join([*GPUS, *TPUS])} with a number, as in H100:8; "
            "or a size, as in MI300-192G:8."
        )
    memory = int(gib or GPUS[kind]) * GIB
    precision = "fp16" if kind in WITHOUT_BF16 else "bf16"
    reasons = _assumed_reasons(kind)
    gpu = Hardware("cuda", kind, memory, memory, precision, tokens=8192, reasons=reasons)
    return Node(gpu, workers=count)


def _usual_spelling(kind: str) -> str:
    """Turns NVIDIA_A100 into A100, and A6000 into RTX-A6000."""
    kind = re.sub(r"[_ ]", "-", kind)
    kind = re.sub(r"^(GPU:)?(NVIDIA-|TESLA-|TPU-?)*", "", kind)
    return re.sub(r"^(RTX)?-?(A[56]000|\d090)$", r"RTX-\2", kind)


def granted(slurm: Slurm, compute: Compute) -> Node | None:
    """Describe the node that a job asks Slurm for, or return None if its GPU type is unknown."""
    if compute.device not in ("auto", "cuda"):
        return None
    gpus = gpus_of(slurm)
    try:
        node = named(str(gpus))
    except Refused:
        return None
    if isinstance(compute.workers, int):
        return Node(node.hardware, compute.workers)
    return node
