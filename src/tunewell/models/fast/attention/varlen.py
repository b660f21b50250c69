"""On an NVIDIA GPU, all of a micro-batch's examples go through one call of an attention kernel.

torch has two kernels that take `cu_seqlens`: flash attention, for 16 bits from Ampere on, and the
memory-efficient one. Both are private operators, and the self-check at the start runs only in fp32.
So each is compared with `buckets` when it first meets a kind of input.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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
# The relative error allowed, by the bytes in a value. Rounding stays well below it, and attention
# that leaks between examples lies far above.
TOLERANCES = {2: 0.05, 4: 1e-3}
Kernel = Callable[[Tensor, Tensor, Tensor, Batch, Settings], Tensor]
_verdicts: dict[tuple[object, ...], bool] = {}  # whether a kernel passed, for each kind of input


class _Sequences(NamedTuple):
    """Where the examples lie, in the order of the kernels' arguments."""

    cu_seqlens_q: Tensor  # [examples + 1]
    cu_seqlens_k: Tensor  # [examples + 1]
    max_seqlen_q: int
    max_seqlen_k: int


def kernel_for(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Kernel | None:
    """Return the fastest kernel that takes these inputs and has passed its check, if any.

    Each is [tokens, heads, width]. `q` may instead hold only each example's first token.
    """
    if not v.is_cuda or settings.softcap:
        return None
    is_ampere_or_later = torch.cuda.get_device_capability(v.device)[0] >= 8
    width = max(k.shape[2], v.shape[2])
    candidates: dict[str, Kernel] = {}
    if is_ampere_or_later and v.dtype != torch.float32 and width <= MAX_FLASH_WIDTH:
        candidates["flash"] = partial(_with_aligned_heads, _flash)
    has_two_sided_window = settings.window and not settings.causal
    if (is_ampere_or_later or v.dtype != torch.bfloat16) and not has_two_sided_window:
        candidates["memory-efficient"] = partial(_with_aligned_heads, _efficient)
    for name, kernel in candidates.items():
        if _passes_check(name, kernel, q, k, v, settings):
            return kernel
    return None


def _with_aligned_heads(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, batch: Batch, settings: Settings
) -> Tensor:
    """Call a kernel with all heads padded by zeros to one aligned width.

    DeepSeek's values, for one, are narrower than its keys.
    """
    width = math.ceil(max(k.shape[2], v.shape[2]) / ALIGNMENT) * ALIGNMENT

    def align(x: Tensor) -> Tensor:
        if x.shape[2] < width:
            return F.pad(x, (0, width - x.shape[2])).contiguous()
        offsets = x.storage_offset(), *x.stride()[:2]
        if x.stride(2) != 1 or any(offset % ALIGNMENT for offset in offsets):
            return x.clone(memory_format=torch.contiguous_format)
        return x

    out = kernel(align(q), align(k), align(v), batch, settings)
    return out if v.shape[2] == width else out[..., : v.shape[2]]


def _sequences(q: Tensor, k: Tensor, batch: Batch) -> _Sequences:
    """Return the cumulative and the longest sequence lengths of the queries and the keys."""
    longest = max(batch.lengths)
    if len(q) == len(k):
        return _Sequences(batch.cu_seqlens, batch.cu_seqlens, longest, longest)
    one_query_each = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    return _Sequences(one_query_each, batch.cu_seqlens, 1, longest)


def _flash(q: Tensor, k: Tensor, v: Tensor, batch: Batch, settings: Settings) -> Tensor:
    options: dict[str, Any] = {"scale": settings.scale}
    if settings.window and settings.window < max(batch.lengths):
        options["window_size_left"] = settings.window - 1
        options["window_size_right"] = 0 if settings.causal else settings.window - 1
    out: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, *_sequences(q, k, batch), settings.dropout, settings.causal, False, **options
    )[0]
    return out


