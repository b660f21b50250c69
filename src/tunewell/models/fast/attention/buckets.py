"""Attention on a packed batch where no kernel takes it whole: on Apple's GPU, and on NVIDIA's with
a soft cap, a bias or, without flash, an encoder's window.

Examples are padded to the next power of two, and each such bucket is one call. So a layer makes a
few calls, however many lengths there are, and only attention sees any padding.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tunewell.models.batch import Batch, to_device
from tunewell.models.fast.attention.tiles import ROUND_TO

MIN_LENGTH = 32
Bias = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Settings:
    causal: bool
    scale: float
    dropout: float = 0.0
    window: int | None = None  # a token sees those that are fewer places away
    softcap: float | None = None


@dataclass(frozen=True)
class _Layout:
    shapes: list[tuple[int, int]]  # each bucket's examples and padded length
    lengths: list[Tensor]  # for each bucket, [examples]
    # Indices into the buckets and back out of them. Padding repeats an example's last token.
    tokens_in: Tensor
    tokens_out: Tensor
    examples_in: Tensor
    examples_out: Tensor


@functools.lru_cache(maxsize=2)  # for all layers of a micro-batch
def _layout(example_lengths: tuple[int, ...], device: torch.device) -> _Layout:
    lengths = np.array(example_lengths)
    powers = np.maximum(MIN_LENGTH, 2 ** np.ceil(np.log2(lengths)).astype(np.int64))
    padded = np.minimum(powers, -(-lengths.max() // ROUND_TO) * ROUND_TO)
    order, starts = np.argsort(padded, kind="stable"), np.cumsum(lengths) - lengths
    places = [np.minimum(np.arange(padded[i]), lengths[i] - 1) + starts[i] for i in order]
    tokens_in = np.concatenate(places)
    tokens_out = np.unique(tokens_in, return_index=True)[1]
    sizes, counts = (each.tolist() for each in np.unique(padded, return_counts=True))
    return _Layout(
        list(zip(counts, sizes, strict=True)),
        list(to_device(lengths[order], device).split(counts)),
        *(to_device(index, device) for index in (tokens_in, tokens_out, order, np.argsort(order))),
    )


def attend(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, settings: Settings, bias: Bias | None = None
) -> Tensor:
    """[tokens, heads, width]. `q` may hold each example's first token alone.

    `bias` gives what is added to a bucket's scores, from its queries and keys.
    """
    layout = _layout(tuple(batch.lengths), q.device)
    if len(q) == len(k):
        into, back, query_shapes = layout.tokens_in, layout.tokens_out, layout.shapes
    else:
        into, back = layout.examples_in, layout.examples_out
        query_shapes = [(count, 1) for count, _ in layout.shapes]
    queries = _split(q, into, query_shapes)
    keys, values = (_split(repeat_heads(x, q), layout.tokens_in, layout.shapes) for x in (k, v))
    mixed = [
        _attend_padded(*bucket, settings, bias).transpose(1, 2).flatten(0, 1)
        for bucket in zip(queries, keys, values, layout.lengths, strict=True)
    ]
    return torch.cat(mixed).index_select(0, back)


def repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    """A key or value head for each query head. `enable_gqa` would cost the fused kernel."""
    groups = q.shape[1] // x.shape[1]
    return x if groups == 1 else x.repeat_interleave(groups, dim=1)


def _split(x: Tensor, index: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """For each bucket, [examples, heads, length, width]."""
    parts = x.index_select(0, index).split([count * length for count, length in shapes])
    return [p.unflatten(0, shape).transpose(1, 2) for p, shape in zip(parts, shapes, strict=True)]


def _attend_padded(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, settings: Settings, bias: Bias | None
) -> Tensor:
    allowed = _allowed(q.shape[2], k.shape[2], lengths, settings)
    if settings.softcap or (settings.dropout and _refuses_dropout(q.device)):
        scores = (q * settings.scale) @ k.mT
        if settings.softcap:
            scores = torch.tanh(scores / settings.softcap) * settings.softcap
        if bias:
            scores = scores + bias(q, k)
        probs = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
        return F.dropout(probs, settings.dropout) @ v
    mask = bias(q, k).masked_fill(~allowed, -torch.inf) if bias else allowed
    # Not cuDNN's, which plans anew for each shape.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, mask, settings.dropout, scale=settings.scale)


def _refuses_dropout(device: torch.device) -> bool:
    """MPS does wherever no gradient is needed, as in a pass that is replayed (pytorch#184126)."""
    return device.type == "mps"


def _allowed(queries: int, keys: int, lengths: Tensor, settings: Settings) -> Tensor:
    """[examples, 1, queries or 1, keys]."""
    places = torch.arange(keys, device=lengths.device)
    allowed = places < lengths[:, None, None, None]
    behind = places[:queries, None] - places
    if settings.causal:
        allowed = allowed & (behind >= 0)
    if settings.window:  # padding sees itself at least, or its softmax would be NaN
        allowed = (allowed & (behind.abs() < settings.window)) | (behind == 0)
    return allowed
