"""torch's flash and memory-efficient kernels for packed examples: their checks, and plain maths.

The checks follow flash_api.cpp, attention.cu and the headers in mem_eff_attention.
"""

import itertools
from dataclasses import dataclass

import torch

from simcuda import device
from simcuda.device import on_host

_library = torch.library.Library("aten", "IMPL")


@dataclass
class Attention:
    """On the host, for tensors of [tokens, heads, width]."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    scale: float | None
    dropout: float
    seed: int
    left: int | None  # how many keys a query sees before its own place, and after
    right: int | None
    from_top_left: bool = False  # flash lines the last query up with the last key

    def _examples(self, q, k, v):
        """Each one's rows, its q, k and v by head, its softmax, and its dropout's factors."""
        generator = torch.Generator().manual_seed(self.seed)
        groups, scale = q.shape[1] // k.shape[1], self.scale or q.shape[2] ** -0.5
        q, k, v = (on_host(each).float().transpose(0, 1) for each in (q, k, v))
        k, v = k.repeat_interleave(groups, 0), v.repeat_interleave(groups, 0)
        spans = (
            itertools.starmap(slice, itertools.pairwise(on_host(bounds).tolist()))
            for bounds in (self.cu_seqlens_q, self.cu_seqlens_k)
        )
        for queries, keys in zip(*spans, strict=True):
            scores = scale * q[:, queries] @ k[:, keys].mT
            probs = scores.masked_fill(~self._allowed(*scores.shape[1:]), -torch.inf).softmax(-1)
            kept = torch.tensor(1.0)
            if self.dropout:
                kept = torch.rand(probs.shape, generator=generator) >= self.dropout
                kept = kept / (1 - self.dropout)
            yield queries, keys, scale * q[:, queries], scale * k[:, keys], v[:, keys], probs, kept

    def _allowed(self, queries, keys):
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        if not self.from_top_left:
            ahead -= keys - queries
        left, right = (keys if side is None else side for side in (self.left, self.right))
        return (-left <= ahead) & (ahead <= right)

    def forward(self, q, k, v):
        out = q.new_empty(*q.shape[:2], v.shape[2])
        for queries, _, _, _, values, probs, kept in self._examples(q, k, v):
            on_host(out)[queries] = ((probs * kept) @ values).transpose(0, 1)
        return out

    def backward(self, grad, q, k, v):
        grads = [each.new_empty(each.shape) for each in (q, k, v)]
        grad_q, grad_k, grad_v = (on_host(each).transpose(0, 1) for each in grads)
        for queries, keys, scaled_q, scaled_k, values, probs, kept in self._examples(q, k, v):
            upstream = on_host(grad)[queries].float().transpose(0, 1)
            grad_probs = upstream @ values.mT * kept
            grad_scores = probs * (grad_probs - (grad_probs * probs).sum(-1, keepdim=True))
            grad_q[:, queries] = grad_scores @ scaled_k
            by_key_head = k.shape[1], -1
            grad_k[:, keys] = (grad_scores.mT @ scaled_q).unflatten(0, by_key_head).sum(1)
            grad_v[:, keys] = ((probs * kept).mT @ upstream).unflatten(0, by_key_head).sum(1)
        return grads


def _require(holds, message):
    if not holds:
        raise RuntimeError(message)


def _check_both(q, k, v, cu_seqlens, longest):
    _require(q.dtype == k.dtype == v.dtype, "query, key and value must have one dtype")
    _require(all(each.is_cuda for each in (q, k, v, *cu_seqlens)), "inputs must be on CUDA")
    _require(q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "last dimension must be contiguous")
    _require(q.shape[-1] == k.shape[-1], "query and key must have one head size")
    for bounds, most, rows in zip(cu_seqlens, longest, (q, k), strict=True):
        _require(bounds.dtype == torch.int32, "cu_seqlens must have dtype int32")
        _require(on_host(bounds).diff().max() <= most <= rows.shape[-3], "invalid max_seqlen")
        _require(on_host(bounds)[-1] == rows.shape[-3], "cu_seqlens must end with the last row")


def _draw_seed(dropout):
    return torch.randint(2**31, ()) if dropout else torch.tensor(0)


def _flash(cu_q, cu_k, dropout, causal, seed, options):
    left, right = (options.get(f"window_size_{side}") for side in ("left", "right"))
    right = 0 if causal else right
    return Attention(cu_q, cu_k, options.get("scale"), dropout, int(seed), left, right)


def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    _check_both(q, k, v, (cu_q, cu_k), (max_q, max_k))
    _require(device.CAPABILITY[0] >= 8, "FlashAttention only supports Ampere GPUs or newer")
    _require(q.dtype in (torch.float16, torch.bfloat16), "FlashAttention only supports fp16, bf16")
    _require(q.shape[2] % 8 == 0 and q.shape[2] <= 256, "head size must be 8, 16, ... or 256")
    _require(v.shape == k.shape, "v must have shape (total_k, num_heads_k, head_size)")
    seed = _draw_seed(dropout)
    out = _flash(cu_q, cu_k, dropout, causal, seed, options).forward(q, k, v)
    logsumexp = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    return out, logsumexp, seed, q.new_empty(0), q.new_empty(0)


def flash_backward(
    grad, q, k, v, out, logsumexp, cu_q, cu_k, max_q, max_k, dropout, causal, seed, unused, **options
):  # fmt: skip
    no_kernel = device.CAPABILITY in ((8, 6), (8, 9)) and q.shape[2] > 224 and dropout
    _require(not no_kernel, "FlashAttention backward for this head size with dropout needs an A100")
    return tuple(_flash(cu_q, cu_k, dropout, causal, seed, options).backward(grad, q, k, v))


def _efficient(cu_q, cu_k, dropout, mask_type, seed, options):
    """Mask types: none, causal from the top left, and causal from the bottom right."""
    window, right = options.get("window_size"), 0 if mask_type else None
    _require(mask_type or not window, "invalid value for `custom_mask_type` with a window")
    left = window - 1 if window else None
    scale = options.get("scale")
    return Attention(cu_q, cu_k, scale, dropout, int(seed), left, right, mask_type == 1)


def efficient_forward(
    q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, keep_logsumexp=False, **options
):  # fmt: skip
    _require(q.ndim == 4 and len(q) == 1, "cu_seqlen only supports batch_size=1")
    _check_both(q, k, v, (cu_q, cu_k), (max_q, max_k))
    _require(bias is None, "cu seqlen + bias not supported")
    _require(q.shape[2] == k.shape[2] == v.shape[2], "query, key and value need as many heads")
    aligned = all(stride % 8 == 0 for each in (q, k, v) for stride in each.stride()[1:3])
    has_type = q.dtype != torch.bfloat16 or device.CAPABILITY[0] >= 8
    _require(aligned and has_type, "cutlassF: no kernel found to launch!")
    seed = _draw_seed(dropout)
    out = _efficient(cu_q, cu_k, dropout, mask_type, seed, options).forward(q[0], k[0], v[0])
    rows = -(-max_q // 32) * 32 if keep_logsumexp else 0
    logsumexp = q.new_empty(len(cu_q) - 1, q.shape[2], rows, dtype=torch.float32)
    return out[None], logsumexp, seed, torch.tensor(0), max_q, max_k


def efficient_backward(
    grad, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, logsumexp, dropout, seed, offset, mask_type,
    bias_requires_grad, **options,
):  # fmt: skip
    _require(logsumexp.shape[2] >= max_q, "the forward pass kept no logsumexp")
    attention = _efficient(cu_q, cu_k, dropout, mask_type, seed, options)
    return *(each[None] for each in attention.backward(grad[0], q[0], k[0], v[0])), None


def install():
    _library.impl("_flash_attention_forward", flash_forward, "CUDA")
    _library.impl("_flash_attention_backward", flash_backward, "CUDA")
    _library.impl("_efficient_attention_forward", efficient_forward, "CUDA")
    _library.impl("_efficient_attention_backward", efficient_backward, "CUDA")