def _efficient(q: Tensor, k: Tensor, v: Tensor, batch: Batch, settings: Settings) -> Tensor:
    k = buckets.repeat_heads(k, q)
    v = buckets.repeat_heads(v, q)
    # The operator takes [1, tokens, heads, width].
    return _Efficient.apply(q[None], k[None], v[None], _sequences(q, k, batch), settings).squeeze(0)


class _Efficient(torch.autograd.Function):
    """The memory-efficient operator, whose own derivative would forget the sliding window."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sequences: _Sequences, settings: Settings
    ) -> Tensor:
        ctx.sequences, ctx.dropout = sequences, settings.dropout
        ctx.mask_type = int(settings.causal)  # 0: no mask, 1: causal from the top left
        ctx.options = {"scale": settings.scale, "window_size": settings.window}
        out, logsumexp, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
            q, k, v, None, *sequences, ctx.dropout, ctx.mask_type, True, **ctx.options
        )
        ctx.save_for_backward(q, k, v, out, logsumexp, seed, offset)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, logsumexp, seed, offset = ctx.saved_tensors
        grads = torch.ops.aten._efficient_attention_backward(
            grad, q, k, v, None, out, *ctx.sequences, logsumexp, ctx.dropout, seed, offset,
            ctx.mask_type, False, **ctx.options,
        )  # fmt: skip
        return *grads[:3], None, None


def _passes_check(
    name: str, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, settings: Settings
) -> bool:
    """Return whether a kernel agrees with padded attention on inputs of this kind.

    Each kind is checked only once, and a failure gives a warning.
    """
    features = settings.causal, bool(settings.window), bool(settings.dropout), len(q) == len(k)
    kind = (name, q.shape[1:], k.shape[1:], v.shape[1:], v.dtype, *features)
    if kind in _verdicts:
        return _verdicts[kind]
    # Gradient checkpointing must see neither the check's random draws nor its saved tensors.
    plain_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    try:
        with torch.random.fork_rng([v.device]), plain_saving, torch.enable_grad():
            fault = _find_fault(kernel, q, k, v, settings)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        fault = first_line(error)
    if fault:
        warn(f"torch's {name} attention is not used here ({fault}), so training is slower.")
    _verdicts[kind] = not fault
    return not fault


def _find_fault(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> str | None:
    """Describe how a kernel differs from `buckets.attend`, or return None if they agree.

    They are compared on a few random examples with the head shapes of `q`, `k` and `v`.
    """
    batch = Batch.of_lengths([70, 9, 2], str(v.device))
    num_keys = sum(batch.lengths)
    num_queries = num_keys if len(q) == len(k) else len(batch.lengths)
    generator = torch.Generator().manual_seed(0)

    def draw(count: int, like: Tensor) -> Tensor:
        return torch.randn(count, *like.shape[1:], generator=generator).to(like).requires_grad_()

    q, k, v = draw(num_queries, q), draw(num_keys, k), draw(num_keys, v)
    settings = replace(settings, scale=q.shape[2] ** -0.5)
    if settings.window:
        settings = replace(settings, window=3)  # short enough to matter in these examples

    def run(attend: Kernel, dropout: float) -> list[Tensor]:
        """Return the output, and the gradients of half its squared norm, all flattened."""
        out = attend(q, k, v, batch, replace(settings, dropout=dropout))
        grads = torch.autograd.grad(out, [q, k, v], out.detach())
        return [x.detach().float().flatten() for x in (out, *grads)]

    actual = torch.cat(run(kernel, 0.0))
    expected = torch.cat(run(buckets.attend, 0.0))
    error = actual.dist(expected) / expected.norm()
    if settings.dropout:
        # The output is linear in v, so `grad_v . v` equals its squared norm, provided that the
        # forward and backward passes draw the same mask.
        out, _, _, grad_v = run(kernel, 0.5)
        along_v = (grad_v * v.detach().flatten()).sum()
        error = error.maximum((along_v / out.square().sum() - 1).abs())
    if error <= TOLERANCES[v.element_size()]:
        return None
    return f"it is off by {error:.2g}"
