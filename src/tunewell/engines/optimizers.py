"""The optimizers, set up as transformers' Trainer sets them up."""

from collections.abc import Iterable

import torch

from tunewell.job.schema import Train


def build(weights: Iterable[torch.nn.Parameter], settings: Train) -> torch.optim.Optimizer:
    weights = list(weights)
    groups = [
        {"params": [p for p in weights if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in weights if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=True)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups)
    from transformers.optimization import Adafactor

    # torch's own Adafactor scales steps by the weights' size, which nearly freezes a zero lora_B.
    optimizer: torch.optim.Optimizer = Adafactor(
        groups, lr=1e-3, scale_parameter=False, relative_step=False
    )
    return optimizer
