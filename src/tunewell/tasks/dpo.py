"""Direct preference optimisation, with the reference's log-probabilities worked out beforehand."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data import columns
from tunewell.data.columns import Header, Roles, Shape
from tunewell.data.conversations import preference_of
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.rows import BadRow, Chunk, Pointless, TooLong
from tunewell.errors import Refused
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.models.heads import LANGUAGE_MODEL
from tunewell.tasks.base import Evaluation, ReferenceTask, Task
from tunewell.tasks.sft import Masked, Sft, Text, choose_template

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import PredictBatches

BETA = 0.1


class Dpo(ReferenceTask):
    """An example's segments are the chosen and the rejected conversation."""

    head = LANGUAGE_MODEL
    shapes = (Shape(("chosen", "rejected"), optional=("prompt", "context", "system", "tools")),)
    keys = ("train.beta",)
    learning_rate_divisor = 10  # it refines what the model can already do
    has_predictions = False
    reference_width = 2

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles) -> None:
        super().__init__(spec, job, roles)
        self._beta = job.train.beta or BETA
        self._sft = Sft(spec, job, _conversation_roles(roles))
        self.stop_ids = self._sft.stop_ids

    @classmethod
    def guess_roles(cls, header: Header) -> Roles:
        if cls.fits(header.given) and "prompt" in header.given:
            return header.given
        roles = {
            "prompt": header.only(["prompt"]) or header.prompt(columns.PROMPTS + columns.MESSAGES),
            "chosen": header.only(["chosen"]),
            "rejected": header.only(["rejected"]),
            "tools": header.only(["tools"]),
        } | header.given
        for role, names in header.beside_prompt(roles["prompt"]).items():
            roles.setdefault(role, names)
        if not roles["prompt"] and not header.holds_lists(roles["chosen"]):
            return {}  # without a prompt, each answer must be a whole conversation
        return columns.without_empty(roles)

    @classmethod
    def suggest_roles(cls, names: list[str], sample: Chunk) -> dict[str, str]:
        prompt = Sft.suggest_roles(names, sample)["prompt"]
        if prompt in ("chosen", "rejected"):
            prompt = "COLUMN"
        return {"prompt": prompt} | super().suggest_roles(names, sample)

    @classmethod
    def input_roles(cls, trained: Roles) -> Roles:
        roles = super().input_roles(trained)
        return roles if "prompt" in trained else roles | {"messages": trained["chosen"]}

    @classmethod
    def prediction_task(cls) -> type[Task]:
        return Sft

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        # An earlier adapter brings its own rate, which is set to 0 when it is loaded.
        new_adapter_drops = job.lora and job.lora.dropout and not spec.source.base
        if job.train.dropout or new_adapter_drops:
            key = "train.dropout" if job.train.dropout else "lora.dropout"
            raise Refused(
                f"{key}: dpo trains without dropout, which would set the model apart "
                "from its reference. Remove the key."
            )
        if job.data.loss_on == "all":
            raise Refused("data.loss_on: dpo compares the last replies alone. Remove the key.")
        job.data.loss_on = "last"
        job.train.beta = job.train.beta or BETA
        choose_template(job, spec, _conversation_roles(roles))

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {500: 3}, 1)  # a second epoch over preferences mostly overfits

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        pairs, faults = parse_rows(chunk, self.roles, self._render)
        both = self._sft.tokenize([text for pair in pairs.values() for text in pair])
        rows = []
        for position, chosen, rejected in zip(pairs, both[::2], both[1::2], strict=True):
            is_cut = max(len(chosen.tokens), len(rejected.tokens)) > self.max_length
            fault = self._fault(chosen, rejected, is_cut)
            if fault:
                faults[position] = fault
            else:
                segments = [side.first(self.max_length).encoding() for side in (chosen, rejected)]
                rows.append(EncodedRow(segments, text_hash(pairs[position][0].question), is_cut))
        return EncodedChunk.of(rows, faults, self.field_types)

    def _render(self, cells: Cells) -> list[Text]:
        return [self._sft.render(conversation) for conversation in preference_of(cells)]

    def _fault(self, chosen: Masked, rejected: Masked, is_cut: bool) -> BadRow | None:
        if np.array_equal(chosen.tokens, rejected.tokens):
            return Pointless("the chosen and the rejected answer are the same")
        if not (chosen.loss_mask.any() and rejected.loss_mask.any()):
            return BadRow("an answer has no token to learn", "Fill it in")
        limit = f"data.max_length ({self.max_length:,} tokens)"
        if is_cut and self.job.data.on_too_long != "truncate":
            return TooLong(f"the row is beyond {limit}")
        chosen, rejected = chosen.first(self.max_length), rejected.first(self.max_length)
        if not (chosen.loss_mask.any() and rejected.loss_mask.any()):
            return TooLong(f"the prompt alone fills {limit}")
        if np.array_equal(chosen.tokens, rejected.tokens):
            return TooLong(f"the answers differ only beyond {limit}")
        return None

    def reference_scores(self, network: Network, batch: Batch) -> Tensor:
        """[examples, 2]: the log-probabilities of the chosen and the rejected answer."""
        return -network.segment_losses(batch).view(-1, 2)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        import torch.nn.functional as F

        rewards = self._beta * (self.reference_scores(network, batch) - batch.labels)
        return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).sum()

    def probe(self, network: Network, batch: Batch) -> Tensor:
        """Each segment has its own weight, as in the loss."""
        import torch

        losses = network.segment_losses(batch)
        return (losses * torch.arange(1, len(losses) + 1, device=losses.device)).sum()

    @property
    def metrics(self) -> Mapping[str, bool]:
        return {"loss": False, "accuracy": True, "margin": True}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        log_probs = predict_batches(self.reference_scores, examples.all())
        chosen, rejected = (self._beta * (log_probs.astype(np.float64) - examples.labels)).T
        scores = {
            "loss": np.logaddexp(0, rejected - chosen),
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
        }
        return Evaluation({name: float(values.mean()) for name, values in scores.items()})

    def describe(self, example: Example) -> dict[str, Any]:
        chosen, rejected = map(self._sft.describe, example.segments())
        pieces = [("chosen:\n", False), *chosen["pieces"]]
        pieces += [("\nrejected:\n", False), *rejected["pieces"]]
        return chosen | {"pieces": pieces, "rejected": rejected["supervised"]}


def _conversation_roles(roles: Roles) -> Roles:
    """The roles by which the template is chosen."""
    return roles if "prompt" in roles else {"messages": ["chosen"]}
