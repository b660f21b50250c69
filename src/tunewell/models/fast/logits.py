"""A language model's loss from logits for supervised tokens only, a chunk at a time.

The logits are the largest activation. Their gradient is made in the same pass, so none is kept.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tunewell.hardware.products import BackEnds, product
from tunewell.models.network import Network, compute_dtype

LOGITS_PER_CHUNK = 2**24
FEWEST_ROWS = 128  # fewer leave the matrix units waiting for the weights


@dataclass(frozen=True)
class _Head:
    """What a model does to its logits after the projection."""

    scale: float
    softcap: float | None
    back_ends: BackEnds
    learning: bool


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, head: _Head
    ) -> Tensor:
        wanted = [head.learning and needed for needed in ctx.needs_input_grad[:3]]
        grad_hidden, grad_weight, grad_bias = (
            torch.zeros_like(tensor) if needed else None
            for tensor, needed in zip((hidden, weight, bias), wanted, strict=True)
        )
        dtype = compute_dtype(hidden)
        x, w, b = (None if t is None else t.to(dtype) for t in (hidden, weight, bias))
        assert x is not None and w is not None
        total = hidden.new_zeros((), dtype=torch.float32)
        chunks = -(-len(x) // max(FEWEST_ROWS, LOGITS_PER_CHUNK // len(w)))
        for chunk in range(chunks):
            span = slice(chunk * len(x) // chunks, (chunk + 1) * len(x) // chunks)
            logits = product(head.back_ends.vocabulary, x[span], w, b).float()
            loss, grad = _loss_and_gradient(logits, targets[span, None], head)
            total += loss
            low = grad.to(dtype)
            if grad_hidden is not None:
                grad_hidden[span] = product(head.back_ends.input_gradient, low, w.t())
            if grad_weight is not None and grad_weight.dtype == dtype:
                grad_weight.addmm_(low.t(), x[span])
            elif grad_weight is not None:
                grad_weight += low.t() @ x[span]
            if grad_bias is not None:
                grad_bias += grad.sum(0)
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if g is None else g * upstream for g in ctx.saved_tensors), None, None


def _loss_and_gradient(logits: Tensor, targets: Tensor, head: _Head) -> tuple[Tensor, Tensor]:
    """Works in place on `logits`, which become the gradient when the model is learning."""
    slope = None
    if head.scale != 1:
        logits.mul_(head.scale)
    if head.softcap:
        logits.div_(head.softcap).tanh_()
        slope = 1 - logits.square() if head.learning else None
        logits.mul_(head.softcap)
    torch.log_softmax(logits, -1, out=logits)
    chosen = logits.gather(1, targets)
    if head.learning:
        logits.exp_().scatter_(1, targets, chosen.expm1())
        if slope is not None:
            logits.mul_(slope)
        if head.scale != 1:
            logits.mul_(head.scale)
    return -chosen.sum(), logits


def install(network: Network) -> bool:
    core = network.core
    if network.task != "sft" or core.config.is_encoder_decoder:
        return False
    if type(layer := core.get_output_embeddings()) is not nn.Linear:
        return False
    config = core.config.get_text_config()
    # Cohere multiplies and Granite divides. The self-check catches any other treatment.
    scale = (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)
    softcap = getattr(config, "final_logit_softcapping", None)

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        head = _Head(scale, softcap, network.back_ends, torch.is_grad_enabled())
        return _ChunkedLoss.apply(hidden, layer.weight, layer.bias, targets, head)

    network.patch(network, "chunked_loss", loss)
    return True
