"""A CPU's attention, a tile at a time, with keyed dropout and a backward pass of its own.

torch's fused CPU kernel has no dropout, and in bf16 it can be five times slower than its products.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunewell.models.dropout import Masks
from tunewell.models.fast.attention.tiles import Order, Tile, Tiling

KEPT_UP_TO = 512  # tokens; a longer example's attention weights are made again, and not kept


class _Moved(torch.autograd.Function):
    """Into the tiles or out of them. Each way's gradient goes the other way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Order, inwards: bool) -> Tensor:
        ctx.order, ctx.inwards = order, inwards
        return rows.index_select(0, order.to_tiles if inwards else order.from_tiles)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        order = ctx.order
        if ctx.inwards:
            return grad.index_select(0, order.from_tiles), None, None
        moved = grad.contiguous().index_select(0, order.to_tiles)
        return moved.index_fill_(0, order.fillers, 0), None, None


def into_tiles(x: Tensor, order: Order) -> Tensor:
    """From [tokens, heads, width]."""
    return _Moved.apply(x.reshape(-1, x.shape[-1]), order, True)


@dataclass(frozen=True)
class _Work:
    tiles: list[Tile]
    softcap: float | None
    masks: Masks | None

    def weights(self, tile: Tile, q: Tensor, k: Tensor, bias: Any) -> tuple[Tensor, Tensor | None]:
        """Before dropout. Also gives the soft cap's tanh."""
        scores, capped = tile.of_queries(q) @ tile.of_keys(k).mT, None
        if self.softcap:
            capped = scores.div_(self.softcap).tanh_()
            scores = capped * self.softcap
        if bias is not None:
            scores.view(tile.shape).add_(bias)
        if tile.hidden is not None:
            scores.view(tile.shape)[..., -tile.hidden.shape[-1] :].add_(tile.hidden)
        return torch.softmax(scores, -1, out=scores), capped

    def mask(self, tile: Tile, like: Tensor) -> Tensor:
        assert self.masks
        return self.masks.rows(self.masks.own[tile.owners] + tile.offsets, like)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, q: Tensor, k: Tensor, v: Tensor, *biases: Tensor) -> Tensor:
        out, kept = v.new_empty(len(q), v.shape[1]), []
        for index, tile in enumerate(work.tiles):
            weights, _ = work.weights(tile, q, k, biases[index] if biases else None)
            keep = biases or (tile.length <= KEPT_UP_TO and not work.softcap)
            kept.append(weights if keep and any(ctx.needs_input_grad) else None)
            dropped = work.mask(tile, weights).mul_(weights) if work.masks else weights
            torch.bmm(dropped, tile.of_keys(v), out=tile.of_queries(out))
        ctx.save_for_backward(q, k, v, *kept)
        ctx.work, ctx.biased = work, bool(biases)
        return out.mul_(work.masks.scale) if work.masks else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *kept = ctx.saved_tensors
        work: _Work = ctx.work
        grad = grad * work.masks.scale if work.masks else grad
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        grad_biases = []
        for tile, saved in zip(work.tiles, kept, strict=True):
            weights, capped = work.weights(tile, q, k, None) if saved is None else (saved, None)
            upstream, dropped = tile.of_queries(grad), weights
            grads = upstream @ tile.of_keys(v).mT
            if work.masks:
                mask = work.mask(tile, weights)
                grads.mul_(mask)
                dropped = mask.mul_(weights)
            tile.of_keys(grad_v).add_(dropped.mT @ upstream)
            grads = torch._softmax_backward_data(grads, weights, -1, weights.dtype)
            if ctx.biased:
                grad_biases.append(grads.view(tile.shape))
            if capped is not None:
                grads = torch.ops.aten.tanh_backward(grads, capped)
            torch.bmm(grads, tile.of_keys(k), out=tile.of_queries(grad_q))
            tile.of_keys(grad_k).add_(grads.mT @ tile.of_queries(q))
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
    """From tiled rows, with `q` scaled, to [tokens, heads, width]. Each tile may have a bias."""
    with torch.autocast("cpu", enabled=False):
        out = _Attention.apply(_Work(tiling.tiles, softcap, masks), q, k, v, *biases)
    heads = tiling.tiles[0].shape[1]
    return _Moved.apply(out, tiling.queries, False).unflatten(0, (-1, heads))
