"""The load-balancing loss of a mixture of experts."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def coefficient(model: Any) -> float:
    """Return the weight of the load-balancing loss, or 0 if the model's own code has none."""
    if not hasattr(sys.modules.get(type(model).__module__), "load_balancing_loss_func"):
        return 0.0
    return float(getattr(model.config.get_text_config(), "router_aux_loss_coef", None) or 0.0)


def balance_losses(
    logits: Sequence[Tensor], top_k: int, segment_ids: Tensor, segments: int
) -> Tensor:
    """Return transformers' load-balancing loss for each sequence, as if it were alone.

    The loss therefore doesn't depend on which sequences share a micro-batch.

    Args:
        logits: For each layer, [tokens, experts].
        top_k: The number of experts that each token goes to.
        segment_ids: The index of each token's sequence, [tokens].
        segments: The number of sequences.
    """
    probs = chosen = torch.zeros((), device=segment_ids.device)
    for layer in logits:
        layer_probs = layer.float().softmax(-1)
        best = layer_probs.topk(top_k).indices
        probs = probs + layer_probs
        chosen = chosen + torch.zeros_like(layer_probs).scatter_(1, best, 1.0)
    experts = probs.shape[1]
    sums = probs.new_zeros(segments, experts)
    probs, chosen = (sums.index_add(0, segment_ids, values) for values in (probs, chosen))
    rows = chosen.sum(1) / top_k  # a segment's tokens, times the layers
    return experts * (chosen * probs).sum(1) / rows.square()
