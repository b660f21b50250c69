"""The speed of a workload if only its necessary arithmetic took time, at the best matrix rate."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from tunewell.console import muted
from tunewell.data.examples import segments_of
from tunewell.hardware.cpu.matmul import multiply
from tunewell.job import loading
from tunewell.prepare.examples import prepare
from tunewell.prepare.inputs import open_inputs
from workloads import Workload


def matrix_rate() -> float:
    """Operations a second, in the best of many products of 1,024 x 768 x 3,072."""
    best = float("inf")
    for dtype, backend in (
        (torch.float32, "onednn"),
        (torch.float32, "blas"),
        (torch.bfloat16, ""),
    ):
        x, w = torch.randn(1024, 768, dtype=dtype), torch.randn(3072, 768, dtype=dtype)
        for _ in range(20):
            started = time.perf_counter()
            multiply(backend, x, w)
            best = min(best, time.perf_counter() - started)
    return 2 * 1024 * 768 * 3072 / best


def operations(work: Workload, data: Path) -> float | None:
    """For an average example, forward and backward. None for a task that isn't worked out here."""
    if work.task not in ("classify", "tag", "embed", "sft", "dpo"):
        return None
    with tempfile.TemporaryDirectory() as scratch, muted():
        prepared = prepare(open_inputs(loading.load(None, *work.job(data, Path(scratch)))))
    train, size = prepared.splits["train"], prepared.spec.size
    texts = segments_of(train.take(range(len(train))))
    lengths = np.array([len(text) for text in texts], dtype=float)
    layers = prepared.spec.meta_model.base_model.named_modules()
    weights = sum(
        m.weight.numel() for n, m in layers if type(m) is torch.nn.Linear and "layer" in n
    )
    tokens, squares = lengths.sum(), (lengths**2).sum() * size.hidden
    if work.task in ("sft", "dpo"):  # frozen and causal, with logits only where they are learned
        targets = sum(int(text.fields["loss_mask"].sum()) for text in texts)
        logits = targets * size.vocabulary * size.hidden
        return float(4 * (tokens * weights + logits) + 6 * squares * size.layers) / len(train)
    whole = size.layers - (work.task == "classify")  # whose last layer needs keys and values alone
    weights = weights * whole / size.layers + 2 * size.hidden**2 * (size.layers - whole)
    return float(6 * tokens * weights + 12 * squares * whole) / len(train)
