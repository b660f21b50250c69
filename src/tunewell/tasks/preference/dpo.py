"""Learning from pairs of answers: DPO and IPO against a reference, SimPO and ORPO without one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data.chat.conversations import preference_of
from tunewell.data.chat.messages import Leftovers
from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.rows import BadRow, Chunk, Pointless, TooLong
from tunewell.errors import Refused
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics.evaluation import Baseline, Cases, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.models.heads import LANGUAGE_MODEL
from tunewell.rendering.configuration import choose_template
from tunewell.rendering.loss_masks import Masked, Text
from tunewell.rendering.renderer import ChatRenderer
from tunewell.tasks.base import NO_DATA, ReferenceTask, TaskData, require_no_dropout
from tunewell.tasks.detect.preference import DpoDetector
from tunewell.tasks.sft import pass_on

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import Loss
    from tunewell.tasks.running import PredictBatches

BETA, SIMPO_BETA, SIMPO_GAMMA = 0.1, 2.0, 0.5
INDIFFERENT = {"loss": math.log(2), "accuracy": 0.5, "margin": 0.0}
APART = "which would make the model differ from its reference"


class Dpo(ReferenceTask):
    """An example's segments are the chosen and the rejected conversation."""

    head = LANGUAGE_MODEL
    shapes = (
        Shape(("chosen", "rejected"), optional=("prompt", "context", "system", "history", "tools")),
    )
    detector = DpoDetector()
    keys = ("train.loss", "train.beta", "train.gamma", "data.prompt_prefix")
    learning_rate_divisor = 10  # it refines what the model can already do
    has_predictions = False
    reference_width = 2

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        self._beta, self._kind = job.train.beta or BETA, job.train.loss or "dpo"

    @cached_property
    def renderer(self) -> ChatRenderer:
        return ChatRenderer(self.spec, self.job)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        require_no_dropout(job, spec, APART)
        if job.data.loss_on == "all":
            raise Refused("data.loss_on: dpo compares the last replies alone. Remove the key.")
        job.data.loss_on = "last"
        train, is_simpo = job.train, job.train.loss == "simpo"
        train.beta = train.beta or (SIMPO_BETA if is_simpo else BETA)
        if is_simpo and train.gamma is None:
            train.gamma = SIMPO_GAMMA
        elif not is_simpo and train.gamma is not None:
            raise useless("train.gamma", "it is for train.loss=simpo")
        choose_template(job, spec, conversation_roles(roles))

    @property
    def needs_reference(self) -> bool:
        return self._kind in ("dpo", "ipo")

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {500: 3}, 1)  # a second epoch over preferences mostly overfits

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        pairs, faults = parse_rows(chunk, self.roles, self._render)
        both = self.renderer.tokenize([text for texts, _ in pairs.values() for text in texts])
        rows = []
        for position, chosen, rejected in zip(pairs, both[::2], both[1::2], strict=True):
            texts, leftovers = pairs[position]
            for each in leftovers:
                pass_on(each, chunk, position, self.roles)
            lost_tokens = sum(side.lost_beyond(self.max_length) for side in (chosen, rejected))
            fault = self._fault(chosen, rejected, lost_tokens > 0)
            if fault:
                faults[position] = fault
            else:
                segments = [side.first(self.max_length).encoding() for side in (chosen, rejected)]
                rows.append(
                    EncodedRow(position, segments, text_hash(texts[0].question), lost_tokens)
                )
        return EncodedChunk.of(rows, faults, self.field_types)

    def _render(self, cells: Cells) -> tuple[list[Text], list[Leftovers]]:
        pair = preference_of(cells, hold_prompt=self.roles.get("prompt") == self.roles["chosen"])
        return [self.renderer.render(each)[0] for each in pair], [each.leftovers for each in pair]

    def _fault(self, chosen: Masked, rejected: Masked, is_cut: bool) -> BadRow | None:
        if np.array_equal(chosen.tokens, rejected.tokens) and not chosen.unread_tokens:
            return Pointless("the chosen and the rejected answer are the same")
        if not (chosen.loss_mask.any() and rejected.loss_mask.any()):
            return BadRow("an answer has no token to learn", "Fill it in")
        limit = f"data.max_length ({self.max_length:,} tokens)"
        if is_cut and not self.truncates:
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

    def make_step(self, examples: list[Example], seed: int, step: int) -> list[Example]:
        """ORPO also learns each chosen conversation, prompt and all, as a mean over the tokens."""
        if self._kind != "orpo":
            return examples
        widened = []
        for example in examples:
            replies, loss_mask = example.fields["loss_mask"], example.fields["loss_mask"].copy()
            if not self.spec.config.is_encoder_decoder:
                loss_mask[1 : example.sizes[0]] = 1
            widened.append(replace(example, fields={"loss_mask": loss_mask, "reply_mask": replies}))
        tokens = sum(np.count_nonzero(e.fields["loss_mask"][: e.sizes[0]]) for e in widened)
        return [replace(example, label=len(examples) / tokens) for example in widened]

    def _losses_and_margins(self, network: Network, batch: Batch) -> Tensor:
        """[examples, 2]. A margin is the chosen answer's reward less the rejected one's."""
        import torch
        import torch.nn.functional as F

        def by_answer(values: Tensor) -> Tensor:
            totals = values.new_zeros(len(batch.lengths))
            return totals.index_add(0, batch.segment_ids[batch.supervised], values).view(-1, 2)

        token_losses, beta = network.token_losses(batch), self._beta
        is_reply = batch.field("reply_mask" if self._kind == "orpo" else "loss_mask")
        is_reply = is_reply[batch.supervised].float()
        scores = -by_answer(token_losses * is_reply)  # [examples, 2] of log-probabilities
        if self.needs_reference:
            scores = scores - batch.labels
        if self._kind != "dpo":
            scores = scores / by_answer(is_reply)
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
        router_loss = router_losses.sum() / 2  # the mean of each pair's
        return loss + router_loss, {"router_loss": router_loss}

    def probe(self, network: Network, batch: Batch) -> Tensor:
        """Each segment has its own weight, as in the loss."""
        import torch

        losses = network.segment_losses(batch)
        return (losses * torch.arange(1, len(losses) + 1, device=losses.device)).sum()

    @property
    def metrics(self) -> Mapping[str, bool]:
        return {"loss": False, "accuracy": True, "margin": True}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        pairs = self.make_step(examples.all(), 0, 0)
        losses, margins = predict_batches(self._losses_and_margins, pairs).astype(np.float64).T
        return judge_pairs(margins, losses)

    def baseline(self, train: Examples, examples: Examples) -> Baseline | None:
        if self.metric.name == "loss" and self._kind != "dpo":
            return None
        like = ", like the untuned model," if self.needs_reference else ""
        return Baseline(f"Having no preference{like}", INDIFFERENT[self.metric.name])

    def describe(self, example: Example) -> dict[str, Any]:
        chosen, rejected = map(super().describe, example.segments())
        pieces = [("chosen:\n", False), *chosen["pieces"]]
        pieces += [("\nrejected:\n", False), *rejected["pieces"]]
        return chosen | {"pieces": pieces, "rejected": rejected["supervised"]}


def judge_pairs(margins: np.ndarray, losses: np.ndarray) -> Evaluation:
    """A margin is the chosen answer's reward less the rejected one's."""
    scores = {
        "loss": RowScores.of("mean", values=losses),
        "accuracy": RowScores.of("share", values=margins > 0),
        "margin": RowScores.of("mean", values=margins),
    }
    evaluation = Evaluation.of(scores)

    def describe(row: int) -> dict[str, Any]:
        preferred = "chosen" if margins[row] > 0 else "rejected"
        return {"label": "chosen", "predicted": preferred, "margin": float(margins[row])}

    badness = np.where(margins > 0, 0, 1 - margins)
    evaluation.cases = Cases(np.arange(len(margins)), badness, describe, "confident_errors")
    return evaluation


def conversation_roles(roles: Roles) -> Roles:
    """The roles by which the template is chosen."""
    return roles if "prompt" in roles else {"messages": ["chosen"]}
