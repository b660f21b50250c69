"""DeBERTa's disentangled attention on a packed batch. transformers offers no hook for it.

The plain model pads, and scores every token against all 512 or more relative positions. Here each
tile or bucket is scored against the distances that occur in it, and a strided view takes the
place of the gather.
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
    """Return whether the model is a DeBERTa, which needs its own packed attention."""
    return network.core.config.model_type in ("deberta", "deberta-v2")


def install(network: Network) -> None:
    """Patch every attention module of a DeBERTa to read packed batches."""
    for name, module in network.core.named_modules():
        if type(module).__name__ == "DisentangledSelfAttention":
            network.patch(module, "forward", _make_forward(module, name, network.context))
    # These two would each build a [tokens, tokens] matrix for the whole packed batch.
    encoder = network.core.base_model.encoder
    for method in ("get_attention_mask", "get_rel_pos"):
        network.patch(encoder, method, lambda *_: None)


def _make_forward(
    module: Any, name: str, context: ForwardContext
) -> Callable[..., tuple[Tensor, None]]:
    # A score sums content to content, and perhaps content to position and position to content.
    num_terms = 1 + len({"c2p", "p2c"} & set(module.pos_att_type))
    scale = (module.attention_head_size * num_terms) ** -0.5
    is_relative = module.relative_attention and module.pos_att_type

    def forward(hidden: Tensor, *_: Any, rel_embeddings: Any, **__: Any) -> tuple[Tensor, None]:
        """Compute packed self-attention. `hidden` and the result are [1, tokens, hidden size]."""
        q, k, v = _project_qkv(module, hidden[0].to(compute_dtype(hidden)))
        rate = module.dropout.p if module.training else 0.0
        bias = None
        if is_relative:
            longest = tiles.round_up(max(context.batch.lengths))
            bias = _PositionBias(module, module.pos_dropout(rel_embeddings), longest, scale)
        if q.device.type == "cpu":
            masks = Masks(context, name, rate) if rate else None
            out = _attend_in_tiles(q, k, v, context.batch.runs, scale, masks, bias)
        else:
            settings = buckets.Settings(causal=False, scale=1.0, dropout=rate)
            out = buckets.attend(q * scale, k, v, context.batch, settings, bias)
        return out.flatten(1)[None], None

    return forward


class _PositionBias:
    """What relative positions add to the scores: content to position, and position to content."""

    def __init__(self, module: Any, table: Tensor, longest: int, scale: float) -> None:
        """Project `table`, the relative position embeddings of shape [positions, hidden size]."""
        self._longest = longest
        self._scale = scale
        rows = _table_rows(module, len(table), longest)
        # Only the part of the table that these distances reach is projected.
        table = table[int(rows[0]) : int(rows[-1]) + 1]
        rows = rows - rows[0]
        key_layer, query_layer = _position_layers(module)

        def project(layer: str, order: Tensor) -> Tensor:
            index = to_device(order.numpy(), table.device)
            projected: Tensor = getattr(module, layer)(table).index_select(0, index)
            return projected.unflatten(1, (module.num_attention_heads, -1)).transpose(0, 1)

        # Each [heads, 2 * longest, width]: keys by falling distance, and queries by rising.
        self._keys = self._queries = None
        if "c2p" in module.pos_att_type:
            self._keys = project(key_layer, rows[1:].flip(0))
        if "p2c" in module.pos_att_type:
            self._queries = project(query_layer, rows[:-1])

    def __call__(self, scaled_q: Tensor, k: Tensor) -> Tensor:
        """Return the bias to add to the attention scores, [examples, heads, length, length].

        The queries and the keys are [examples, heads, length, width].
        """
        length = k.shape[2]
        in_reach = slice(self._longest - length, self._longest + length)
        terms = []
        if self._keys is not None:
            terms.append(_relative_scores(scaled_q, self._keys[:, in_reach]))
        if self._queries is not None:
            terms.append(_relative_scores(k, self._queries[:, in_reach] * self._scale).mT)
        return sum(terms[1:], start=terms[0])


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
    # No example is cut, so a tile's bias is square, and queries and keys lie in the same order.
    form = tiles.Form(heads, heads, max_rows=sys.maxsize)
    tiling = tiles.tiling(tuple(runs), form, q.dtype)
    q, k, v = (tiled.into_tiles(x, tiling.keys) for x in (q, k, v))
    q = q.mul_(scale)
    biases = []
    if bias:
        sizes = [tile.query_rows.stop - tile.query_rows.start for tile in tiling.tiles]
        for tile, tile_q, tile_k in zip(tiling.tiles, q.split(sizes), k.split(sizes), strict=True):
            shape = (*tile.shape[:3], width)  # [examples, heads, length, width]
            biases.append(bias(tile_q.view(shape), tile_k.view(shape)))
    return tiled.attend(tiling, q, k, v, masks, biases=biases)


def _is_version_1(module: Any) -> bool:
    return hasattr(module, "in_proj")


def _project_qkv(module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn [tokens, hidden size] into queries, keys and values, each [tokens, heads, width]."""
    by_head = (module.num_attention_heads, -1)
    if _is_version_1(module):
        q, k, v = module.in_proj(x).unflatten(1, by_head).chunk(3, -1)
        q = q + module.q_bias.view(by_head).to(q.dtype)
        v = v + module.v_bias.view(by_head).to(v.dtype)
    else:
        q = module.query_proj(x).unflatten(1, by_head)
        k = module.key_proj(x).unflatten(1, by_head)
        v = module.value_proj(x).unflatten(1, by_head)
    return q, k, v


def _position_layers(module: Any) -> tuple[str, str]:
    """Return the names of the layers that project positions to keys, and to queries."""
    if _is_version_1(module):
        return "pos_proj", "pos_q_proj"
    if module.share_att_key:
        return "key_proj", "query_proj"
    return "pos_key_proj", "pos_query_proj"


def _table_rows(module: Any, table_size: int, longest: int) -> Tensor:
    """Return the position table's row index for each distance from -longest to longest."""
    distances = torch.arange(-longest, longest + 1)
    if getattr(module, "position_buckets", 0) > 0:
        from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

        distances = make_log_bucket_position(
            distances, module.position_buckets, module.max_relative_positions
        ).long()
    return (distances + table_size // 2).clamp(0, table_size - 1)


def _relative_scores(x: Tensor, by_distance: Tensor) -> Tensor:
    """Return [examples, heads, length, length], with `x[i] . by_distance[length - i + j]` at i, j.

    `x` is [examples, heads, length, width], and `by_distance` is [heads, 2 * length, width].
    """
    examples, heads, length, _ = x.shape
    scores = x @ by_distance.mT  # [examples, heads, length, 2 * length]
    # With a stride one short of a row, each row of the view begins one column further left.
    strides = (*scores.stride()[:2], 2 * length - 1, 1)
    return scores.as_strided((examples, heads, length, length), strides, length)
