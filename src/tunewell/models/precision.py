"""Chooses the dtype of each weight, and checks that a model can compute in low precision."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tunewell.errors import first_line, is_out_of_memory
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.models import freezing, quantized
from tunewell.models.batch import Batch
from tunewell.models.network import Network, Objective
from tunewell.models.weights import lazy


def cast(network: Network, dtype: torch.dtype) -> None:
    """Cast the network's weights for mixed-precision computation in `dtype`.

    Frozen matrices get `dtype`, and all other floating-point weights get fp32. Without an adapter,
    those of `train.freeze` get fp32 too, since the saved model must have them unrounded.
    """
    quantized.compute_in(network, dtype)
    saved_whole = set()
    if network.model is network.core:
        saved_whole = set(map(network.core.get_parameter, freezing.marked_weights(network.core)))
    for weight in network.parameters():
        lazy.cast(weight, _storage_dtype(weight, torch.float32 if weight in saved_whole else dtype))


def _storage_dtype(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return the type in which a weight is held.

    Frozen matrices are held in the compute precision, or each call would convert them.
    """
    if not weight.is_floating_point():
        return weight.dtype
    if weight.ndim > 1 and not weight.requires_grad:
        return dtype
    return torch.float32


def find_fault(
    network: Network, objective: Objective, batch: Batch, compute_plan: ComputePlan
) -> str | None:
    """Try a batch in the plan's precision, and return what went wrong, or None.

    Gemma 3, for one, overflows fp16. The network may be lazy, or lie on another device: only one
    layer at a time is materialized and moved, and all is put back afterwards.
    """
    if compute_plan.precision == "fp32":
        return None
    quantized.compute_in(network, compute_plan.dtype)
    autocast = torch.autocast(batch.device, compute_plan.dtype, cache_enabled=False)
    try:
        with ExitStack() as undo, torch.no_grad(), autocast:
            _stage_layer_by_layer(network, batch.device, compute_plan, undo)
            is_finite = bool(network(objective, batch).isfinite())
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return first_line(error)
    # A user who has asked for fp16 gets it, and is told by the first step that it overflows.
    is_users_choice = compute_plan.reasons.get("precision") == "compute.precision"
    if is_finite or (compute_plan.precision == "fp16" and is_users_choice):
        return None
    return "its loss is not finite"


def _stage_layer_by_layer(
    network: Network, device: str, compute_plan: ComputePlan, undo: ExitStack
) -> None:
    """Give the network's tensors their training device and dtype, one layer at a time.

    Each layer is loaded just before it runs, and put back when the next one starts. Tensors outside
    the layers are loaded at once. Closing `undo` restores everything.
    """
    current_layer = undo.enter_context(ExitStack())
    # These engines compute on copies of all weights in the low precision.
    is_sharded = compute_plan.engine in ("fsdp2", "deepspeed")

    def stage(tensor: Tensor, until: ExitStack) -> None:
        if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
            dtype = tensor.dtype
        elif is_sharded:
            dtype = compute_plan.dtype
        else:
            dtype = _storage_dtype(tensor, compute_plan.dtype)
        until.callback(setattr, tensor, "data", tensor.data)
        tensor.data = lazy.read(tensor).to(device, dtype)

    def before_layer(layer: nn.Module, _: Any) -> None:
        current_layer.close()  # puts the previous layer back
        for weight in layer.parameters():
            stage(weight, current_layer)

    layers = lazy.layers_of(network.model).values()
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor not in in_layers:
            stage(tensor, undo)
    for layer in layers:
        undo.enter_context(layer.register_forward_pre_hook(before_layer))
