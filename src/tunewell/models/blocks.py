"""Micro-batches of one fixed shape, for XLA, which recompiles for every new shape.

Examples lie end to end in rows of one length, and a mask keeps attention within each example. Every
tensor has a shape that the layout alone fixes, and no value is read back during a forward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.data.steps import micro_batches
from tunewell.models.fast import packing
from tunewell.models.network import Network
from tunewell.models.spec import first_position

IMPLEMENTATION = "tunewell_blocks"


@dataclass(frozen=True)
class BlockShape:
    """The fixed shape that all of a run's micro-batches have under XLA."""

    rows: int
    length: int
    slots: int  # the most examples in a row; with 1, the model needs only its own padding mask
    pooling: str = "first"

    def split(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Divide examples of these lengths into micro-batches, and return each one's indices."""
        rows = [
            row[start : start + self.slots]
            for row in micro_batches(lengths, self.length, padded=False)
            for start in range(0, len(row), self.slots)
        ]
        return [np.concatenate(rows[n : n + self.rows]) for n in range(0, len(rows), self.rows)]


class Blocks:
    """A micro-batch padded to a fixed shape, which takes the place of a `Batch` under XLA.

    Its examples are one of the groups that `BlockShape.split` returns.
    """

    def __init__(
        self,
        examples: list[Example],
        layout: BlockShape,
        place: Callable[[np.ndarray], Tensor] = torch.from_numpy,
        room: int | None = None,
    ) -> None:
        """Lay the examples out in rows. `place` moves an array to the device.

        Labels and per-example results have `room` rows. The examples come first, and the remaining
        rows are filler.
        """
        self.examples = examples
        self.layout = layout
        room = room or layout.rows * layout.slots
        shape = (layout.rows, layout.length)
        tokens, positions, segment_ids = np.zeros((3, *shape), np.int64)
        token_types, loss_mask = np.zeros((2, *shape), np.int64)
        pools = np.zeros((layout.rows, layout.slots, layout.length), np.float32)
        order = np.zeros(room, np.int64)  # each example's slot, counted over all rows
        row = slot = start = 0
        for index, example in enumerate(examples):
            if start + len(example) > layout.length or slot == layout.slots:
                row += 1
                slot = start = 0
            span = slice(start, start + len(example))
            tokens[row, span] = example.tokens
            positions[row, span] = np.arange(len(example))
            segment_ids[row, span] = slot + 1  # 0 is padding
            token_types[row, span] = example.fields.get("token_type_ids", 0)
            loss_mask[row, span] = example.fields.get("loss_mask", 0)
            pools[row, slot, span] = _pooling_weights(layout.pooling, len(example))
            order[index] = row * layout.slots + slot
            slot += 1
            start = span.stop
        segment_ids[row + 1 :, 0] = 1  # a row with no token at all could give NaN
        values = np.array([example.label for example in examples])
        labels = np.zeros((room, *values.shape[1:]), np.int64 if values.dtype.kind == "i" else "f4")
        labels[: len(values)] = values

        self.tokens = place(tokens)
        self.token_types = place(token_types)
        self.positions = place(positions)
        self.segment_ids = place(segment_ids)
        self.targets = place(np.roll(tokens, -1, 1))
        self.has_target = place(np.roll(loss_mask, -1, 1).astype(np.float32))
        self.pools = place(pools)  # [rows, slots, length]
        self.order = place(order)
        self.labels = place(labels)
        self.present = place((np.arange(room) < len(examples)).astype(np.float32))


def _pooling_weights(pooling: str, length: int) -> np.ndarray:
    """Return the weight that each token of an example has in its pooled vector."""
    if pooling == "mean":
        return np.full(length, 1 / length)
    weights = np.zeros(length)
    weights[0 if pooling == "first" else -1] = 1
    return weights


def install(network: Network, packed: bool) -> bool:
    """Patch the network so that it takes fixed-shape `Blocks`, and return whether it could.

    With `packed`, several examples share a row, which not every model allows.
    """
    network.unpatch()
    if packed:
        if not packing.is_possible(network):
            return False
        transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
        network.patch(network.core.config, "_attn_implementation", IMPLEMENTATION)
        for module in network.core.modules():
            network.patch(module, "packed_site", network.context)
        network.fast_paths.append("packing")
    network.patch(network, "token_loss", partial(_token_loss, network))
    network.patch(network, "segment_losses", partial(_segment_losses, network))
    network.patch(network, "class_logits", partial(_class_logits, network))
    if packed and network.head.poolings:
        _pool_for_the_head(network)
    return True


def _inputs(network: Network, blocks: Blocks) -> dict[str, Any]:
    """Build the model's arguments, each of shape [rows, length]."""
    inputs = network.without_kv_cache
    if network.reads_token_types:
        inputs["token_type_ids"] = blocks.token_types
    if network.packed:
        positions = blocks.positions + first_position(network.core)
        return inputs | {"input_ids": blocks.tokens, "position_ids": positions}
    attention_mask = blocks.segment_ids > 0
    tokens = blocks.tokens.masked_fill(~attention_mask, network.pad_id)
    return inputs | {"input_ids": tokens, "attention_mask": attention_mask.long()}


def _token_loss(network: Network, blocks: Blocks, label_smoothing: float = 0.0) -> Tensor:
    return _token_losses(network, blocks, label_smoothing).sum()


def _token_losses(network: Network, blocks: Blocks, smoothing: float = 0.0) -> Tensor:
    """Return each token's cross-entropy, [rows, length], which is 0 unless it is supervised."""
    logits = network.core(**_inputs(network, blocks)).logits.float()
    target_logits = logits.gather(2, blocks.targets[..., None]).squeeze(2)
    if smoothing:
        target_logits = (1 - smoothing) * target_logits + smoothing * logits.mean(2)
    return (logits.logsumexp(2) - target_logits) * blocks.has_target


def _segment_losses(network: Network, blocks: Blocks) -> Tensor:
    """Return the summed cross-entropy of each example, [room]."""
    slots = torch.arange(1, blocks.layout.slots + 1, device=blocks.segment_ids.device)
    member = blocks.segment_ids[:, None] == slots[:, None]
    losses = (_token_losses(network, blocks)[:, None] * member).sum(2)
    return losses.flatten().index_select(0, blocks.order)


def _class_logits(network: Network, blocks: Blocks) -> Tensor:
    """Return a classifier's logits, [room, classes]."""
    inputs = _inputs(network, blocks)
    if network.packed:  # the head is shown a batch of one token for each example
        ones = blocks.tokens.new_ones(blocks.layout.rows * blocks.layout.slots, 1)
        inputs = {"input_ids": ones * (network.pad_id + 1), "attention_mask": ones}
    logits: Tensor = network.core(**inputs).logits.float()
    return logits.index_select(0, blocks.order)


def _pool_for_the_head(network: Network) -> None:
    """Pool each example before the model's head, which then sees rows of one token."""

    def pooled(hidden: Tensor) -> Tensor:
        blocks: Any = network.context.batch
        return torch.bmm(blocks.pools.to(hidden.dtype), hidden).flatten(0, 1)[:, None]

    def inputs() -> dict[str, Any]:
        blocks: Any = network.context.batch
        return _inputs(network, blocks)

    network.patch_body(inputs, pooled)


def _attend(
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
    """Compute attention within each example, as a function of transformers' attention interface.

    It takes [rows, heads, length, width], and returns [rows, length, heads, width].
    """
    context = module.packed_site
    context.saw_window |= sliding_window is not None
    segment_ids = context.batch.segment_ids
    places = torch.arange(query.shape[2], device=query.device)
    allowed = segment_ids[:, :, None] == segment_ids[:, None]
    distance = places[:, None] - places
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if is_causal:
        allowed = allowed & (distance >= 0)
    if sliding_window:
        allowed = allowed & (distance.abs() < sliding_window)
    grouped = query.unflatten(1, (key.shape[1], -1)).to(value.dtype)
    scores = torch.einsum("rhgqw,rhkw->rhgqk", grouped, key.to(value.dtype)).float()
    scores = scores * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    probs = F.dropout(scores.masked_fill(~allowed[:, None, None], -1e30).softmax(-1), dropout)
    mixed = torch.einsum("rhgqk,rhkw->rqhgw", probs.to(value.dtype), value)
    return mixed.flatten(2, 3), None
