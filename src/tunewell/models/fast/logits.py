"""A language model's loss from logits for supervised tokens only, a chunk at a time.

The logits are the largest activation. Their gradient is made in the same pass, so none is kept.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tunewell.hardware.products import BackEnds, product
from tunewell.job.schema import WRITING
from tunewell.models.network import Network, compute_dtype

LOGITS_PER_CHUNK = 2**24
CACHED_LOGITS = 2**19  # that a CPU turns into their gradient at a time
FEWEST_ROWS = 128  # fewer leave the matrix units waiting for the weights


@dataclass(frozen=True)
class _Head:
    """What a model does to its logits after the projection."""

    scale: float
    softcap: float | None
    back_ends: BackEnds
    learning: bool
    summed: bool


class _ChunkedLoss(torch.autograd.Function):
    """Each token's loss, or their sum."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, head: _Head
    ) -> Tensor:
        wanted = [head.learning and needed for needed in ctx.needs_input_grad[:3]]
        # A weight's gradient adds up all tokens, so with a loss for each it awaits their shares.
        ctx.later = not head.summed and any(wanted[1:])
        ctx.head, ctx.wanted, ctx.dtype = head, wanted, compute_dtype(hidden)
        now = [False] * 3 if ctx.later else wanted
        losses, grads = _sweep(hidden, weight, bias, targets, head, ctx.dtype, now, None)
        ctx.save_for_backward(*((hidden, weight, bias, targets) if ctx.later else grads))
        return losses.sum() if head.summed else losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.later:
            hidden, weight, bias, targets = ctx.saved_tensors
            found = _sweep(hidden, weight, bias, targets, ctx.head, ctx.dtype, ctx.wanted, upstream)
            return *found[1], None, None
        factor = upstream if ctx.head.summed else upstream[:, None]
        return *(None if g is None else g * factor for g in ctx.saved_tensors), None, None


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Any,
    targets: Tensor,
    head: _Head,
    dtype: torch.dtype,
    wanted: list[bool],
    shares: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The tokens' losses, and the wanted gradients of their sum, weighted by `shares`."""
    grad_hidden, grad_weight, grad_bias = grads = [
        torch.zeros_like(tensor) if needed else None
        for tensor, needed in zip((hidden, weight, bias), wanted, strict=True)
    ]
    head = replace(head, learning=any(wanted))
    x, w, b = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    losses = hidden.new_empty(len(x), dtype=torch.float32)
    chunks = -(-len(x) // max(FEWEST_ROWS, LOGITS_PER_CHUNK * (8 if x.is_cuda else 1) // len(w)))
    for chunk in range(chunks):
        span = slice(chunk * len(x) // chunks, (chunk + 1) * len(x) // chunks)
        low = product(head.back_ends.vocabulary, x[span], w, b)
        rows = max(1, CACHED_LOGITS // len(w)) if x.device.type == "cpu" else len(low)
        for first in range(0, len(low), rows):
            part = low[first : first + rows]
            own = slice(span.start + first, span.start + first + len(part))
            losses[own], grad = _loss_and_gradient(part.float(), targets[own, None], head)
            if head.learning:
                part.copy_(grad if shares is None else grad.mul_(shares[own, None]))
            if grad_bias is not None:
                grad_bias += grad.sum(0)
        if grad_hidden is not None:
            grad_hidden[span] = product(head.back_ends.input_gradient, low, w.t())
        if grad_weight is not None and grad_weight.dtype == dtype:
            grad_weight.addmm_(low.t(), x[span])
        elif grad_weight is not None:
            grad_weight += low.t() @ x[span]
    return losses, grads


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
    return -chosen[:, 0], logits


def install(network: Network) -> bool:
    core = network.core
    if network.task not in WRITING or core.config.is_encoder_decoder:
        return False
    if type(layer := core.get_output_embeddings()) is not nn.Linear:
        return False
    config = core.config.get_text_config()
    # Cohere multiplies and Granite divides. The self-check catches any other treatment.
    scale = (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)
    softcap = getattr(config, "final_logit_softcapping", None)

    def forward(hidden: Tensor, targets: Tensor | None = None, summed: bool = True) -> Tensor:
        if targets is None:
            return nn.Linear.forward(layer, hidden)
        head = _Head(scale, softcap, network.back_ends, torch.is_grad_enabled(), summed)
        return _ChunkedLoss.apply(hidden, layer.weight, layer.bias, targets, head)

    # Through the layer's own call, in which a sharded engine gathers its weight.
    network.patch(layer, "forward", forward)
    network.patch(network, "chunked_loss", layer.__call__)
    return True
