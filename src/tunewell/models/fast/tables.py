"""Sparse gradients for embedding tables, which touch only the rows that a micro-batch has used.

torch would fill a table-sized gradient with zeros for each micro-batch, and then add it. Here
autograd adds a few rows to one dense gradient, which the native engine keeps from step to step.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def use_sparse_gradients(network: nn.Module) -> list[nn.Parameter]:
    """Make trainable embedding tables produce sparse gradients, and return their weights.

    The caller should keep these weights' dense `grad` from step to step, to avoid allocating it
    again.
    """
    weights = []
    for module in network.modules():
        if type(module) is not nn.Embedding or not module.weight.requires_grad:
            continue
        if module.max_norm is None and not module.scale_grad_by_freq:
            module.forward = _make_forward(module)  # type: ignore[method-assign,assignment]
            weights.append(module.weight)
    return weights  # type: ignore[return-value]


def _make_forward(table: nn.Embedding) -> Callable[[Tensor], Tensor]:
    def forward(ids: Tensor) -> Tensor:
        if table.weight.grad is None and torch.is_grad_enabled():
            table.weight.grad = torch.zeros_like(table.weight)  # or the sum would be sparse too
        return F.embedding(ids, table.weight, table.padding_idx, sparse=True)

    return forward
