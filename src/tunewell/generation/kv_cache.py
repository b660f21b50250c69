"""Reads prompts into a KV cache, with less work than one padded batch takes.

The prompts' common prefix is read once, and the rest in groups of similar length. The cache then
grows in place. Rows are always padded on the left, as in transformers' `generate`.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

# Starting a forward pass costs about as much as running this many tokens through it.
TOKENS_A_PASS = {"cpu": 48}
TOKENS_A_PASS_ELSEWHERE = 1024
SPARE_TOKENS = 64  # A full cache grows by this many tokens at a time.


class GrowingLayer(DynamicLayer):
    """One layer's KV cache, with spare room. `DynamicLayer` copies itself for each new token."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys = keys  # [rows, heads, tokens, width]
        self.values = values
        # `keys` and `values` are views of these buffers' first tokens.
        self._key_buffer = keys
        self._value_buffer = values

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Append new tokens' keys and values, and return those of all tokens."""
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        if end > self._key_buffer.shape[2]:
            spare = (0, 0, 0, end - start + SPARE_TOKENS)
            self._key_buffer = F.pad(self.keys, spare)
            self._value_buffer = F.pad(self.values, spare)
        self._key_buffer[:, :, start:end] = keys
        self._value_buffer[:, :, start:end] = values
        self._view_first(end)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        """Keep only these rows, in this order. A row may be repeated."""
        self._key_buffer = self._key_buffer[rows]
        self._value_buffer = self._value_buffer[rows]
        self._view_first(self.keys.shape[2])

    def _view_first(self, length: int) -> None:
        self.keys = self._key_buffer[:, :, :length]
        self.values = self._value_buffer[:, :, :length]


def forward(model: Any, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
    """Run new tokens through the model. Return the next token's logits and the updated cache.

    `ids` is [rows, new tokens], `mask` is [rows, cached and new tokens], and the logits are [rows,
    vocabulary].
    """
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
    """Read prompts into a new cache. Return the next token's logits, the cache and its mask.

    The `prompts` must be sorted by length. `ids` and `mask` hold them padded, as [prompts,
    longest].
    """
    if not _has_plain_cache(model):
        return *forward(model, ids, mask, None), mask
    tokens_a_pass = TOKENS_A_PASS.get(ids.device.type, TOKENS_A_PASS_ELSEWHERE)
    lengths = [len(prompt) for prompt in prompts]
    shared = min(len(os.path.commonprefix(prompts)), lengths[0] - 1)
    if shared * (len(prompts) - 1) <= tokens_a_pass:
        shared = 0
    if shared:  # The last row is the longest, so it has no padding.
        _, prefix = forward(model, ids[-1:, :shared], mask[-1:, :shared], None)

    logits = []
    caches = []
    for rows in _groups(lengths, tokens_a_pass):
        columns = slice(-lengths[rows.stop - 1], None)
        group_ids = ids[rows, columns]
        group_mask = mask[rows, columns]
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
    """Return the position ids of left-padded rows, given their attention mask."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def _has_plain_cache(model: Any) -> bool:
    """Return whether every layer caches all keys and values, with no sliding window or state."""
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)


def _groups(lengths: list[int], max_padding: int) -> list[slice]:
    """Divide ascending lengths into runs that each need at most `max_padding` padding tokens."""
    groups = []
    start = 0
    for row, length in enumerate(lengths):
        if length * (row - start) - sum(lengths[start:row]) > max_padding:
            groups.append(slice(start, row))
            start = row
    return [*groups, slice(start, len(lengths))]


def _spread(prefix: Any, positions: Tensor) -> Any:
    """Copy a one-row cache of the shared prefix into a cache with a row for each prompt.

    `positions` is [rows, prefix length], and says which of the prefix's tokens goes in each place.
    """
    cache = DynamicCache()
    for index, layer in enumerate(prefix.layers):
        keys = layer.keys[0][:, positions].transpose(0, 1)  # [rows, heads, tokens, width]
        values = layer.values[0][:, positions].transpose(0, 1)
        cache.update(keys, values, index)
    return cache


def _join(caches: list[Any], length: int) -> Any:
    """Concatenate the caches' rows, padded to `length`. The caches are emptied to save memory."""

    def stack(parts: list[Tensor]) -> Tensor:
        return torch.cat([F.pad(part, (0, 0, length - part.shape[2], 0)) for part in parts])

    joined = DynamicCache()
    while caches[0].layers:
        layers = [cache.layers.pop(0) for cache in caches]
        keys = stack([layer.keys for layer in layers])
        values = stack([layer.values for layer in layers])
        joined.layers.append(GrowingLayer(keys, values))
    return joined
