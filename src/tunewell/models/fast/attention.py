"""Attention within each example of a packed batch, as a transformers attention function."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.models.batch import Batch
from tunewell.models.dropout import Masks
from tunewell.models.fast import flash, fused, tiled, tiles
from tunewell.models.flight import Flight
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
    flight: Flight
    flight, name = module.packed_site
    flight.saw_window |= sliding_window is not None
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    dtype = compute_dtype(value)
    q, k, v = (t.squeeze(0).transpose(0, 1).to(dtype) for t in (query, key, value))
    about = flight.batch, dropout, causal, scale, sliding_window
    if not softcap and flash.applies(v) and flash.is_sound(q, k, causal, sliding_window, by_run):
        return flash.attend(q, k, v, *about)[None], None
    if q.device.type != "cpu":
        return by_run(q, k, v, *about, softcap)[None], None
    masks = Masks(flight, name, dropout) if dropout else None
    if flight.fused and not softcap and fused.applies(q, k, v):
        work = fused.Work(flight.batch, masks, causal, scale, sliding_window)
        return fused.attend(work, q, k, v)[None], None
    form = tiles.Form(q.shape[1], k.shape[1], causal, sliding_window, len(q) != len(k))
    tiling = tiles.tiling(tuple(flight.batch.runs), form, dtype)
    q = tiled.into_tiles(q, tiling.queries).mul_(scale)
    k, v = (tiled.into_tiles(t, tiling.keys) for t in (k, v))
    return tiled.attend(tiling, q, k, v, masks, softcap)[None], None


def by_run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: Batch,
    dropout: float,
    causal: bool,
    scale: float,
    sliding_window: int | None,
    softcap: float | None = None,
) -> Tensor:
    """[tokens, heads, width], in a call for each run of examples of one length."""
    runs = batch.runs
    sizes = [length * count for length, count in runs]
    query_sizes = sizes if len(query) == len(key) else [count for _, count in runs]
    parts = query.split(query_sizes), key.split(sizes), value.split(sizes)
    mixed = []
    for (length, count), *tensors in zip(runs, *parts, strict=True):
        q, k, v = (t.unflatten(0, (count, -1)).transpose(1, 2) for t in tensors)
        window = sliding_window if sliding_window and sliding_window < length else None
        allowed = _allowed(q, length, causal, window) if window or (causal and softcap) else None
        if softcap:
            out = F.dropout(_chances(q * scale, k, allowed, softcap), dropout) @ _shared_heads(v, q)
        else:
            out = F.scaled_dot_product_attention(
                q, k, v, allowed, dropout, causal and allowed is None,
                scale=scale, enable_gqa=q.shape[1] != k.shape[1],
            )  # fmt: skip
        mixed.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(mixed)


def _allowed(q: Tensor, length: int, causal: bool, window: int | None) -> Tensor:
    places = torch.arange(length, device=q.device)
    distance = places[: q.shape[2], None] - places
    allowed = distance.abs() < (window or length)
    return allowed & (distance >= 0) if causal else allowed


def _chances(q: Tensor, k: Tensor, allowed: Tensor | None, softcap: float) -> Tensor:
    scores = torch.tanh(q @ _shared_heads(k, q).transpose(2, 3) / softcap) * softcap
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -torch.inf)
    return scores.softmax(-1)


def _shared_heads(x: Tensor, q: Tensor) -> Tensor:
    groups = q.shape[1] // x.shape[1]
    return x if groups == 1 else x.repeat_interleave(groups, dim=1)
