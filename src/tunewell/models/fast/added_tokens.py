"""Under LoRA, the rows of added tokens train beside a frozen table.

PEFT copies the whole table in each pass to put them in, and makes a gradient of its whole size.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunewell.models.batch import to_device
from tunewell.models.network import Network


class AddedRows:
    """PEFT's trainable tokens, on an embedding table or an output layer."""

    def __init__(self, adapter: Any) -> None:
        self._adapter, self.base = adapter, adapter.base_layer
        self._ids: dict[torch.device, Tensor] = {}

    @classmethod
    def of(cls, module: Any) -> "AddedRows | None":
        adapter = module._modules.get("token_adapter") if module else None
        return cls(adapter) if adapter and "default" in adapter.trainable_tokens_delta else None

    @property
    def rows(self) -> Tensor:
        """[added tokens, width]. They replace the table's, whatever PEFT's name for them says."""
        rows: Tensor = self._adapter.trainable_tokens_delta["default"]
        return rows

    def ids(self, device: torch.device) -> Tensor:
        if device not in self._ids:
            self._ids[device] = to_device(np.array(self._adapter.token_indices["default"]), device)
        return self._ids[device]


def install(network: Network) -> bool:
    patched = False
    for module in network.core.modules():
        added = AddedRows.of(module)
        if added and isinstance(added.base, nn.Embedding):
            network.patch(module, "forward", _forward(added))
            patched = True
    return patched


def _forward(added: AddedRows) -> Callable[[Tensor], Tensor]:
    def forward(tokens: Tensor) -> Tensor:
        frozen = added.base(tokens)
        ids, order = added.ids(tokens.device).sort()
        nearest = torch.searchsorted(ids, tokens.contiguous()).clamp(max=len(ids) - 1)
        rows = F.embedding(order[nearest], added.rows)
        rows = rows * getattr(added.base, "embed_scale", 1.0)  # as in Gemma
        return torch.where((ids[nearest] == tokens)[..., None], rows.to(frozen.dtype), frozen)

    return forward
