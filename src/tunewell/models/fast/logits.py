"""A language model's loss from logits for supervised tokens only, a chunk at a time.

The logits are the largest activation. Their gradient is made in the same pass, so none is kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunewell.hardware.matmul import Backends, multiply
from tunewell.job.schema import WRITING
from tunewell.models.fast.added_tokens import AddedRows
from tunewell.models.network import Network, compute_dtype

LOGITS_PER_CHUNK = 2**24
CACHED_LOGITS = 2**19  # that a CPU turns into their gradient at a time
MIN_ROWS = 128  # fewer leave the matrix units waiting for the weights


@dataclass(frozen=True)
class _Head:
    """What a model does to its logits after the projection, and how they are computed here."""

    scale: float
    softcap: float | None
    backends: Backends
    kernel: Callable[..., Tensor] | None  # a fused cross-entropy
    added_ids: Tensor | None  # of the tokens whose rows train beside a frozen weight
    learning: bool
    summed: bool


class _ChunkedLoss(torch.autograd.Function):
    """Each token's loss, or their sum. `inputs`: the hidden states, weight, bias and added rows."""

    @staticmethod
    def forward(ctx: Any, head: _Head, targets: Tensor, *inputs: Any) -> Tensor:
        wanted = [head.learning and needed for needed in ctx.needs_input_grad[2:]]
        # A weight's gradient adds up all tokens, so with a loss for each it awaits their shares.
        ctx.later = not head.summed and any(wanted[1:])
        ctx.head, ctx.wanted, ctx.dtype = head, wanted, compute_dtype(inputs[0])
        now = [False] * len(inputs) if ctx.later else wanted
        losses, grads = _sweep(inputs, targets, head, ctx.dtype, now, None)
        ctx.save_for_backward(*((targets, *inputs) if ctx.later else grads))
        return losses.sum() if head.summed else losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.later:
            targets, *inputs = ctx.saved_tensors
            _, grads = _sweep(inputs, targets, ctx.head, ctx.dtype, ctx.wanted, upstream)
            return None, None, *grads
        factor = upstream if ctx.head.summed else upstream[:, None]
        return None, None, *(None if g is None else g.mul_(factor) for g in ctx.saved_tensors)


def _sweep(
    inputs: Sequence[Any],
    targets: Tensor,
    head: _Head,
    dtype: torch.dtype,
    wanted: list[bool],
    shares: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The tokens' losses, and the wanted gradients of their sum, weighted by `shares`."""
    grad_hidden, grad_weight, grad_bias, grad_added = grads = [
        _zeros_to_add_to(tensor) if needed else None
        for tensor, needed in zip(inputs, wanted, strict=True)
    ]
    head, ids = replace(head, learning=any(wanted)), head.added_ids
    x, w, b, added = (None if tensor is None else tensor.to(dtype) for tensor in inputs)
    assert x is not None and w is not None
    losses = x.new_empty(len(x), dtype=torch.float32)
    chunks = -(-len(x) // max(MIN_ROWS, LOGITS_PER_CHUNK * (8 if x.is_cuda else 1) // len(w)))
    for chunk in range(chunks):
        span = slice(chunk * len(x) // chunks, (chunk + 1) * len(x) // chunks)
        logits = multiply(head.backends.vocabulary, x[span], w, b)
        if ids is not None and added is not None:
            logits.index_copy_(1, ids, F.linear(x[span], added, None if b is None else b[ids]))
        losses[span] = _into_gradient(logits, targets[span], head)
        grad = logits if shares is None else logits.mul_(shares[span, None])
        if grad_bias is not None:
            grad_bias += grad.sum(0, dtype=torch.float32)
        if ids is not None and added is not None and head.learning:
            of_added = grad.index_select(1, ids)
            grad.index_fill_(1, ids, 0)
            _add_product(grad_added, of_added.t(), x[span])
            _add_product(None if grad_hidden is None else grad_hidden[span], of_added, added)
        if grad_hidden is not None:
            grad_hidden[span].add_(multiply(head.backends.input_gradient, grad, w.t()))
        _add_product(grad_weight, grad.t(), x[span])
        del logits, grad  # before the next chunk is made
    return losses, grads


def _zeros_to_add_to(like: Tensor) -> Tensor:
    """Not in fp16, since a sum over all tokens would overflow it before the loss is divided."""
    return torch.zeros_like(like, dtype=torch.float32 if like.dtype == torch.float16 else None)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> None:
    if total is None:
        return
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and total.dtype == torch.float32:  # which adds as it multiplies
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total += left @ right


def _into_gradient(logits: Tensor, targets: Tensor, head: _Head) -> Tensor:
    """Gives each row's loss. When the model is learning, `logits` become their gradient."""
    if head.kernel:
        return head.kernel(logits, targets, head.scale, head.softcap, head.learning)
    rows = max(1, CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    losses = []
    for part, own_targets in zip(logits.split(rows), targets.split(rows), strict=True):
        loss, grad = _loss_and_gradient(part.float(), own_targets[:, None], head)
        losses.append(loss)
        if head.learning:
            part.copy_(grad)
    return torch.cat(losses)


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
    layer = core.get_output_embeddings()
    added = AddedRows.of(layer)
    linear = added.base if added else layer
    if type(linear) is not nn.Linear:
        return False
    config, plain = core.config.get_text_config(), layer.forward
    # Cohere multiplies and Granite divides. The self-check catches any other treatment.
    scale = (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)
    softcap = getattr(config, "final_logit_softcapping", None)

    def forward(hidden: Tensor, targets: Tensor | None = None, summed: bool = True) -> Tensor:
        if targets is None:
            return plain(hidden)
        ids, rows = (added.ids(hidden.device), added.rows) if added else (None, None)
        kernel, learning = network.context.cross_entropy, torch.is_grad_enabled()
        head = _Head(scale, softcap, network.backends, kernel, ids, learning, summed)
        return _ChunkedLoss.apply(head, targets, hidden, linear.weight, linear.bias, rows)

    # Through the layer's own call, in which a sharded engine gathers its weight.
    network.patch(layer, "forward", forward)
    network.patch(network, "chunked_loss", layer.__call__)
    return True
