"""The precision in which each weight is held, and whether a model can compute in a low one."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tunewell.errors import first_line, is_out_of_memory
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.models import quantized
from tunewell.models.batch import Batch
from tunewell.models.network import Network, Objective
from tunewell.models.weights import lazy


def cast(network: Network, dtype: torch.dtype) -> None:
    quantized.compute_in(network, dtype)
    for weight in network.parameters():
        lazy.cast(weight, _held_in(weight, dtype))


def _held_in(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Frozen matrices are held in the compute precision, or each pass would convert them."""
    if not weight.is_floating_point():
        return weight.dtype
    return dtype if weight.ndim > 1 and not weight.requires_grad else torch.float32


def find_fault(
    network: Network, objective: Objective, batch: Batch, compute_plan: ComputePlan
) -> str | None:
    """Why the network can't compute in the chosen precision. Gemma 3, for one, overflows fp16.

    It may be hollow, or lie on another device: only one layer at a time is made ready.
    """
    if compute_plan.precision == "fp32":
        return None
    quantized.compute_in(network, compute_plan.dtype)
    autocast = torch.autocast(batch.device, compute_plan.dtype, cache_enabled=False)
    try:
        with ExitStack() as undo, torch.no_grad(), autocast:
            _lend_by_layer(network, batch.device, compute_plan, undo)
            is_finite = bool(network(objective, batch).isfinite())
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return first_line(error)
    # Whoever asks for fp16 is told by the first step that it overflows.
    asked = (
        compute_plan.precision == "fp16"
        and compute_plan.reasons["precision"] == "compute.precision"
    )
    return None if is_finite or asked else "its loss is not finite"


def _lend_by_layer(
    network: Network, device: str, compute_plan: ComputePlan, undo: ExitStack
) -> None:
    """Until `undo` closes, each tensor is as it will be in training whenever it is used."""
    current_layer = undo.enter_context(ExitStack())

    def lend(tensor: Tensor, until: ExitStack) -> None:
        dtype = tensor.dtype
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            is_sharded = compute_plan.engine in (
                "fsdp2",
                "deepspeed",
            )  # which compute on low copies
            dtype = compute_plan.dtype if is_sharded else _held_in(tensor, compute_plan.dtype)
        until.callback(setattr, tensor, "data", tensor.data)
        tensor.data = lazy.read(tensor).to(device, dtype)

    def before_layer(layer: nn.Module, _: Any) -> None:
        current_layer.close()
        for weight in layer.parameters():
            lend(weight, current_layer)

    layers = lazy.layers_of(network.model).values()
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor not in in_layers:
            lend(tensor, undo)
    for layer in layers:
        undo.enter_context(layer.register_forward_pre_hook(before_layer))
