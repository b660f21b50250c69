"""KTO: learning from single answers that are rated as good or bad."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tunewell.console import warn
from tunewell.data.chat.conversations import conversation_of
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
from tunewell.tasks.preference.dpo import APART, BETA
from tunewell.tasks.running import Runner
from tunewell.tasks.sft import pass_on

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import Loss
    from tunewell.tasks.running import PredictBatches

NAMES = ["bad", "good"]
LOPSIDED = 2  # times as many of one kind, beyond which weights are advised


class Kto(ReferenceTask):
    """An example's segments are its conversation, and its prompt with another row's answer.

    The second only estimates how far the model has moved from its reference, as a baseline.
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
        self._beta, self._weights = job.train.beta or BETA, np.ones(2)
        if data.train is not None:
            self._read_training_set(data.train)

    @cached_property
    def renderer(self) -> ChatRenderer:
        return ChatRenderer(self.spec, self.job)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        require_no_dropout(job, spec, APART)
        if job.data.loss_on == "all":
            raise Refused("data.loss_on: kto rates the last reply alone. Remove the key.")
        job.data.loss_on, job.train.beta = "last", job.train.beta or BETA
        choose_template(job, spec, roles)

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {1000: 3}, 1)

    def default_batch_size(self, rows: int) -> int:
        return 16  # fewer would make a noisy baseline

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        parsed, faults = parse_rows(chunk, self.roles, self._parse)
        wholes = self.renderer.tokenize([text for text, _, _ in parsed.values()])
        kept, rows = [], []
        for (position, (text, is_good, leftovers)), whole in zip(
            parsed.items(), wholes, strict=True
        ):
            pass_on(leftovers, chunk, position, self.roles)
            own, lost_tokens = whole.first(self.max_length), whole.lost_beyond(self.max_length)
            fault = self._fault(own, lost_tokens > 0)
            if fault:
                faults[position] = fault
                continue
            kept.append((own, is_good))
            rows.append(EncodedRow(position, [], text_hash(text.question), lost_tokens))
        for index, (row, (own, is_good)) in enumerate(zip(rows, kept, strict=True)):
            # The nearest row before it that has another prompt, going round.
            others = range(index - 1, index - len(rows), -1)
            other = next((n for n in others if rows[n].input_hash != row.input_hash), index)
            mismatched = _with_answer(own, kept[other][0]).first(self.max_length)
            row.segments = [_encoding(each, is_good) for each in (own, mismatched)]
        return EncodedChunk.of(rows, faults, self.field_types)

    def _parse(self, cells: Cells) -> tuple[Text, bool, Leftovers]:
        is_good = rating_of(cells["label"][0])
        if is_good is None:
            cause = f"the label {quoted(cells['label'][0])} doesn't say whether the answer is good"
            raise BadRow(cause, "Give true or false")
        conversation = conversation_of(cells, answered=True)
        return self.renderer.render(conversation)[0], is_good, conversation.leftovers

    def _fault(self, kept: Masked, is_cut: bool) -> BadRow | None:
        limit = f"data.max_length ({self.max_length:,} tokens)"
        if is_cut and not self.truncates:
            return TooLong(f"the row is beyond {limit}")
        if kept.loss_mask.any():
            return None
        return (
            TooLong(f"the prompt alone fills {limit}") if is_cut else BadRow("the answer is empty")
        )

    def check_data(self, train: Examples) -> None:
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

    def _read_training_set(self, train: Examples) -> None:
        ratings, asked = _ratings(train), self.job.train.class_weights
        bad, good = np.bincount(ratings, minlength=2).tolist()
        if asked:
            self._weights = np.array(targets.class_weights(asked, NAMES, ratings))
        elif max(bad, good) > LOPSIDED * min(bad, good) > 0:
            fix = "Consider train.class_weights=balanced"
            warn(f"There are {plural(good, 'good answer')} and {bad:,} bad. {fix}.")

    def reference_scores(self, network: Network, batch: Batch) -> Tensor:
        """[examples, 2]: the log-probabilities of its own and of the other row's answer."""
        return -network.segment_losses(batch).view(-1, 2)

    def prepare_step(self, runner: Runner, examples: list[Example], seed: int, step: int) -> Step:
        """Each example's label becomes the log-probability to beat, and a signed weight."""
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
        """The loss is not weighted. An answer is taken for good if it beats the baseline."""
        log_probs = predict_batches(self.reference_scores, examples.all()).astype(np.float64)
        own, mismatched = (log_probs - examples.labels).T
        rewards, ratings = self._beta * (own - max(0, mismatched.mean())), _ratings(examples)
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
    """1 for good, and 0 for bad."""
    cache = examples.cache
    return cache.fields["is_good"][cache.starts["tokens"][examples.ids]].astype(np.int64)


def _with_answer(asked: Masked, answered: Masked) -> Masked:
    prompt = asked.tokens[: asked.loss_mask.argmax()]
    tokens = np.concatenate([prompt, answered.tokens[answered.loss_mask]])
    return Masked(tokens, np.arange(len(tokens)) >= len(prompt))


def _encoding(masked: Masked, is_good: bool) -> Encoding:
    flags = np.full(len(masked.tokens), is_good)
    return Encoding(masked.tokens, {"loss_mask": masked.loss_mask, "is_good": flags})
