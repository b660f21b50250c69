"""A language model's loss from logits for supervised tokens only, a chunk at a time.

The logits are the largest activation. Their gradient is made in the same pass, so none is kept.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunewell.hardware.cpu.matmul import Backends, multiply
from tunewell.models.fast.added_tokens import AddedRows
from tunewell.models.network import Network, TokenScore, compute_dtype

LOGITS_PER_CHUNK = 2**24
CACHED_LOGITS = 2**19  # A CPU turns this many logits into their gradient at a time.
MIN_ROWS = 128  # fewer leave the matrix units waiting for the weights


@dataclass(frozen=True)
class _Settings:
    """What a model does to its logits after the projection, and how the loss is computed here."""

    scale: float
    softcap: float | None
    backends: Backends
    kernel: Callable[..., Tensor] | None  # a fused cross-entropy
    added_ids: Tensor | None  # the tokens whose rows train beside a frozen weight
    needs_grad: bool
    summed: bool
    label_smoothing: float
    score: TokenScore | None  # in place of the cross-entropy


class _ChunkedLoss(torch.autograd.Function):
    """Computes each token's loss, or their sum, without keeping the logits.

    Its `inputs` are the hidden states, the output layer's weight and bias, and any added rows.
    """

    @staticmethod
    def forward(ctx: Any, settings: _Settings, targets: Any, *inputs: Any) -> Tensor:
        wanted = [settings.needs_grad and needed for needed in ctx.needs_input_grad[2:]]
        # A weight's gradient sums over tokens. With per-token losses it must wait for `backward`.
        ctx.is_deferred = not settings.summed and any(wanted[1:])
        ctx.settings, ctx.wanted, ctx.dtype = settings, wanted, compute_dtype(inputs[0])
        now = [False] * len(inputs) if ctx.is_deferred else wanted
        losses, grads = _run_chunks(inputs, targets, settings, ctx.dtype, now, None)
        ctx.save_for_backward(*((targets, *inputs) if ctx.is_deferred else grads))
        return losses.sum() if settings.summed else losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_deferred:
            targets, *inputs = ctx.saved_tensors
            _, grads = _run_chunks(inputs, targets, ctx.settings, ctx.dtype, ctx.wanted, upstream)
            return None, None, *grads
        factor = upstream if ctx.settings.summed else upstream[:, None]
        return None, None, *(None if g is None else g.mul_(factor) for g in ctx.saved_tensors)


def _run_chunks(
    inputs: Sequence[Any],
    targets: Any,
    settings: _Settings,
    dtype: torch.dtype,
    wanted: list[bool],
    loss_weights: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the tokens' losses, and the wanted gradients of their sum under `loss_weights`."""
    grad_hidden, grad_weight, grad_bias, grad_added = grads = [
        _zeros_to_add_to(tensor) if needed else None
        for tensor, needed in zip(inputs, wanted, strict=True)
    ]
    settings, ids = replace(settings, needs_grad=any(wanted)), settings.added_ids
    x, w, b, added = (None if tensor is None else tensor.to(dtype) for tensor in inputs)
    assert x is not None and w is not None
    losses = []
    logits_per_chunk = 8 * LOGITS_PER_CHUNK if x.is_cuda else LOGITS_PER_CHUNK
    chunks = math.ceil(len(x) / max(MIN_ROWS, logits_per_chunk // len(w)))
    for chunk in range(chunks):
        span = slice(chunk * len(x) // chunks, (chunk + 1) * len(x) // chunks)
        logits = multiply(settings.backends.vocabulary, x[span], w, b)
        if ids is not None and added is not None:
            logits.index_copy_(1, ids, F.linear(x[span], added, None if b is None else b[ids]))
        if settings.score:
            losses.append(_score_into_gradient(logits, span, settings))
        else:
            losses.append(_into_gradient(logits, targets[span], settings))
        grad = logits if loss_weights is None else logits.mul_(loss_weights[span, None])
        if grad_bias is not None:
            grad_bias += grad.sum(0, dtype=torch.float32)
        if ids is not None and added is not None and settings.needs_grad:
            of_added = grad.index_select(1, ids)
            grad.index_fill_(1, ids, 0)
            _add_matmul(grad_added, of_added.t(), x[span])
            _add_matmul(None if grad_hidden is None else grad_hidden[span], of_added, added)
        if grad_hidden is not None:
            grad_hidden[span].add_(multiply(settings.backends.input_gradient, grad, w.t()))
        _add_matmul(grad_weight, grad.t(), x[span])
        del logits, grad  # before the next chunk is made
    return torch.cat(losses) if losses else x.new_empty(0, dtype=torch.float32), grads


def _zeros_to_add_to(like: Tensor) -> Tensor:
    """Return zeros in which a gradient is summed over the chunks.

    They are never in fp16, which a sum over all tokens would overflow before the loss is divided.
    """
    return torch.zeros_like(like, dtype=torch.float32 if like.dtype == torch.float16 else None)


def _add_matmul(total: Tensor | None, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total` in place, or do nothing if `total` is None."""
    if total is None:
        return
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and total.dtype == torch.float32:  # CUDA can accumulate the product in fp32.
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total += left @ right


def _score_into_gradient(logits: Tensor, span: slice, settings: _Settings) -> Tensor:
    """Return `settings.score` of each row of logits.

    If a gradient is needed, autograd computes it, and `logits` are overwritten with it.
    """
    assert settings.score is not None
    rows = max(1, 8 * CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    scores = []
    start = span.start
    for part in logits.split(rows):
        with torch.set_grad_enabled(settings.needs_grad):
            raw = part.detach().float().requires_grad_(settings.needs_grad)
            final = raw if settings.scale == 1 else raw * settings.scale
            if settings.softcap:
                final = settings.softcap * (final / settings.softcap).tanh()
            score = settings.score(final, slice(start, start + len(part)))
            grads = torch.autograd.grad(score.sum(), raw) if settings.needs_grad else None
        if grads:
            part.copy_(grads[0])
        scores.append(score.detach())
        start += len(part)
    return torch.cat(scores)


def _into_gradient(logits: Tensor, targets: Tensor, settings: _Settings) -> Tensor:
    """Return each row's loss. If a gradient is needed, `logits` are overwritten with it."""
    if settings.kernel:
        return settings.kernel(
            logits,
            targets,
            settings.scale,
            settings.softcap,
            settings.label_smoothing,
            settings.needs_grad,
        )
    rows = max(1, CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    losses = []
    for part, part_targets in zip(logits.split(rows), targets.split(rows), strict=True):
        loss, grad = _loss_and_gradient(part.float(), part_targets[:, None], settings)
        losses.append(loss)
        if settings.needs_grad:
            part.copy_(grad)
    return torch.cat(losses)


def _loss_and_gradient(
    logits: Tensor, targets: Tensor, settings: _Settings
) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy, working in place so that `logits` become its gradient."""
    softcap_grad = None
    if settings.scale != 1:
        logits.mul_(settings.scale)
    if settings.softcap:
        logits.div_(settings.softcap).tanh_()
        softcap_grad = 1 - logits.square() if settings.needs_grad else None
        logits.mul_(settings.softcap)
    torch.log_softmax(logits, -1, out=logits)
    target_log_probs = logits.gather(1, targets)
    losses = -target_log_probs[:, 0]
    smoothing = settings.label_smoothing
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * logits.mean(1)
    if settings.needs_grad:  # the probabilities less the target distribution
        target_grads = target_log_probs.expm1()
        if smoothing:
            target_grads += smoothing
        logits.exp_().scatter_(1, targets, target_grads)
        if smoothing:
            logits.sub_(smoothing / logits.shape[1])
        if softcap_grad is not None:
            logits.mul_(softcap_grad)
        if settings.scale != 1:
            logits.mul_(settings.scale)
    return losses, logits


def install(network: Network) -> bool:
    """Make the network compute its loss in chunks, and return whether the model allows that."""
    core = network.core
    if "chunked-logits" not in network.head.fast_paths:
        return False
    if core.config.is_encoder_decoder and not network.packed:
        return False
    layer = core.get_output_embeddings()
    added = AddedRows.of(layer)
    linear = added.base if added else layer
    if type(linear) is not nn.Linear:
        return False
    config = core.config.get_text_config()
    plain = layer.forward
    # Cohere multiplies and Granite divides. The self-check catches any other treatment.
    scale = (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)
    softcap = getattr(config, "final_logit_softcapping", None)

    def forward(
        hidden: Tensor,
        targets: Tensor | None = None,
        summed: bool = True,
        smoothing: float = 0.0,
        score: TokenScore | None = None,
    ) -> Tensor:
        if targets is None and score is None:
            return plain(hidden)
        active = added if added and added.is_active else None
        settings = _Settings(
            scale,
            softcap,
            network.backends,
            kernel=network.context.cross_entropy,
            added_ids=active.ids(hidden.device) if active else None,
            needs_grad=torch.is_grad_enabled(),
            summed=summed,
            label_smoothing=smoothing,
            score=score,
        )
        rows = active.rows if active else None
        return _ChunkedLoss.apply(settings, targets, hidden, linear.weight, linear.bias, rows)

    # Through the layer's own call, in which a sharded engine gathers its weight.
    network.patch(layer, "forward", forward)
    network.patch(network, "chunked_loss", layer.__call__)
    return True
