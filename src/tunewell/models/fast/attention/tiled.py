"""Attention on a CPU, a tile at a time, with keyed dropout and a backward pass of its own.

torch's fused CPU kernel has no dropout, and in bf16 it can be five times slower than its matmuls.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunewell.models.dropout import Masks
from tunewell.models.fast.attention.tiles import Order, Tile, Tiling

KEPT_UP_TO = 512  # tokens; a longer example's probabilities are recomputed, and not saved


class _Reorder(torch.autograd.Function):
    """Gathers rows into the tiles or out of them. The gradient is the opposite gather."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Order, inwards: bool) -> Tensor:
        ctx.order = order
        ctx.inwards = inwards
        return rows.index_select(0, order.to_tiles if inwards else order.from_tiles)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        order = ctx.order
        if ctx.inwards:
            return grad.index_select(0, order.from_tiles), None, None
        tiled_grad = grad.contiguous().index_select(0, order.to_tiles)
        return tiled_grad.index_fill_(0, order.padding, 0), None, None


def into_tiles(x: Tensor, order: Order) -> Tensor:
    """Reorder and pad [tokens, heads, width] into the rows that tiles read, [rows, width]."""
    return _Reorder.apply(x.reshape(-1, x.shape[-1]), order, True)


@dataclass(frozen=True)
class _Work:
    """What the forward and the backward pass share."""

    tiles: list[Tile]
    softcap: float | None
    masks: Masks | None

    def softmax(self, tile: Tile, q: Tensor, k: Tensor, bias: Any) -> tuple[Tensor, Tensor | None]:
        """Return a tile's probabilities before dropout, and the soft cap's tanh if it has one."""
        scores = tile.queries_of(q) @ tile.keys_of(k).mT  # [examples * key heads, queries, keys]
        tanh = None
        if self.softcap:
            tanh = scores.div_(self.softcap).tanh_()
            scores = tanh * self.softcap
        if bias is not None:
            scores.view(tile.shape).add_(bias)
        if tile.score_mask is not None:
            columns = tile.score_mask.shape[-1]
            scores.view(tile.shape)[..., -columns:].add_(tile.score_mask)
        return torch.softmax(scores, -1, out=scores), tanh

    def dropout_mask(self, tile: Tile, probs: Tensor) -> Tensor:
        assert self.masks
        starts = self.masks.segment_starts[tile.segment_ids] + tile.dropout_offsets
        return self.masks.rows(starts, probs)


class _Attention(torch.autograd.Function):
    """Computes attention one tile of scores at a time, on tensors of [tiled rows, width]."""

    @staticmethod
    def forward(ctx: Any, work: _Work, q: Tensor, k: Tensor, v: Tensor, *biases: Tensor) -> Tensor:
        out = v.new_empty(len(q), v.shape[1])
        needs_grad = any(ctx.needs_input_grad)
        saved_probs = []
        for index, tile in enumerate(work.tiles):
            probs, _ = work.softmax(tile, q, k, biases[index] if biases else None)
            # With a bias they can't be recomputed. With a soft cap they must be, for its tanh.
            saves = biases or (tile.length <= KEPT_UP_TO and not work.softcap)
            saved_probs.append(probs if saves and needs_grad else None)
            dropped = probs
            if work.masks:
                dropped = work.dropout_mask(tile, probs).mul_(probs)
            torch.bmm(dropped, tile.keys_of(v), out=tile.queries_of(out))
        ctx.save_for_backward(q, k, v, *saved_probs)
        ctx.work, ctx.has_biases = work, bool(biases)
        if work.masks:
            out.mul_(work.masks.scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *saved_probs = ctx.saved_tensors
        work: _Work = ctx.work
        if work.masks:
            grad = grad * work.masks.scale
        grad_q = torch.empty_like(q)
        grad_k = torch.zeros_like(k)
        grad_v = torch.zeros_like(v)
        grad_biases = []
        for tile, saved in zip(work.tiles, saved_probs, strict=True):
            if saved is None:
                probs, tanh = work.softmax(tile, q, k, None)
            else:
                probs = saved
                tanh = None
            grad_out = tile.queries_of(grad)
            dropped = probs
            # `grads` is that of the probabilities first, and then that of the scores.
            grads = grad_out @ tile.keys_of(v).mT
            if work.masks:
                mask = work.dropout_mask(tile, probs)
                grads.mul_(mask)
                dropped = mask.mul_(probs)
            tile.keys_of(grad_v).add_(dropped.mT @ grad_out)
            grads = torch._softmax_backward_data(grads, probs, -1, probs.dtype)
            if ctx.has_biases:
                grad_biases.append(grads.view(tile.shape))
            if tanh is not None:
                grads = torch.ops.aten.tanh_backward(grads, tanh)
            torch.bmm(grads, tile.keys_of(k), out=tile.queries_of(grad_q))
            tile.keys_of(grad_k).add_(grads.mT @ tile.queries_of(q))
        return None, grad_q, grad_k, grad_v, *grad_biases


def attend(
    tiling: Tiling,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: Masks | None,
    softcap: float | None = None,
    biases: Sequence[Tensor] = (),
) -> Tensor:
    """Attend within each example, and return [tokens, heads, width].

    `q`, `k` and `v` come from `into_tiles`, and `q` is scaled already. `biases` is empty, or has a
    tensor of each tile's `shape` to add to its scores.
    """
    with torch.autocast("cpu", enabled=False):
        out = _Attention.apply(_Work(tiling.tiles, softcap, masks), q, k, v, *biases)
    heads = tiling.tiles[0].shape[1]
    return _Reorder.apply(out, tiling.queries, False).unflatten(0, (-1, heads))
