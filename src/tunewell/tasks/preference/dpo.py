"""Direct preference optimization (DPO), and its relatives IPO, SimPO and ORPO."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data.chat.conversations import Conversation, report_leftovers
from tunewell.data.columns import Roles
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.rows import BadRow, Chunk, Pointless, TooLong
from tunewell.errors import Refused
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.models.heads import LANGUAGE_MODEL
from tunewell.rendering.configuration import choose_template
from tunewell.rendering.loss_masks import Masked, Text
from tunewell.rendering.renderer import ChatRenderer
from tunewell.tasks.base import NO_DATA, ReferenceTask, TaskData, require_no_dropout
from tunewell.tasks.detect.preference import DpoDetector
from tunewell.tasks.preference import pairs

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import Loss
    from tunewell.tasks.running import PredictBatches

BETA = 0.1
SIMPO_BETA = 2.0
SIMPO_GAMMA = 0.5
WHY_NO_DROPOUT = "which would make the model differ from its reference"


class Dpo(ReferenceTask):
    """Trains a language model to prefer the chosen answer of each pair to the rejected one.

    An example has two segments: the chosen and the rejected conversation. DPO and IPO compare the
    model with its untuned self as a reference, and SimPO and ORPO need none.
    """

    head = LANGUAGE_MODEL
    shapes = pairs.SHAPES
    detector = DpoDetector()
    keys = ("train.loss", "train.beta", "train.gamma", "data.prompt_prefix")
    learning_rate_divisor = 10  # It only refines what the model can already do.
    has_predictions = False
    reference_width = 2

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        self._beta = job.train.beta or BETA
        self._kind = job.train.loss or "dpo"

    @cached_property
    def renderer(self) -> ChatRenderer:
        return ChatRenderer(self.spec, self.job)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        """Fill in the loss's defaults and the template. Only the last reply is compared."""
        require_no_dropout(job, spec, WHY_NO_DROPOUT)
        if job.data.loss_on == "all":
            raise Refused("data.loss_on: dpo compares the last replies alone. Remove the key.")
        job.data.loss_on = "last"
        train = job.train
        is_simpo = train.loss == "simpo"
        train.beta = train.beta or (SIMPO_BETA if is_simpo else BETA)
        if is_simpo and train.gamma is None:
            train.gamma = SIMPO_GAMMA
        elif not is_simpo and train.gamma is not None:
            raise useless("train.gamma", "it is for train.loss=simpo")
        choose_template(job, spec, pairs.conversation_roles(roles))

    @property
    def needs_reference(self) -> bool:
        return self._kind in ("dpo", "ipo")

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {500: 3}, 1)  # A second epoch over preferences mostly overfits.

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        rendered, faults = parse_rows(chunk, self.roles, self._render)
        sequences = self.renderer.tokenize(
            [text for texts, _ in rendered.values() for text in texts]
        )
        rows = []
        for position, chosen, rejected in zip(
            rendered, sequences[::2], sequences[1::2], strict=True
        ):
            texts, conversations = rendered[position]
            for conversation in conversations:
                report_leftovers(conversation.leftovers, chunk, position, self.roles)
            try:
                segments, lost_tokens = self._truncate(chosen, rejected)
            except BadRow as fault:
                faults[position] = fault
                continue
            rows.append(EncodedRow(position, segments, text_hash(texts[0].question), lost_tokens))
        return EncodedChunk.of(rows, faults, self.field_types)

    def _render(self, cells: Cells) -> tuple[list[Text], list[Conversation]]:
        """Return a row's chosen and rejected text, and the conversations that they render."""
        conversations = pairs.read_pair(cells, self.roles)
        return [self.renderer.render(each)[0] for each in conversations], conversations

    def _truncate(self, chosen: Masked, rejected: Masked) -> tuple[list[Encoding], int]:
        """Truncate a pair, and return its two segments and the number of tokens lost.

        Raises `BadRow` if the pair teaches nothing, either as it is or once it is truncated.
        """
        if np.array_equal(chosen.tokens, rejected.tokens) and not chosen.unread_tokens:
            raise Pointless("the chosen and the rejected answer are the same")
        if not (chosen.loss_mask.any() and rejected.loss_mask.any()):
            raise BadRow("an answer has no token to learn", "Fill it in")
        limit = f"data.max_length ({self.max_length:,} tokens)"
        lost_tokens = chosen.lost_beyond(self.max_length) + rejected.lost_beyond(self.max_length)
        if lost_tokens and not self.truncates:
            raise TooLong(f"the row is beyond {limit}")
        chosen = chosen.first(self.max_length)
        rejected = rejected.first(self.max_length)
        if not (chosen.loss_mask.any() and rejected.loss_mask.any()):
            raise TooLong(f"the prompt alone fills {limit}")
        if np.array_equal(chosen.tokens, rejected.tokens):
            raise TooLong(f"the answers differ only beyond {limit}")
        return [chosen.encoding(), rejected.encoding()], lost_tokens

    def reference_scores(self, network: Network, batch: Batch) -> Tensor:
        """Return the log-probabilities of the chosen and the rejected answer, as [examples, 2]."""
        return -network.segment_losses(batch).view(-1, 2)

    def make_step(self, examples: list[Example], seed: int, step: int) -> list[Example]:
        """Add ORPO's supervised term to a step's examples. The other losses use them as they are.

        ORPO also learns each chosen conversation whole, so the loss mask is widened, and the
        replies are kept in `reply_mask`. The label becomes the weight that averages this term over
        the step's tokens.
        """
        if self._kind != "orpo":
            return examples
        widened = []
        for example in examples:
            replies = example.fields["loss_mask"]
            loss_mask = replies.copy()
            if not self.spec.config.is_encoder_decoder:
                loss_mask[1 : example.sizes[0]] = 1
            widened.append(replace(example, fields={"loss_mask": loss_mask, "reply_mask": replies}))
        tokens = sum(np.count_nonzero(e.fields["loss_mask"][: e.sizes[0]]) for e in widened)
        return [replace(example, label=len(examples) / tokens) for example in widened]

    def _losses_and_margins(self, network: Network, batch: Batch) -> Tensor:
        """Return each pair's loss and margin, as [examples, 2].

        The margin is the chosen answer's implicit reward minus the rejected answer's.
        """
        import torch
        import torch.nn.functional as F

        def by_answer(values: Tensor) -> Tensor:
            """Sum [supervised tokens] into [examples, 2], for the chosen and rejected answer."""
            totals = values.new_zeros(len(batch.lengths))
            return totals.index_add(0, batch.segment_ids[batch.supervised], values).view(-1, 2)

        beta = self._beta
        token_losses = network.token_losses(batch)  # [supervised tokens]
        is_reply = batch.field("reply_mask" if self._kind == "orpo" else "loss_mask")
        is_reply = is_reply[batch.supervised].float()
        scores = -by_answer(token_losses * is_reply)  # [examples, 2] of log-probabilities
        if self.needs_reference:
            scores = scores - batch.labels  # The labels are the reference's log-probabilities.
        if self._kind != "dpo":
            scores = scores / by_answer(is_reply)  # The other losses average over the tokens.
        lead = scores[:, 0] - scores[:, 1]

        if self._kind == "ipo":
            losses = (lead - 1 / (2 * beta)) ** 2
        elif self._kind == "orpo":
            log_odds = scores - (-scores.clamp(max=-1e-7).expm1()).log()
            losses = by_answer(token_losses)[:, 0] * batch.labels
            losses = losses - beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        else:
            losses = -F.logsigmoid(beta * lead - (self.job.train.gamma or 0.0))
        return torch.stack([losses, beta * lead], 1)

    def loss(self, network: Network, batch: Batch) -> Loss:
        loss = self._losses_and_margins(network, batch)[:, 0].sum()
        router_losses = network.router_losses(batch)
        if router_losses is None:
            return loss
        router_loss = router_losses.sum() / 2  # A pair's is the mean of its two answers'.
        return loss + router_loss, {"router_loss": router_loss}

    @property
    def metrics(self) -> Mapping[str, bool]:
        return {"loss": False, "accuracy": True, "margin": True}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        prepared = self.make_step(examples.all(), 0, 0)
        losses, margins = predict_batches(self._losses_and_margins, prepared).astype(np.float64).T
        return pairs.evaluate_pairs(margins, losses)

    def baseline(self, train: Examples, examples: Examples) -> Baseline | None:
        """Score a model that has no preference, or return None if its loss is not a constant."""
        if self.metric.name == "loss" and self._kind != "dpo":
            return None
        like = ", like the untuned model," if self.needs_reference else ""
        return Baseline(f"Having no preference{like}", pairs.INDIFFERENT[self.metric.name])

    def describe(self, example: Example) -> dict[str, Any]:
        """Show the chosen and the rejected conversation, one after the other, for `plan`."""
        chosen, rejected = map(super().describe, example.segments())
        pieces = [("chosen:\n", False), *chosen["pieces"]]
        pieces += [("\nrejected:\n", False), *rejected["pieces"]]
        return chosen | {"pieces": pieces, "rejected": rejected["supervised"]}
