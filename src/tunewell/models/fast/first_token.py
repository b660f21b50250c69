"""Runs an encoder's last layer only for the first token, which is all that a classifier reads."""

from typing import Any

from torch import Tensor

from tunewell.models.fast.attention import dispatch
from tunewell.models.network import Network


def install(network: Network) -> bool:
    """Run a BERT-like classifier's last layer for first tokens only, and return whether it can."""
    if "first-token" not in network.head.fast_paths or not network.packed:
        return False
    body = network.core.base_model
    encoder = getattr(body, "encoder", None) or getattr(body, "transformer", None)
    layers = getattr(encoder, "layer", None)
    last = layers[-1] if layers else None
    if hasattr(last, "sa_layer_norm"):
        layer = _distilbert
    elif hasattr(last, "feed_forward_chunk") and hasattr(last.attention, "self"):  # type: ignore[union-attr]
        layer = _bert
    else:
        return False

    def forward(hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return layer(last, hidden, hidden.index_select(1, network.context.batch.starts))

    network.patch(last, "forward", forward)
    return True


def _bert(layer: Any, hidden: Tensor, first: Tensor) -> Tensor:
    """Run one of BERT's layers for the `first` tokens, which attend to all of `hidden`."""
    attention = layer.attention.self
    mixed = _attend(
        attention, attention.query(first), attention.key(hidden), attention.value(hidden)
    )
    return layer.feed_forward_chunk(layer.attention.output(mixed, first))


def _distilbert(layer: Any, hidden: Tensor, first: Tensor) -> Tensor:
    """Run one of DistilBERT's layers for the `first` tokens, which attend to all of `hidden`."""
    attention = layer.attention
    mixed = _attend(
        attention, attention.q_lin(first), attention.k_lin(hidden), attention.v_lin(hidden)
    )
    x = layer.sa_layer_norm(attention.out_lin(mixed) + first)
    return layer.output_layer_norm(layer.ffn(x) + x)


def _attend(attention: Any, *projections: Tensor) -> Tensor:
    """Compute attention from the query, key and value projections, each [1, tokens, width]."""
    q, k, v = (
        t.unflatten(-1, (-1, attention.attention_head_size)).transpose(1, 2) for t in projections
    )
    rate = attention.dropout.p if attention.training else 0.0
    mixed, _ = dispatch.attend(attention, q, k, v, None, dropout=rate, scaling=attention.scaling)
    return mixed.flatten(2)
