"""Attention within each example of a packed batch, as a transformers attention function."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.models.batch import Batch
from tunewell.models.dropout import Masks, as_factor
from tunewell.models.fast import flash
from tunewell.models.flight import Flight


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
    masks = Masks(flight, name, dropout) if dropout and query.device.type == "cpu" else None

    q, k, v = (t.squeeze(0).transpose(0, 1).to(value.dtype) for t in (query, key, value))
    about = flight.batch, dropout, causal, scale, sliding_window
    if (
        softcap is None
        and flash.applies(v)
        and flash.is_sound(q, k, causal, sliding_window, by_run)
    ):
        return flash.attend(q, k, v, *about)[None], None
    return by_run(q, k, v, *about, softcap, masks)[None], None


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
    masks: Masks | None = None,
) -> Tensor:
    """[tokens, heads, width], in a call for each run of examples of one length."""
    runs = batch.runs
    sizes = [length * count for length, count in runs]
    query_sizes = sizes if len(query) == len(key) else [count for _, count in runs]
    parts = query.split(query_sizes), key.split(sizes), value.split(sizes)
    mixed, row = [], 0
    for (length, count), *tensors in zip(runs, *parts, strict=True):
        q, k, v = (t.unflatten(0, (count, -1)).transpose(1, 2) for t in tensors)
        window = sliding_window if sliding_window and sliding_window < length else None
        by_hand = masks is not None or softcap is not None
        allowed = _allowed(q, length, causal, window) if window or (causal and by_hand) else None
        if by_hand:
            chances = _chances(q * scale, k, allowed, softcap)
            if masks:
                keep = np.empty(chances.shape, dtype=bool)
                for index in range(count):
                    masks.draw(keep[index], row + index)
                chances = chances * as_factor(keep, chances)
            else:
                chances = F.dropout(chances, dropout)
            out = chances @ _shared_heads(v, q)
        else:
            out = F.scaled_dot_product_attention(
                q, k, v, allowed, dropout, causal and allowed is None,
                scale=scale, enable_gqa=q.shape[1] != k.shape[1],
            )  # fmt: skip
        mixed.append(out.transpose(1, 2).flatten(0, 1))
        row += count
    joined = torch.cat(mixed)
    return joined.mul_(masks.scale) if masks else joined


def _allowed(q: Tensor, length: int, causal: bool, window: int | None) -> Tensor:
    places = torch.arange(length, device=q.device)
    distance = places[: q.shape[2], None] - places
    allowed = distance.abs() < (window or length)
    return allowed & (distance >= 0) if causal else allowed


def _chances(q: Tensor, k: Tensor, allowed: Tensor | None, softcap: float | None) -> Tensor:
    scores = q @ _shared_heads(k, q).transpose(2, 3)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -torch.inf)
    return scores.softmax(-1)


def _shared_heads(x: Tensor, q: Tensor) -> Tensor:
    groups = q.shape[1] // x.shape[1]
    return x if groups == 1 else x.repeat_interleave(groups, dim=1)
