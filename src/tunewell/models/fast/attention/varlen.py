"""On an NVIDIA GPU, all of a micro-batch's examples go through one call of an attention kernel.

torch has two that take cumulative lengths: flash, for 16 bits from Ampere on, and the
memory-efficient one. Both are private operators, and the self-check at the start runs in fp32
alone, so each is compared with plain attention when it first meets a kind of input.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.console import warn
from tunewell.errors import first_line, is_out_of_memory
from tunewell.models.batch import Batch
from tunewell.models.fast.attention import buckets
from tunewell.models.fast.attention.buckets import Settings

ALIGNMENT = 8  # of a head's width, and of every stride
MAX_FLASH_WIDTH = 256
# Of the norm, by bytes in a value. Rounding stays well below, and a leak far above.
TOLERANCES = {2: 0.05, 4: 1e-3}
Kernel = Callable[[Tensor, Tensor, Tensor, Batch, Settings], Tensor]
_verdicts: dict[tuple[object, ...], bool] = {}


def kernel_for(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Kernel | None:
    """The fastest that takes these, each [tokens, heads, width], and has passed its check.

    `q` may hold each example's first token alone.
    """
    if not v.is_cuda or settings.softcap:
        return None
    ampere = torch.cuda.get_device_capability(v.device)[0] >= 8
    candidates: dict[str, Kernel] = {}
    if ampere and v.dtype != torch.float32 and max(k.shape[2], v.shape[2]) <= MAX_FLASH_WIDTH:
        candidates["flash"] = partial(_with_aligned_heads, _flash)
    if (ampere or v.dtype != torch.bfloat16) and (settings.causal or not settings.window):
        candidates["memory-efficient"] = partial(_with_aligned_heads, _efficient)
    for name, kernel in candidates.items():
        if _is_sound(name, kernel, q, k, v, settings):
            return kernel
    return None


def _with_aligned_heads(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, batch: Batch, settings: Settings
) -> Tensor:
    """Zeros bring all heads to one width. DeepSeek's values are narrower than its keys."""
    width = -(-max(k.shape[2], v.shape[2]) // ALIGNMENT) * ALIGNMENT

    def align(x: Tensor) -> Tensor:
        if x.shape[2] < width:
            return F.pad(x, (0, width - x.shape[2])).contiguous()
        offsets = x.storage_offset(), *x.stride()[:2]
        if x.stride(2) != 1 or any(offset % ALIGNMENT for offset in offsets):
            return x.clone(memory_format=torch.contiguous_format)
        return x

    mixed = kernel(align(q), align(k), align(v), batch, settings)
    return mixed if v.shape[2] == width else mixed[..., : v.shape[2]]


def _spans(q: Tensor, k: Tensor, batch: Batch) -> tuple[Tensor, Tensor, int, int]:
    """The cumulative lengths of the queries and of the keys, then the longest of each."""
    longest = max(batch.lengths)
    if len(q) == len(k):
        return batch.cu_seqlens, batch.cu_seqlens, longest, longest
    return (
        torch.arange(len(q) + 1, dtype=torch.int32, device=q.device),
        batch.cu_seqlens,
        1,
        longest,
    )


def _flash(q: Tensor, k: Tensor, v: Tensor, batch: Batch, settings: Settings) -> Tensor:
    options: dict[str, Any] = {"scale": settings.scale}
    if settings.window and settings.window < max(batch.lengths):
        options["window_size_left"] = settings.window - 1
        options["window_size_right"] = 0 if settings.causal else settings.window - 1
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, *_spans(q, k, batch), settings.dropout, settings.causal, False, **options
    )[0]
    return mixed


def _efficient(q: Tensor, k: Tensor, v: Tensor, batch: Batch, settings: Settings) -> Tensor:
    k, v = buckets.repeat_heads(k, q), buckets.repeat_heads(v, q)
    return _Efficient.apply(q[None], k[None], v[None], _spans(q, k, batch), settings).squeeze(0)


class _Efficient(torch.autograd.Function):
    """The operator's own derivative forgets the sliding window."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: tuple[Any, ...], settings: Settings
    ) -> Tensor:
        ctx.spans, ctx.dropout, ctx.mask_type = spans, settings.dropout, int(settings.causal)
        ctx.options = {"scale": settings.scale, "window_size": settings.window}
        out, logsumexp, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
            q, k, v, None, *spans, ctx.dropout, ctx.mask_type, True, **ctx.options
        )
        ctx.save_for_backward(q, k, v, out, logsumexp, seed, offset)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, logsumexp, seed, offset = ctx.saved_tensors
        grads = torch.ops.aten._efficient_attention_backward(
            grad, q, k, v, None, out, *ctx.spans, logsumexp, ctx.dropout, seed, offset,
            ctx.mask_type, False, **ctx.options,
        )  # fmt: skip
        return *grads[:3], None, None


def _is_sound(
    name: str, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, settings: Settings
) -> bool:
    features = settings.causal, bool(settings.window), bool(settings.dropout), len(q) == len(k)
    kind = (name, q.shape[1:], k.shape[1:], v.shape[1:], v.dtype, *features)
    if kind not in _verdicts:
        # Gradient checkpointing must see neither the check's random draws nor its saved tensors.
        unrecorded = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept)
        try:
            with torch.random.fork_rng([v.device]), unrecorded, torch.enable_grad():
                fault = _compare(kernel, q, k, v, settings)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            fault = first_line(error)
        if fault:
            warn(f"torch's {name} attention is not used here ({fault}), so training is slower.")
        _verdicts[kind] = not fault
    return _verdicts[kind]


def _compare(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> str | None:
    """The kernel's fault, if any, on a few random examples with heads like these."""
    batch = Batch.of_lengths([70, 9, 2], str(v.device))
    tokens, generator = sum(batch.lengths), torch.Generator().manual_seed(0)
    counts = tokens if len(q) == len(k) else len(batch.lengths), tokens, tokens
    inputs = [
        torch.randn(count, *like.shape[1:], generator=generator).to(like).requires_grad_()
        for count, like in zip(counts, (q, k, v), strict=True)
    ]
    settings = replace(settings, scale=q.shape[2] ** -0.5, window=settings.window and 3)

    def run(attend: Kernel, dropout: float) -> list[Tensor]:
        """The output, and the gradients of half its squared norm."""
        mixed = attend(*inputs, batch, replace(settings, dropout=dropout))  # type: ignore[call-arg,arg-type]
        grads = torch.autograd.grad(mixed, inputs, mixed.detach())
        return [each.detach().float().flatten() for each in (mixed, *grads)]

    got, expected = (torch.cat(run(attend, 0.0)) for attend in (kernel, buckets.attend))
    error = got.dist(expected) / expected.norm()
    if settings.dropout:
        # The output is linear in v. So these agree only if both passes draw the same mask.
        mixed, _, _, grad_v = run(kernel, 0.5)
        along_v = (grad_v * inputs[2].detach().flatten()).sum()
        error = error.maximum((along_v / mixed.square().sum() - 1).abs())
    return None if error <= TOLERANCES[v.element_size()] else f"it is off by {error:.2g}"
