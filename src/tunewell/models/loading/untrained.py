"""Finds chat tokens that a base model has never been trained on.

Their rows are near zero, near the mean, or all alike. LoRA leaves the tables frozen, so such a
model could not learn to write its end token, and would never stop.
"""

from typing import Any

import torch
from torch import Tensor

TYPICAL_ROWS = 2000  # This many rows are sampled for a table's mean and spread.
NEAR_MEAN_OR_ZERO = 0.35  # a fraction of a typical row's distance from the mean
NEAR_ANOTHER = 0.15


@torch.no_grad()
def untrained_chat_tokens(model: Any, tokenizer: Any, template: str) -> list[int]:
    """Return the ids of the tokens that a chat template writes, and whose rows look untrained."""
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
    written = [index for index, text in added.items() if text.strip() and text in template]
    if "eos_token" in template:
        written.append(tokenizer.eos_token_id)
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    untrained: set[int] = set()
    for table in dict.fromkeys(layer.weight for layer in layers):  # one, if they are tied
        ids = sorted({index for index in written if index < len(table)})
        # The rows beyond the tokenizer's are untrained too.
        others = sorted({*(i for i in added if i < len(table)), *range(len(tokenizer), len(table))})
        if ids:
            flags = _look_untrained(table, ids, others[-TYPICAL_ROWS:] + others[:TYPICAL_ROWS])
            untrained |= {index for index, flag in zip(ids, flags, strict=True) if flag}
    return sorted(untrained)


def _look_untrained(table: Tensor, ids: list[int], others: list[int]) -> list[bool]:
    """Return whether each row in `ids` is near zero, the mean, or another row in `others`."""
    rows = table[ids].float().cpu()
    neighbours = table[others].float().cpu()
    typical = table[:: max(1, len(table) // TYPICAL_ROWS)].float().cpu()
    mean = typical.mean(0)
    spread = (typical - mean).norm(dim=1).median()
    distances = torch.cdist(rows, neighbours)
    distances[torch.tensor(ids)[:, None] == torch.tensor(others)] = torch.inf
    is_blank = (
        torch.minimum(rows.norm(dim=1), (rows - mean).norm(dim=1)) < NEAR_MEAN_OR_ZERO * spread
    )
    return list((is_blank | (distances.amin(1) < NEAR_ANOTHER * spread)).tolist())
