"""KTO: learning from single answers that are rated as good or bad."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tunewell.console import warn
from tunewell.data.chat.conversations import conversation_of, report_leftovers
from tunewell.data.chat.messages import Leftovers
from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.labels import targets
from tunewell.data.labels.ratings import rating_of
from tunewell.data.rows import BadRow, Chunk, TooLong
from tunewell.errors import Refused, plural, quoted
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.metrics.evaluation import Baseline, Cases, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.models.heads import LANGUAGE_MODEL
from tunewell.rendering.configuration import choose_template
from tunewell.rendering.loss_masks import Masked, Text
from tunewell.rendering.renderer import ChatRenderer
from tunewell.tasks.base import NO_DATA, ReferenceTask, Step, TaskData, require_no_dropout
from tunewell.tasks.detect.preference import KtoDetector
from tunewell.tasks.preference.dpo import BETA, WHY_NO_DROPOUT
from tunewell.tasks.running import Runner

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import Loss
    from tunewell.tasks.running import PredictBatches

NAMES = ["bad", "good"]
LOPSIDED = 2  # Class weights are advised if one rating is more than this many times as common.


class Kto(ReferenceTask):
    """Trains a language model on single answers, each of which is rated as good or bad.

    An example has two segments: its own conversation, and its prompt followed by another row's
    answer. The second is not trained on. It estimates the KL divergence from the reference model,
    which a good answer's reward must exceed.
    """

    head = LANGUAGE_MODEL
    shapes = (
        Shape(("prompt", "response", "label"), optional=("context", "system", "history", "tools")),
        Shape(("messages", "label"), optional=("system", "tools")),
    )
    detector = KtoDetector()
    keys = ("train.beta", "train.class_weights", "data.prompt_prefix")
    token_fields: ClassVar = {"is_good": np.uint8}
    learning_rate_divisor = 10
    has_predictions = False
    reference_width = 2

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        self._beta = job.train.beta or BETA
        self._weights = np.ones(2)  # of a bad and of a good answer's loss
        if data.train is not None and job.train.class_weights:
            ratings = _ratings(data.train)
            self._weights = np.array(targets.class_weights(job.train.class_weights, NAMES, ratings))

    @cached_property
    def renderer(self) -> ChatRenderer:
        return ChatRenderer(self.spec, self.job)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        """Fill in `train.beta` and the template. Only the last reply is rated."""
        require_no_dropout(job, spec, WHY_NO_DROPOUT)
        if job.data.loss_on == "all":
            raise Refused("data.loss_on: kto rates the last reply alone. Remove the key.")
        job.data.loss_on = "last"
        job.train.beta = job.train.beta or BETA
        choose_template(job, spec, roles)

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {1000: 3}, 1)

    def default_batch_size(self, rows: int) -> int:
        return 16  # Fewer examples would make the KL estimate noisy.

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        parsed, faults = parse_rows(chunk, self.roles, self._parse)
        sequences = self.renderer.tokenize([text for text, _, _ in parsed.values()])
        rows = []
        answers = []  # For each of the rows, its truncated sequence and its rating.
        for position, sequence in zip(parsed, sequences, strict=True):
            text, is_good, leftovers = parsed[position]
            report_leftovers(leftovers, chunk, position, self.roles)
            try:
                kept, lost_tokens = self._truncate(sequence)
            except BadRow as fault:
                faults[position] = fault
                continue
            answers.append((kept, is_good))
            rows.append(EncodedRow(position, [], text_hash(text.question), lost_tokens))

        for index, (row, (own, is_good)) in enumerate(zip(rows, answers, strict=True)):
            # Borrow the answer of the nearest earlier row with another prompt, wrapping around.
            earlier = range(index - 1, index - len(rows), -1)
            other = next((n for n in earlier if rows[n].input_hash != row.input_hash), index)
            mismatched = _with_answer(own, answers[other][0]).first(self.max_length)
            row.segments = [_encoding(own, is_good), _encoding(mismatched, is_good)]
        return EncodedChunk.of(rows, faults, self.field_types)

    def _parse(self, cells: Cells) -> tuple[Text, bool, Leftovers]:
        """Return a row's rendered text, whether its answer is good, and what was left unread."""
        is_good = rating_of(cells["label"][0])
        if is_good is None:
            cause = f"the label {quoted(cells['label'][0])} doesn't say whether the answer is good"
            raise BadRow(cause, "Give true or false")
        conversation = conversation_of(cells, answered=True)
        return self.renderer.render(conversation)[0], is_good, conversation.leftovers

    def _truncate(self, sequence: Masked) -> tuple[Masked, int]:
        """Truncate a sequence and count the tokens lost, or raise `BadRow` if no answer is left."""
        limit = f"data.max_length ({self.max_length:,} tokens)"
        lost_tokens = sequence.lost_beyond(self.max_length)
        if lost_tokens and not self.truncates:
            raise TooLong(f"the row is beyond {limit}")
        kept = sequence.first(self.max_length)
        if kept.loss_mask.any():
            return kept, lost_tokens
        if lost_tokens:
            raise TooLong(f"the prompt alone fills {limit}")
        raise BadRow("the answer is empty")

    def check_data(self, train: Examples) -> None:
        """Refuse a training set that has only one rating, and warn if the two are imbalanced."""
        bad, good = np.bincount(_ratings(train), minlength=2).tolist()
        if not bad:
            raise Refused(
                "Every training answer is rated good, and kto needs bad ones to compare them "
                "with. Add some, or set task=sft to learn these answers."
            )
        if not good:
            raise Refused(
                "Every training answer is rated bad, and kto needs good ones to compare them "
                "with. Add some, or check data.columns.label."
            )
        if not self.job.train.class_weights and max(bad, good) > LOPSIDED * min(bad, good):
            fix = "Consider train.class_weights=balanced"
            warn(f"There are {plural(good, 'good answer')} and {bad:,} bad. {fix}.")

    def reference_scores(self, network: Network, batch: Batch) -> Tensor:
        """Return the log-probabilities of the own and the mismatched answer, as [examples, 2]."""
        return -network.segment_losses(batch).view(-1, 2)

    def prepare_step(self, runner: Runner, examples: list[Example], seed: int, step: int) -> Step:
        """Estimate the step's KL divergence, and keep only each example's own conversation.

        Its label becomes the log-probability to beat, and a weight that is negative for a bad
        answer.
        """
        own, mismatched = zip(*(example.segments() for example in examples), strict=True)
        references = np.array([example.label for example in examples], np.float64)
        log_probs = -runner(self.example_losses, list(mismatched))
        kl = max(0.0, float(np.mean(log_probs - references[:, 1])))
        trained = []
        for example, reference in zip(own, references[:, 0], strict=True):
            is_good = int(example.fields["is_good"][0])
            weight = self._weights[is_good] if is_good else -self._weights[is_good]
            trained.append(replace(example, label=np.array([reference + kl, weight])))
        return Step(trained, {"kl": kl})

    def example_losses(self, network: Network, batch: Batch) -> Tensor:
        return network.segment_losses(batch)

    def loss(self, network: Network, batch: Batch) -> Loss:
        baselines, weights = batch.labels.T
        rewards = self._beta * (-network.segment_losses(batch) - baselines)
        loss = (weights.abs() * (-weights.sign() * rewards).sigmoid()).sum()
        router_losses = network.router_losses(batch)
        if router_losses is None:
            return loss
        return loss + router_losses.sum(), {"router_loss": router_losses.sum()}

    @property
    def metrics(self) -> Mapping[str, bool]:
        return {"loss": False, "accuracy": True}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """Compute the unweighted loss, and the share of answers whose reward has the right sign."""
        log_probs = predict_batches(self.reference_scores, examples.all()).astype(np.float64)
        own, mismatched = (log_probs - examples.labels).T
        rewards = self._beta * (own - max(0, mismatched.mean()))
        ratings = _ratings(examples)
        margins = np.where(ratings, rewards, -rewards)
        evaluation = Evaluation.of({
            "loss": RowScores.of("mean", values=np.exp(-np.logaddexp(0, margins))),
            "accuracy": RowScores.of("share", values=margins > 0),
        })  # fmt: skip

        def describe(row: int) -> dict[str, Any]:
            predicted = NAMES[int(rewards[row] > 0)]
            return {
                "label": NAMES[ratings[row]],
                "predicted": predicted,
                "reward": float(rewards[row]),
            }

        badness = np.where(margins > 0, 0, 1 - margins)
        evaluation.cases = Cases(np.arange(len(margins)), badness, describe, "confident_errors")
        return evaluation

    def baseline(self, train: Examples, examples: Examples) -> Baseline:
        """Score the untuned model's loss, or the accuracy of always giving the commoner rating."""
        if self.metric.name == "loss":
            return Baseline("Having no preference, like the untuned model,", 0.5)
        commonest = round(_ratings(train).mean())
        share = float((_ratings(examples) == commonest).mean())
        return Baseline(f"Taking every answer for {NAMES[commonest]}", share)

    def describe(self, example: Example) -> dict[str, Any]:
        described = super().describe(example.segments()[0])
        rating = NAMES[example.fields["is_good"][0]]
        return described | {
            "pieces": [(f"{rating}:\n", False), *described["pieces"]],
            "rating": rating,
        }


def _ratings(examples: Examples) -> np.ndarray:
    """Return each example's rating, which is 1 for a good answer and 0 for a bad one."""
    cache = examples.cache
    return cache.fields["is_good"][cache.starts["tokens"][examples.ids]].astype(np.int64)


def _with_answer(asked: Masked, answered: Masked) -> Masked:
    """Join the prompt of one sequence with the answer of another."""
    prompt = asked.tokens[: asked.loss_mask.argmax()]
    tokens = np.concatenate([prompt, answered.tokens[answered.loss_mask]])
    return Masked(tokens, np.arange(len(tokens)) >= len(prompt))


def _encoding(masked: Masked, is_good: bool) -> Encoding:
    """Build a segment that carries its rating on every token."""
    flags = np.full(len(masked.tokens), is_good)
    return Encoding(masked.tokens, {"loss_mask": masked.loss_mask, "is_good": flags})
