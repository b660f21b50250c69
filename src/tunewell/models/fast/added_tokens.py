"""Under LoRA, the rows of added tokens train beside a frozen table.

To put them in, PEFT copies the whole table in each forward pass, and makes a gradient of its whole
size. Here both are looked up, and each token takes its row from the one or the other.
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
        self._adapter = adapter
        self.base = adapter.base_layer
        self._ids: dict[torch.device, Tensor] = {}

    @classmethod
    def of(cls, module: Any) -> "AddedRows | None":
        """Return a module's trainable tokens, or None if it has none."""
        adapter = module._modules.get("token_adapter") if module else None
        if adapter and "default" in adapter.trainable_tokens_delta:
            return cls(adapter)
        return None

    @property
    def is_active(self) -> bool:
        """Whether the adapter is enabled, which it is not within PEFT's `disable_adapter()`."""
        return not self._adapter.disable_adapters

    @property
    def rows(self) -> Tensor:
        """The trainable embeddings of the added tokens, [added tokens, width].

        They replace the table's rows, though PEFT calls them a delta.
        """
        rows: Tensor = self._adapter.trainable_tokens_delta["default"]
        return rows

    def ids(self, device: torch.device) -> Tensor:
        """Return the token id of each of the trainable `rows`, [added tokens]."""
        if device not in self._ids:
            self._ids[device] = to_device(np.array(self._adapter.token_indices["default"]), device)
        return self._ids[device]


def install(network: Network) -> bool:
    """Patch the embeddings that have added tokens, and return whether there were any."""
    patched = False
    for module in network.core.modules():
        added = AddedRows.of(module)
        if added and isinstance(added.base, nn.Embedding):
            network.patch(module, "forward", _make_forward(added))
            patched = True
    return patched


def _make_forward(added: AddedRows) -> Callable[[Tensor], Tensor]:
    """Return an embedding lookup that takes added tokens from their trainable rows."""

    def forward(tokens: Tensor) -> Tensor:
        frozen: Tensor = added.base(tokens)  # [..., width]
        if not added.is_active:
            return frozen
        sorted_ids, order = added.ids(tokens.device).sort()
        # Every token gets some added row, since selecting by a mask would wait for the GPU.
        nearest = torch.searchsorted(sorted_ids, tokens.contiguous()).clamp(max=len(sorted_ids) - 1)
        rows = F.embedding(order[nearest], added.rows)  # [..., width]
        rows = rows * getattr(added.base, "embed_scale", 1.0)  # as in Gemma
        is_added = sorted_ids[nearest] == tokens
        return torch.where(is_added[..., None], rows.to(frozen.dtype), frozen)

    return forward
