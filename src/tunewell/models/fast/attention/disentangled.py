"""DeBERTa's attention on a packed batch. transformers offers no hook for it.

The plain model pads, and scores every token against all 512 or more relative positions. Here each
tile or bucket is scored against the distances that occur in it, and a skewed view takes the
gather's place.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tunewell.models.batch import to_device
from tunewell.models.context import ForwardContext
from tunewell.models.dropout import Masks
from tunewell.models.fast.attention import buckets, tiled, tiles
from tunewell.models.network import Network, compute_dtype


def applies(network: Network) -> bool:
    return network.core.config.model_type in ("deberta", "deberta-v2")


def install(network: Network) -> None:
    for name, module in network.core.named_modules():
        if type(module).__name__ == "DisentangledSelfAttention":
            network.patch(module, "forward", _forward(module, name, network.context))
    encoder = network.core.base_model.encoder
    for square in ("get_attention_mask", "get_rel_pos"):  # in the length of the whole pass
        network.patch(encoder, square, lambda *_: None)


def _forward(own: Any, name: str, context: ForwardContext) -> Callable[..., tuple[Tensor, None]]:
    scale = (own.attention_head_size * (1 + len({"c2p", "p2c"} & set(own.pos_att_type)))) ** -0.5
    is_relative = own.relative_attention and own.pos_att_type

    def forward(hidden: Tensor, *_: Any, rel_embeddings: Any, **__: Any) -> tuple[Tensor, None]:
        q, k, v = _projected(own, hidden[0].to(compute_dtype(hidden)))
        rate = own.dropout.p if own.training else 0.0
        bias = None
        if is_relative:
            longest = -(-max(context.batch.lengths) // tiles.ROUND_TO) * tiles.ROUND_TO
            bias = _PositionBias(own, own.pos_dropout(rel_embeddings), longest, scale)
        if q.device.type == "cpu":
            masks = Masks(context, name, rate) if rate else None
            mixed = _attend_in_tiles(q, k, v, context.batch.runs, scale, masks, bias)
        else:
            settings = buckets.Settings(causal=False, scale=1.0, dropout=rate)
            mixed = buckets.attend(q * scale, k, v, context.batch, settings, bias)
        return mixed.flatten(1)[None], None

    return forward


class _PositionBias:
    """What relative positions add to the scores: content to position, and position to content."""

    def __init__(self, own: Any, table: Tensor, longest: int, scale: float) -> None:
        self._keys, self._queries = _by_distance(own, table, longest)
        self._longest, self._scale = longest, scale

    def __call__(self, scaled_q: Tensor, k: Tensor) -> Tensor:
        """[examples, heads, length, width] to [examples, heads, length, length]."""
        near = slice(self._longest - k.shape[2], self._longest + k.shape[2])
        terms = []
        if self._keys is not None:
            terms.append(_skewed(scaled_q, self._keys[:, near]))
        if self._queries is not None:
            terms.append(_skewed(k, self._queries[:, near] * self._scale).mT)
        return sum(terms[1:], terms[0])


def _attend_in_tiles(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    runs: list[tuple[int, int]],
    scale: float,
    masks: Masks | None,
    bias: _PositionBias | None,
) -> Tensor:
    heads, width = q.shape[1:]
    tiling = tiles.tiling(tuple(runs), tiles.Form(heads, heads, most_rows=sys.maxsize), q.dtype)
    q, k, v = (tiled.into_tiles(each, tiling.keys) for each in (q, k, v))
    q, biases = q.mul_(scale), []
    if bias:
        sizes = [tile.queries.stop - tile.queries.start for tile in tiling.tiles]
        for tile, own_q, own_k in zip(tiling.tiles, q.split(sizes), k.split(sizes), strict=True):
            shape = *tile.shape[:3], width
            biases.append(bias(own_q.view(shape), own_k.view(shape)))
    return tiled.attend(tiling, q, k, v, masks, biases=biases)


def _projected(own: Any, x: Tensor) -> list[Tensor]:
    """Queries, keys and values, each [tokens, heads, width]."""
    split = own.num_attention_heads, -1
    if not hasattr(own, "in_proj"):
        return [f(x).unflatten(1, split) for f in (own.query_proj, own.key_proj, own.value_proj)]
    q, k, v = own.in_proj(x).unflatten(1, split).chunk(3, -1)
    return [q + own.q_bias.view(split).to(q.dtype), k, v + own.v_bias.view(split).to(v.dtype)]


def _by_distance(own: Any, table: Tensor, longest: int) -> list[Tensor | None]:
    """[heads, 2 * longest, width]: keys by falling distance, and queries by rising distance."""
    distances = torch.arange(-longest, longest + 1)
    if getattr(own, "position_buckets", 0) > 0:
        from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

        buckets = own.position_buckets, own.max_relative_positions
        distances = make_log_bucket_position(distances, *buckets).long()
    rows = (distances + len(table) // 2).clamp(0, len(table) - 1)
    used, rows = table[int(rows[0]) : int(rows[-1]) + 1], rows - rows[0]
    if hasattr(own, "in_proj"):
        keys, queries = "pos_proj", "pos_q_proj"
    elif own.share_att_key:
        keys, queries = "key_proj", "query_proj"
    else:
        keys, queries = "pos_key_proj", "pos_query_proj"

    def projected(kind: str, layer: str, order: Tensor) -> Tensor | None:
        if kind not in own.pos_att_type:
            return None
        places = to_device(order.numpy(), table.device)
        ordered: Tensor = getattr(own, layer)(used).index_select(0, places)
        return ordered.unflatten(1, (own.num_attention_heads, -1)).transpose(0, 1)

    return [projected("c2p", keys, rows[1:].flip(0)), projected("p2c", queries, rows[:-1])]


def _skewed(rows: Tensor, by_distance: Tensor) -> Tensor:
    """Row i's scores against the distances from `length - i` on."""
    count, heads, length, _ = rows.shape
    scores = rows @ by_distance.mT
    strides = *scores.stride()[:2], 2 * length - 1, 1
    return scores.as_strided((count, heads, length, length), strides, length)
