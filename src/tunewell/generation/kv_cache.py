"""Reads prompts into a cache of keys and values, with less work than one padded batch takes.

What the prompts start with is read once, the rest in groups of similar length, and the cache then
grows in place. Rows are always padded on the left, as in `generate`.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

# A forward pass takes about as long to start as it takes for this many tokens.
TOKENS_A_PASS = {"cpu": 48}
TOKENS_A_PASS_ELSEWHERE = 1024
SPARE_TOKENS = 64  # by which a cache grows at a time


class GrowingLayer(DynamicLayer):
    """Keeps spare room, where `DynamicLayer` copies all of itself for each new token."""

    _layer_type = None  # or transformers would register it for all models

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys, self.values = keys, values  # [rows, heads, tokens, width]
        self._room = keys, values

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        if end > self._room[0].shape[2]:
            spare = (0, 0, 0, end - start + SPARE_TOKENS)
            self._room = F.pad(self.keys, spare), F.pad(self.values, spare)
        all_keys, all_values = self._room
        all_keys[:, :, start:end], all_values[:, :, start:end] = keys, values
        self.keys, self.values = all_keys[:, :, :end], all_values[:, :, :end]
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        length = self.keys.shape[2]
        self._room = self._room[0][rows], self._room[1][rows]
        self.keys, self.values = (each[:, :, :length] for each in self._room)


def forward(model: Any, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
    """Returns the next token's logits and the cache. `mask` covers the cached tokens too."""
    output = model(
        input_ids=ids,
        attention_mask=mask,
        position_ids=_positions(mask)[:, -ids.shape[1] :],
        cache=cache,
        use_cache=True,
        logits_to_keep=1,
    )
    return output.logits[:, -1], output.cache


def prefill(
    model: Any, prompts: list[tuple[int, ...]], ids: Tensor, mask: Tensor
) -> tuple[Tensor, Any, Tensor]:
    """Like `forward` on the padded `ids` of the `prompts`, which are sorted by length.

    Returns the next token's logits, the cache, and the mask of the cached tokens.
    """
    if not _has_plain_cache(model):
        return *forward(model, ids, mask, None), mask
    tokens_a_pass = TOKENS_A_PASS.get(ids.device.type, TOKENS_A_PASS_ELSEWHERE)
    lengths = [len(prompt) for prompt in prompts]
    shared = min(len(os.path.commonprefix(prompts)), lengths[0] - 1)
    if shared * (len(prompts) - 1) <= tokens_a_pass:
        shared = 0
    if shared:  # the last row has no padding
        _, prefix = forward(model, ids[-1:, :shared], mask[-1:, :shared], None)

    logits, caches = [], []
    for rows in _groups(lengths, tokens_a_pass):
        columns = slice(-lengths[rows.stop - 1], None)
        group_ids, group_mask = ids[rows, columns], mask[rows, columns]
        cache = _spread(prefix, _positions(group_mask)[:, :shared]) if shared else None
        group_logits, cache = forward(model, group_ids[:, shared:], group_mask, cache)
        logits.append(group_logits)
        caches.append(cache)
    if ids.device.type == "cpu":
        # Only where there is padding does transformers stack the queries that share a key head.
        # In bf16, that makes a CPU's attention several times faster.
        mask = F.pad(mask, (1, 0))
    return torch.cat(logits), _join(caches, mask.shape[1]), mask


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def _has_plain_cache(model: Any) -> bool:
    """Whether each layer keeps all keys and values, with no window or state of its own."""
    if not model._supports_default_dynamic_cache():
        return False
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)


def _groups(lengths: list[int], max_padding: int) -> list[slice]:
    groups, start = [], 0
    for row, length in enumerate(lengths):
        if length * (row - start) - sum(lengths[start:row]) > max_padding:
            groups.append(slice(start, row))
            start = row
    return [*groups, slice(start, len(lengths))]


def _spread(prefix: Any, positions: Tensor) -> Any:
    """A cache with a row for each row of `positions`, which index the one row of `prefix`."""
    cache = DynamicCache()
    for index, layer in enumerate(prefix.layers):
        keys, values = (x[0][:, positions].transpose(0, 1) for x in (layer.keys, layer.values))
        cache.update(keys, values, index)
    return cache


def _join(caches: list[Any], length: int) -> Any:
    """One cache with the rows of all, which are emptied."""

    def stack(parts: list[Tensor]) -> Tensor:
        return torch.cat([F.pad(part, (0, 0, length - part.shape[2], 0)) for part in parts])

    joined = DynamicCache()
    while caches[0].layers:
        layers = [cache.layers.pop(0) for cache in caches]
        keys, values = stack([x.keys for x in layers]), stack([x.values for x in layers])
        joined.layers.append(GrowingLayer(keys, values))
    return joined
