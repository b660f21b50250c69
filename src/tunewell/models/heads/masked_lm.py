"""The head that predicts the tokens that have been masked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tunewell.errors import Refused
from tunewell.models.heads.base import Head
from tunewell.models.heads.card_code import CardCode, Usage

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.job.schema import Job
    from tunewell.models.batch import Batch
    from tunewell.models.heads.protocols import NetworkView, SpecView


class MaskedLM(Head):
    """Gives logits of the whole vocabulary for each token that the `loss_mask` selects."""

    title = "a masked language model"
    auto_class_name = "AutoModelForMaskedLM"
    class_endings = ("ForMaskedLM",)
    task_types = ("MASKED_LM",)
    pipeline_tag = "fill-mask"
    token_field = "loss_mask"
    token_field_default = 1
    reads_mask_token = True
    scores_vocabulary = True
    fast_paths = ("masked-logits",)
    is_known_to_peft = False
    onnx_outputs = ()
    routes = ()

    def can_score_untuned(self, spec: SpecView, labels: list[str]) -> bool:
        return True

    def check_model(self, spec: SpecView) -> None:
        if spec.tokenizer.mask_token is None:
            raise Refused(
                f"model: the tokenizer of {spec.source.name} has no mask token. Choose an encoder, "
                "such as distilbert/distilbert-base-uncased."
            )

    def trained_in_full(self, model: Any, new: set[str]) -> list[str]:
        """Return the modules of the head that the model's files lack."""
        return sorted({name.rpartition(".")[0] for name in new if name.endswith(".weight")})

    def needed_in_adapter(self, missing: set[str]) -> set[str]:
        # The output bias of a new head stays at zero.
        return {name for name in super().needed_in_adapter(missing) if not name.endswith(".bias")}

    def forward(self, network: NetworkView, batch: Batch) -> Tensor:
        """Return the logits, [supervised tokens, vocabulary]."""
        inputs, places = network.inputs_and_places(batch, batch.supervised)
        logits = self.read_output(network.core(**inputs)).flatten(0, 1)
        if "masked-logits" not in network.fast_paths:  # That path has selected them already.
            logits = logits.index_select(0, places)
        return logits.float()

    def outputs(self, network: NetworkView, batch: Batch) -> Tensor:
        return network.segment_losses(batch)

    def probe(self, network: NetworkView, batch: Batch) -> Tensor:
        return network.token_loss(batch)

    def usage(self, card: CardCode, job: Job, facts: Mapping[str, Any]) -> Usage:
        call = 'result = fill(f"Your {fill.tokenizer.mask_token} text")'
        return Usage([*card.pipeline("fill"), call])


MASKED_LM = MaskedLM()
