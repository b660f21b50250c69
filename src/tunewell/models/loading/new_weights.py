"""Initializes the weights that a model's files lack, identically on any hardware."""

from typing import Any

import torch

from tunewell.data.order import seed_of


def std_of(config: Any) -> float:
    """Return the standard deviation with which a model's own weights were first drawn."""
    return getattr(config.get_text_config(), "initializer_range", None) or 0.02


@torch.no_grad()
def draw(weight: torch.Tensor, std: float, *key: object) -> None:
    """Fill a weight with normal noise that depends on `key` alone, such as a seed and a name."""
    generator = torch.Generator().manual_seed(seed_of(*key))
    weight.copy_(torch.randn(weight.shape, generator=generator) * std)
