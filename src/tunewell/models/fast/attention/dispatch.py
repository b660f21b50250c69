"""Attention within each example of a packed batch, as a transformers attention function."""

from typing import Any

from torch import Tensor

from tunewell.models.context import ForwardContext
from tunewell.models.dropout import Masks
from tunewell.models.fast.attention import buckets, fused, tiled, tiles, varlen
from tunewell.models.network import compute_dtype


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, width] to [1, tokens, heads, width].

    `query` may instead hold each example's first token alone.
    """
    context: ForwardContext
    context, name = module.packed_site
    context.saw_window |= sliding_window is not None
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    dtype = compute_dtype(value)
    q, k, v = (t.squeeze(0).transpose(0, 1).to(dtype) for t in (query, key, value))
    if q.device.type != "cpu":
        settings = buckets.Settings(causal, scale, dropout, sliding_window, softcap)
        attend_packed = varlen.kernel_for(q, k, v, settings) or buckets.attend
        return attend_packed(q, k, v, context.batch, settings)[None], None
    masks = Masks(context, name, dropout) if dropout else None
    if context.fused and not softcap and fused.applies(q, k, v):
        work = fused.Work(context.batch, masks, causal, scale, sliding_window)
        return fused.attend(work, q, k, v)[None], None
    form = tiles.Form(q.shape[1], k.shape[1], causal, sliding_window, len(q) != len(k))
    tiling = tiles.tiling(tuple(context.batch.runs), form, dtype)
    q = tiled.into_tiles(q, tiling.queries).mul_(scale)
    k, v = (tiled.into_tiles(t, tiling.keys) for t in (k, v))
    return tiled.attend(tiling, q, k, v, masks, softcap)[None], None
