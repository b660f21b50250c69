"""Linear layers for generation on a CPU, where each matmul has only one row per sequence.

torch then spends much of its time laying the weight out anew. oneDNN can keep a laid-out copy.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunewell.hardware import machine
from tunewell.hardware.cpu.matmul import SMALLEST_SIDE, Backends

MAX_ROWS = 256  # With more rows, the cost of laying out the weight no longer shows.
SHARE_OF_MEMORY = 0.25  # The copies may take this share of the free memory.


def keep_laid_out(model: Any, backends: Backends) -> None:
    """Speed up CPU decoding by keeping a copy of large linear weights in oneDNN's layout.

    The model's weights must never change afterwards. Nothing is done if the copies would take too
    much memory.
    """
    dtypes = _dtypes_for_onednn(backends)
    layers = [
        module
        for module in model.modules()
        if type(module) is nn.Linear
        and module.weight.dtype in dtypes
        and min(module.weight.shape) >= SMALLEST_SIDE
    ]
    if sum(layer.weight.nbytes for layer in layers) > SHARE_OF_MEMORY * machine.free_memory():
        return
    for layer in layers:
        laid_out = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), None)
        layer.forward = partial(_multiply, layer.weight, laid_out, layer.bias)  # type: ignore[method-assign]


def _dtypes_for_onednn(backends: Backends) -> set[torch.dtype]:
    dtypes = set()
    if backends.vocabulary == "onednn":  # that product, too, has few rows
        dtypes.add(torch.float32)
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        dtypes.add(torch.bfloat16)
    return dtypes


def _multiply(weight: Tensor, laid_out: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if not 0 < x.numel() <= MAX_ROWS * x.shape[-1]:
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, laid_out, bias, "none", [], "")
