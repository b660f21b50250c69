"""An embedding table's gradient, added to the rows that a pass has used.

torch fills a whole table with zeros for each pass, and then adds it. This bypasses that only where
the native engine keeps the table's dense gradient from step to step, to which autograd adds rows.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def by_rows(network: nn.Module) -> list[nn.Parameter]:
    """Returns the tables, whose `grad` is worth keeping."""
    tables = [m for m in network.modules() if type(m) is nn.Embedding and m.weight.requires_grad]
    tables = [table for table in tables if table.max_norm is None and not table.scale_grad_by_freq]
    for table in tables:
        table.forward = _forward(table)  # type: ignore[method-assign,assignment]
    return [table.weight for table in tables]  # type: ignore[misc]


def _forward(table: nn.Embedding) -> Callable[[Tensor], Tensor]:
    def forward(ids: Tensor) -> Tensor:
        if table.weight.grad is None and torch.is_grad_enabled():
            table.weight.grad = torch.zeros_like(table.weight)
        return F.embedding(ids, table.weight, table.padding_idx, sparse=True)

    return forward
