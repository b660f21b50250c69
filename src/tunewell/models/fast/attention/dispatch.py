"""The attention function that we register with transformers. It picks a kernel for the device."""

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
    """Attend within each example of the packed batch, by transformers' attention interface.

    The inputs are [1, heads, tokens, width], and the result is [1, tokens, heads, width]. `query`
    may instead hold only each example's first token. `attention_mask` is not used: the examples'
    lengths come from the `ForwardContext`.
    """
    context: ForwardContext
    context, name = module.packed_site
    if sliding_window is not None:
        context.saw_window = True
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if scaling is None:
        scaling = query.shape[-1] ** -0.5
    dtype = compute_dtype(value)
    # Each [tokens, heads, width].
    q, k, v = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (query, key, value))

    if q.device.type != "cpu":
        settings = buckets.Settings(is_causal, scaling, dropout, sliding_window, softcap)
        kernel = varlen.kernel_for(q, k, v, settings) or buckets.attend
        return kernel(q, k, v, context.batch, settings)[None], None

    masks = Masks(context, name, dropout) if dropout else None
    if context.fused and not softcap and fused.applies(q, k, v):
        work = fused.Work(context.batch, masks, is_causal, scaling, sliding_window)
        return fused.attend(work, q, k, v)[None], None

    form = tiles.Form(
        heads=q.shape[1],
        key_heads=k.shape[1],
        causal=is_causal,
        window=sliding_window,
        first_only=len(q) != len(k),
    )
    tiling = tiles.tiling(tuple(context.batch.runs), form, dtype)
    q = tiled.into_tiles(q, tiling.queries).mul_(scaling)
    k = tiled.into_tiles(k, tiling.keys)
    v = tiled.into_tiles(v, tiling.keys)
    return tiled.attend(tiling, q, k, v, masks, softcap)[None], None
