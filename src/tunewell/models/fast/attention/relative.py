"""Attention with a learned bias for each distance, as in T5 and MPNet, on a packed batch.

The linear layers see no padding. Within attention, examples of like length are padded together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.models.batch import Batch, to_device
from tunewell.models.context import ForwardContext
from tunewell.models.dropout import Masks
from tunewell.models.network import Network

# The scores that padding may add to a group, for each head. Beyond that a new group is cheaper.
MAX_WASTE = {"cpu": 4096, "other": 2**18}


def applies(network: Network) -> bool:
    """Return whether the model is an MPNet, or a T5 that generates text."""
    model_type = network.core.config.model_type
    if model_type in ("t5", "mt5"):
        return network.head.is_generative
    return bool(model_type == "mpnet")


def install(network: Network) -> None:
    """Patch the attention modules of a T5 or an MPNet to read packed batches."""
    context = network.context
    for name, module in network.core.named_modules():
        kind = type(module).__name__
        if kind in ("T5Attention", "MT5Attention"):
            network.patch(module, "forward", _make_t5_forward(module, name, context))
        elif kind == "MPNetSelfAttention":
            network.patch(module, "forward", _make_mpnet_forward(module, name, context))
        elif kind == "MPNetEncoder":
            network.patch(module, "compute_position_bias", _make_mpnet_bias(module, context))


def _make_t5_forward(module: Any, name: str, context: ForwardContext) -> Callable[..., Any]:
    def forward(
        hidden: Tensor, key_value_states: Any = None, position_bias: Any = None, **_: Any
    ) -> tuple[Tensor, Tensor | None, None]:
        queries = keys = context.batch
        attended = hidden
        if key_value_states is not None:
            assert queries.source is not None
            keys = queries.source
            attended = key_value_states
        if position_bias is None and module.has_relative_attention_bias:
            longest = max(queries.lengths)
            position_bias = module.compute_bias(longest, longest, hidden.device)
        q, k, v = (
            x.squeeze(0).unflatten(1, (module.n_heads, -1))
            for x in (module.q(hidden), module.k(attended), module.v(attended))
        )
        layout = _Layout.of(queries, keys, is_causal=module.is_decoder and keys is queries)
        rate = module.dropout if module.training else 0.0
        mixed = layout.attend(q, k, v, position_bias, rate, _masks(context, name, rate))
        return module.o(mixed[None]), position_bias, None

    return forward


def _make_mpnet_forward(module: Any, name: str, context: ForwardContext) -> Callable[..., Any]:
    def forward(hidden: Tensor, _mask: Any, position_bias: Tensor, **_: Any) -> tuple[Tensor]:
        q, k, v = (
            layer(hidden).squeeze(0).unflatten(1, (module.num_attention_heads, -1))
            for layer in (module.q, module.k, module.v)
        )
        layout = _Layout.of(context.batch, context.batch, is_causal=False)
        rate = module.dropout.p if module.training else 0.0
        q = q * module.attention_head_size**-0.5
        mixed = layout.attend(q, k, v, position_bias, rate, _masks(context, name, rate))
        return (module.o(mixed[None]),)

    return forward


def _make_mpnet_bias(encoder: Any, context: ForwardContext) -> Callable[[Tensor], Tensor]:
    plain = encoder.compute_position_bias
    return lambda hidden: plain(hidden[:, : max(context.batch.lengths)])


def _masks(context: ForwardContext, name: str, rate: float) -> Masks | None:
    return Masks(context, name, rate) if rate and context.batch.device == "cpu" else None


@dataclass
class _Group:
    """Some segments, padded to one shape. Padding repeats a segment's last token."""

    segments: np.ndarray
    query_lengths: np.ndarray
    key_lengths: np.ndarray
    hidden_keys: Tensor | None  # [segments, 1, 1 or queries, keys]: -inf where a key is not seen

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.segments), int(self.query_lengths.max()), int(self.key_lengths.max())

    def dropout_starts(self, masks: Masks, heads: int) -> Tensor:
        """Return each score row's offset in `Masks.strip`, [segments, heads, queries].

        An example's dropout masks don't depend on its padding.
        """
        queries, keys = (
            torch.from_numpy(lengths)[:, None, None]
            for lengths in (self.query_lengths, self.key_lengths)
        )
        rows = torch.arange(heads)[:, None] * queries + torch.arange(self.shape[1])
        return masks.segment_starts[self.segments, None, None] + rows * keys


