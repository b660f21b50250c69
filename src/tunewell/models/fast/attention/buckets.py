"""Attention on a packed batch, in padded buckets, for when no kernel takes the batch whole.

That is so on Apple's GPU, and on NVIDIA's with a soft cap, a bias, or an encoder's sliding window
without flash attention. Examples are padded to the next power of two, and those of one padded
length are a bucket, which takes one call. So a layer makes a few calls, however many lengths there
are, and only attention sees any padding.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tunewell.models.batch import Batch, to_device
from tunewell.models.fast.attention.tiles import round_up

MIN_LENGTH = 32
# Takes a bucket's queries and keys, and returns its scores' bias: [examples, heads, queries, keys].
Bias = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Settings:
    """The options of one attention call."""

    causal: bool
    scale: float
    dropout: float = 0.0
    window: int | None = None  # a token sees those that are fewer than this many positions away
    softcap: float | None = None


class _Shape(NamedTuple):
    """The size of one bucket, which is a group of examples padded to the same length."""

    examples: int
    length: int  # with padding


@dataclass(frozen=True)
class _Layout:
    """How the examples of a packed batch are divided among padded buckets."""

    shapes: list[_Shape]
    lengths: list[Tensor]  # for each bucket, [examples]: without padding
    # Indices that gather the packed batch into the buckets, end to end, and gather it back.
    tokens_in: Tensor  # [padded tokens]; padding repeats an example's last token
    tokens_out: Tensor  # [tokens]
    examples_in: Tensor  # [examples]
    examples_out: Tensor  # [examples]


@functools.lru_cache(maxsize=2)  # all layers of a micro-batch share one
def _make_layout(example_lengths: tuple[int, ...], device: torch.device) -> _Layout:
    lengths = np.array(example_lengths)
    starts = np.cumsum(lengths) - lengths
    powers_of_two = np.maximum(MIN_LENGTH, 2 ** np.ceil(np.log2(lengths)).astype(np.int64))
    padded_lengths = np.minimum(powers_of_two, round_up(lengths.max()))
    order = np.argsort(padded_lengths, kind="stable")
    tokens_in = np.concatenate(
        [starts[i] + np.minimum(np.arange(padded_lengths[i]), lengths[i] - 1) for i in order]
    )
    _, tokens_out = np.unique(tokens_in, return_index=True)  # where each token first occurs
    bucket_lengths, counts = np.unique(padded_lengths, return_counts=True)
    return _Layout(
        shapes=[_Shape(int(n), int(size)) for n, size in zip(counts, bucket_lengths, strict=True)],
        lengths=list(to_device(lengths[order], device).split(counts.tolist())),
        tokens_in=to_device(tokens_in, device),
        tokens_out=to_device(tokens_out, device),
        examples_in=to_device(order, device),
        examples_out=to_device(np.argsort(order), device),
    )


def attend(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, settings: Settings, bias: Bias | None = None
) -> Tensor:
    """Attend within each example. The inputs and the result are [tokens, heads, width].

    `q` may instead hold only each example's first token, and then so does the result.
    """
    layout = _make_layout(tuple(batch.lengths), q.device)
    if len(q) == len(k):
        queries = _into_buckets(q, layout.tokens_in, layout.shapes)
        index_back = layout.tokens_out
    else:
        shapes = [_Shape(shape.examples, 1) for shape in layout.shapes]
        queries = _into_buckets(q, layout.examples_in, shapes)
        index_back = layout.examples_out
    keys = _into_buckets(repeat_heads(k, q), layout.tokens_in, layout.shapes)
    values = _into_buckets(repeat_heads(v, q), layout.tokens_in, layout.shapes)
    outputs = [  # each [examples * length, heads, width]
        _attend_padded(*bucket, settings, bias).transpose(1, 2).flatten(0, 1)
        for bucket in zip(queries, keys, values, layout.lengths, strict=True)
    ]
    return torch.cat(outputs).index_select(0, index_back)


def repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    """Repeat key or value heads to match `q`'s. `enable_gqa` would rule out the fused kernel."""
    repeats = q.shape[1] // x.shape[1]
    return x if repeats == 1 else x.repeat_interleave(repeats, dim=1)


def _into_buckets(x: Tensor, index: Tensor, shapes: list[_Shape]) -> list[Tensor]:
    """Turn [tokens, heads, width] into [examples, heads, length, width] for each bucket."""
    parts = x.index_select(0, index).split([shape.examples * shape.length for shape in shapes])
    return [
        part.unflatten(0, tuple(shape)).transpose(1, 2)
        for part, shape in zip(parts, shapes, strict=True)
    ]


def _attend_padded(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, settings: Settings, bias: Bias | None
) -> Tensor:
    """Attend in one bucket. The inputs and the result are [examples, heads, length, width]."""
    allowed = _attention_mask(q.shape[2], k.shape[2], lengths, settings)
    if settings.softcap or (settings.dropout and _refuses_dropout(q.device)):
        scores = (q * settings.scale) @ k.mT  # [examples, heads, queries, keys]
        if settings.softcap:
            scores = torch.tanh(scores / settings.softcap) * settings.softcap
        if bias:
            scores = scores + bias(q, k)
        probs = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
        return F.dropout(probs, settings.dropout) @ v
    mask = allowed
    if bias:
        mask = bias(q, k).masked_fill(~allowed, -torch.inf)
    # Not cuDNN's kernel, which plans anew for each shape.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, mask, settings.dropout, scale=settings.scale)


def _refuses_dropout(device: torch.device) -> bool:
    """Return whether a device's attention kernel may refuse dropout.

    MPS refuses it where no gradient is needed, as in gradient caching (pytorch#184126).
    """
    return device.type == "mps"


def _attention_mask(queries: int, keys: int, lengths: Tensor, settings: Settings) -> Tensor:
    """Return a mask that is true where a query may see a key, [examples, 1, queries or 1, keys]."""
    positions = torch.arange(keys, device=lengths.device)
    allowed = positions < lengths[:, None, None, None]
    distance = positions[:queries, None] - positions
    if settings.causal:
        allowed = allowed & (distance >= 0)
    if settings.window:  # padding sees itself at least, or its softmax would be NaN
        allowed = (allowed & (distance.abs() < settings.window)) | (distance == 0)
    return allowed
