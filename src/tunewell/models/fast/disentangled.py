"""DeBERTa's attention on a packed batch, on a CPU. transformers offers no hook for it.

The plain model pads, and scores every token against all 512 or more relative positions. Here each
tile is scored against the distances that occur in it, and a skewed view takes the gather's place.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tunewell.models.dropout import Masks
from tunewell.models.fast import tiled, tiles
from tunewell.models.flight import Flight
from tunewell.models.network import Network, compute_dtype


def applies(network: Network) -> bool:
    return network.on_cpu and network.core.config.model_type in ("deberta", "deberta-v2")


def install(network: Network) -> None:
    for name, module in network.core.named_modules():
        if type(module).__name__ == "DisentangledSelfAttention":
            network.patch(module, "forward", _forward(module, name, network.flight))
    encoder = network.core.base_model.encoder
    for square in ("get_attention_mask", "get_rel_pos"):  # in the length of the whole pass
        network.patch(encoder, square, lambda *_: None)


def _forward(own: Any, name: str, flight: Flight) -> Callable[..., tuple[Tensor, None]]:
    heads, kinds = own.num_attention_heads, own.pos_att_type
    scale = (own.attention_head_size * (1 + len({"c2p", "p2c"} & set(kinds)))) ** -0.5
    form = tiles.Form(heads, heads, most_rows=sys.maxsize)

    def forward(hidden: Tensor, *_: Any, rel_embeddings: Any, **__: Any) -> tuple[Tensor, None]:
        dtype = compute_dtype(hidden)
        tiling = tiles.tiling(tuple(flight.batch.runs), form, dtype)
        q, k, v = (tiled.into_tiles(t, tiling.keys) for t in _projected(own, hidden[0].to(dtype)))
        q, biases = q.mul_(scale), []
        if own.relative_attention and kinds:
            longest = tiling.tiles[-1].length
            keys, queries = _by_distance(own, own.pos_dropout(rel_embeddings), longest)
            sizes = [tile.queries.stop - tile.queries.start for tile in tiling.tiles]
            for tile, own_q, own_k in zip(
                tiling.tiles, q.split(sizes), k.split(sizes), strict=True
            ):
                near = slice(longest - tile.length, longest + tile.length)
                terms = [] if keys is None else [_skewed(own_q, keys[:, near], tile)]
                if queries is not None:
                    terms.append(_skewed(own_k, queries[:, near] * scale, tile).mT)
                biases.append(sum(terms[1:], terms[0]))
        masks = Masks(flight, name, own.dropout.p) if own.training and own.dropout.p else None
        return tiled.attend(tiling, q, k, v, masks, biases=biases).flatten(1)[None], None

    return forward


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
        ordered: Tensor = getattr(own, layer)(used).index_select(0, order)
        return ordered.unflatten(1, (own.num_attention_heads, -1)).transpose(0, 1)

    return [projected("c2p", keys, rows[1:].flip(0)), projected("p2c", queries, rows[:-1])]


def _skewed(rows: Tensor, by_distance: Tensor, tile: tiles.Tile) -> Tensor:
    """Row i's scores against the distances from `length - i` on."""
    count, heads, length, _ = tile.shape
    scores = rows.view(count, heads, length, -1) @ by_distance.mT
    return scores.as_strided(tile.shape, (*scores.stride()[:2], 2 * length - 1, 1), length)