class _Layout:
    """How a batch's sequences are padded in groups of similar length. All layers share it."""

    @classmethod
    def of(cls, queries: Batch, keys: Batch, is_causal: bool) -> "_Layout":
        """Return the layout for these batches, which is built once and cached on `queries`."""
        name = "self_attention_layout" if keys is queries else "cross_attention_layout"
        if name not in vars(queries):
            vars(queries)[name] = cls(queries, keys, is_causal)
        layout: _Layout = vars(queries)[name]
        return layout

    def __init__(self, queries: Batch, keys: Batch, is_causal: bool) -> None:
        device = queries.device
        query_lengths = np.array(queries.lengths)
        key_lengths = np.array(keys.lengths)
        max_waste = MAX_WASTE["cpu" if device == "cpu" else "other"]
        self.groups = []
        query_rows = []
        key_rows = []
        is_real = []
        for segments in _group(query_lengths, key_lengths, max_waste):
            rows, real_queries = _padded_rows(query_lengths, segments)
            query_rows.append(rows)
            is_real.append(real_queries.ravel())
            rows, real_keys = _padded_rows(key_lengths, segments)
            key_rows.append(rows)
            is_seen = real_keys[:, None, None, :]
            if is_causal:  # The causal mask also hides all padding from the real queries.
                is_seen = np.tri(real_keys.shape[1], dtype=bool)[None, None]
            hidden = np.where(is_seen, np.float32(0), np.float32(-np.inf))
            self.groups.append(
                _Group(
                    segments,
                    query_lengths[segments],
                    key_lengths[segments],
                    None if is_seen.all() else to_device(hidden, device),
                )
            )
        real_places = np.flatnonzero(np.concatenate(is_real))
        all_query_rows = np.concatenate(query_rows)
        self._query_rows = to_device(all_query_rows, device)
        self._key_rows = to_device(np.concatenate(key_rows), device)
        self._back = to_device(real_places[np.argsort(all_query_rows[real_places])], device)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, rate: float, masks: Masks | None
    ) -> Tensor:
        """Compute attention with an additive position bias, in groups of padded segments.

        The inputs are [tokens, heads, width], and `q` is already scaled. `bias` is [1, heads,
        longest, longest]. The result is [tokens, heads * width].
        """
        parts = []
        padded = self._pad(q, is_query=True), self._pad(k), self._pad(v)
        for group, own_q, own_k, own_v in zip(self.groups, *padded, strict=True):
            _, queries, keys = group.shape
            added = group.hidden_keys
            if bias is not None:
                own_bias = bias[:, :, :queries, :keys]
                added = own_bias if added is None else own_bias + added
            if q.is_cpu:
                scores = own_q @ own_k.mT
                probs = (scores if added is None else scores + added).softmax(-1).to(v.dtype)
                if masks:
                    probs = masks.drop(probs, group.dropout_starts(masks, q.shape[1]))
                mixed = probs @ own_v
            else:
                added = None if added is None else added.to(q.dtype)
                mixed = F.scaled_dot_product_attention(own_q, own_k, own_v, added, rate, scale=1.0)
            parts.append(mixed.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(parts).index_select(0, self._back)

    def _pad(self, x: Tensor, *, is_query: bool = False) -> list[Tensor]:
        """Gather packed `x` into one padded [segments, heads, longest, width] for each group."""
        shapes = [(g.shape[0], g.shape[1 if is_query else 2]) for g in self.groups]
        rows = x.index_select(0, self._query_rows if is_query else self._key_rows)
        parts = rows.split([count * longest for count, longest in shapes])
        return [
            p.unflatten(0, shape).transpose(1, 2) for p, shape in zip(parts, shapes, strict=True)
        ]


def _group(query_lengths: np.ndarray, key_lengths: np.ndarray, max_waste: int) -> list[np.ndarray]:
    """Group sequences of similar length, so that padding wastes at most `max_waste` scores.

    The sequences with the most keys come first. Each group is an array of their indices.
    """
    groups: list[list[int]] = [[]]
    for segment in np.argsort(-key_lengths, kind="stable").tolist():
        members = [*groups[-1], segment]
        queries = query_lengths[members]
        keys = key_lengths[members]
        if len(members) * queries.max() * keys.max() - queries @ keys > max_waste:
            groups.append([segment])
        else:
            groups[-1] = members
    return [np.array(group) for group in groups]


def _padded_rows(lengths: np.ndarray, segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices that gather packed rows into a padded batch, and its padding mask.

    The indices are flat. The mask is [segments, longest], and is true at real tokens.
    """
    starts = (np.cumsum(lengths) - lengths)[segments, None]
    own = lengths[segments, None]
    places = np.arange(own.max())
    return (starts + np.minimum(places, own - 1)).ravel(), places < own
