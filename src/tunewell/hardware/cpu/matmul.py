"""Chooses the faster backend for each matmul of a linear layer, by measuring this CPU.

Whether torch's BLAS or oneDNN wins depends on the CPU and on the operands' layout, by up to a
factor of two. bf16 may be several times faster than fp32, or several times slower.
"""

import contextlib
import json
import resource
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from tunewell.files import cache_folder, read_json, write_json
from tunewell.hardware import machine

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WORTH_DOUBLING = 1.2  # a smaller gain in speed is not worth twice the activations
ONEDNN_MARGIN = 0.93  # a smaller lead is within the noise of a short measurement
SMALLEST_SIDE = 16  # With a shorter side, setting oneDNN up costs more than the matmul.
# Below this many multiplications BLAS is faster, and needs no new kernel for each shape.
SMALLEST_PRODUCT = 4_000_000
BUSY_PREEMPTIONS = 50  # per second and thread: about 20 on an idle CPU, and over 100 if shared
SECONDS_KEPT_IF_BUSY = 600


@dataclass(frozen=True)
class Backends:
    """The library for each fp32 matmul on a CPU: "blas" or "onednn"."""

    forward: str = "blas"
    input_gradient: str = "blas"
    weight_gradient: str = "blas"
    vocabulary: str = "blas"


@dataclass(frozen=True)
class Measurement:
    """What is fastest on this CPU. The cache stores these fields by name."""

    backends: Backends
    bf16_speedup: float
    rows: int = 1024  # the fewest rows with which a matmul runs at full speed


def multiply(backend: str, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ w.T + bias` with a backend. x is [rows, inputs], and w is [outputs, inputs]."""
    if backend == "onednn" and x.dtype == torch.float32 and _is_worth_onednn(x, w):
        return torch.ops.mkldnn._linear_pointwise(x, w, bias, "none", [], "")
    return F.linear(x, w, bias)


def _is_worth_onednn(x: Tensor, w: Tensor) -> bool:
    """Return whether `x @ w.T` is large enough to repay the cost of setting oneDNN up."""
    return min(*x.shape, len(w)) >= SMALLEST_SIDE and x.numel() * len(w) >= SMALLEST_PRODUCT


def measured() -> Measurement:
    """Return this CPU's measurement, which is cached for each thread count and torch version.

    Measuring takes about a second. On a busy CPU the slower backend can win, so such a result is
    kept for only ten minutes.
    """
    threads = torch.get_num_threads()
    signature = json.dumps([machine.processor(), threads, torch.__version__])
    file = cache_folder() / "machines" / f"{xxhash.xxh3_64_hexdigest(signature.encode())}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = read_json(file)
        if not stored["was_busy"] or time.time() - file.stat().st_mtime < SECONDS_KEPT_IF_BUSY:
            backends = Backends(**stored["backends"])
            return Measurement(backends, stored["bf16_speedup"], stored["rows"])

    started = time.perf_counter()
    preemptions = _preemptions()
    measurement = _measure()
    rate = (_preemptions() - preemptions) / threads / (time.perf_counter() - started)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, asdict(measurement) | {"was_busy": rate > BUSY_PREEMPTIONS})
    return measurement


def _preemptions() -> int:
    """Count how often this process's threads have had to give their core to another process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _measure() -> Measurement:
    """Time both backends on matmuls of typical sizes, and time bf16 against fp32."""
    tokens = 512
    inputs = 768
    outputs = 1536
    x = torch.ones(tokens, inputs)
    w = torch.ones(outputs, inputs)
    grad = torch.ones(tokens, outputs)
    operands = {
        "forward": (x, w),
        "input_gradient": (grad, w.t()),
        "weight_gradient": (grad.t(), x.t()),
        "vocabulary": (x[:128], torch.ones(16384, inputs)),
    }
    chosen = {}
    seconds = {}
    for name, (left, right) in operands.items():
        candidates = ["blas", "onednn"] if _onednn_works(left, right) else ["blas"]
        times = _best_times([partial(multiply, backend, left, right) for backend in candidates])
        chosen[name] = "onednn" if times[-1] < ONEDNN_MARGIN * times[0] else "blas"
        seconds[name] = min(times)
    (bf16_seconds,) = _best_times([partial(F.linear, x.bfloat16(), w.bfloat16())])
    rows = full_speed_rows("cpu", torch.float32, 1024, 8192)
    return Measurement(Backends(**chosen), round(seconds["forward"] / bf16_seconds, 2), rows)


def full_speed_rows(device: str, dtype: torch.dtype, min_rows: int, max_rows: int) -> int:
    """Find how many rows a matmul needs to run at full speed on a device.

    Starting from `min_rows`, the rows are doubled for as long as each row gets clearly faster.
    """
    side = 512 if device == "cpu" else 2048
    w = torch.ones(2 * side, side, dtype=dtype, device=device)

    def multiply_and_wait(x: Tensor) -> None:
        F.linear(x, w)[0, 0].item()

    rows = min_rows
    while rows < max_rows:
        inputs = [w.new_ones(count, side) for count in (rows, 2 * rows)]
        single, double = _best_times([partial(multiply_and_wait, x) for x in inputs])
        if 2 * single < WORTH_DOUBLING * double:
            break
        rows *= 2
    return rows


def _onednn_works(left: Tensor, right: Tensor) -> bool:
    """Return whether oneDNN multiplies these two matrices of ones correctly in this build."""
    try:  # the operator is private, and some builds lack it
        return bool(multiply("onednn", left, right)[-1, -1] == left.shape[1])
    except (AttributeError, RuntimeError):
        return False


def _best_times(calls: list[Callable[[], object]]) -> list[float]:
    """Return each call's best time in seconds. The calls take turns, so noise hits them all."""
    best = [float("inf")] * len(calls)
    deadline = time.perf_counter() + 0.25
    for repeat in range(12):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - start)
        if repeat and time.perf_counter() > deadline:
            break
    return best
