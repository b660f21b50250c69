"""Chooses a next token from one row of logits."""

import torch
from torch import Tensor

from tunewell.generation.generator import Sampling


def penalize_repetition(logits: Tensor, seen: list[int], penalty: float) -> None:
    """Apply transformers' repetition penalty to the `seen` tokens' logits, in place."""
    values = logits[seen]
    logits[seen] = torch.where(values < 0, values * penalty, values / penalty)


def sample(logits: Tensor, sampling: Sampling, uniform: float) -> Tensor:
    """Return the token at which the cumulative probability passes a uniform draw from [0, 1).

    `logits` has the shape [vocabulary]. It is filtered in transformers' order: top_k, top_p, min_p.
    """
    logits = (logits - logits.max()) / max(sampling.temperature, 1e-6)
    if sampling.top_k and sampling.top_k < len(logits):
        least = logits.topk(sampling.top_k).values[-1]
        logits = logits.masked_fill(logits < least, -torch.inf)
    probs = logits.softmax(-1)
    if sampling.top_p < 1:
        ranked, order = probs.sort(descending=True, stable=True)
        is_beyond = ranked.cumsum(0) - ranked > sampling.top_p
        probs = probs.scatter(0, order, ranked.masked_fill(is_beyond, 0))
    if sampling.min_p:
        probs = probs.masked_fill(probs < sampling.min_p * probs.max(), 0)
    cumulative = probs.cumsum(0)
    token = torch.searchsorted(cumulative, uniform * cumulative[-1:], right=True)[0]
    return token.clamp(max=len(probs) - 1)
