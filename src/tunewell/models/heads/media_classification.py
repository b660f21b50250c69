"""The base class of classifiers whose input is one file of media, such as an image."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tunewell.models.heads.sequence_classification import SequenceClassification

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.heads.protocols import NetworkView


class MediaClassification(SequenceClassification):
    """A classifier without a tokenizer. A subclass sets `media`, its names and `claims`."""

    has_tokenizer = False
    is_known_to_peft = False

    def gives_one_score(self, config: Any) -> bool:
        return False

    def adjust_config(self, config: Any, tokenizer: Any) -> None:
        """Leave the config as it is, since there are no tokens to pad."""

    def forward(self, network: NetworkView, batch: Batch) -> Tensor:
        """Return the logits, [examples, classes]."""
        return self.read_output(network.core(**network.media_inputs(batch))).float()
