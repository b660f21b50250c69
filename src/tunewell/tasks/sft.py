"""Supervised fine-tuning of a language model, on the replies in conversations or on plain text."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data import tokenized
from tunewell.data.columns import Roles, has_turns
from tunewell.data.encoding import EncodedChunk
from tunewell.data.examples import Examples
from tunewell.data.rows import Chunk
from tunewell.errors import Refused
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.metrics.row_scores import RowScores, perplexity
from tunewell.models.heads import LANGUAGE_MODEL
from tunewell.rendering.configuration import choose_template
from tunewell.rendering.renderer import ChatRenderer, DocumentRenderer
from tunewell.tasks import distillation, sft_encoding
from tunewell.tasks.base import ANSWER_METRICS, NO_DATA, Task, TaskData
from tunewell.tasks.detect.sft import SHAPES, SftDetector
from tunewell.tasks.frequency_baseline import frequency_baseline

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import Loss
    from tunewell.tasks.running import PredictBatches

MAX_TARGET_LENGTH = 512


class Sft(Task):
    """Trains a language model with the cross-entropy of each supervised token.

    Its rows are conversations, prompts with responses, plain documents, or token ids.
    """

    head = LANGUAGE_MODEL
    shapes = SHAPES
    detector = SftDetector()
    keys = (
        "train.label_smoothing", "data.prompt_prefix", "data.max_target_length", "distill",
        "train.vision", "data.max_image_size", "data.image_args",
    )  # fmt: skip
    runs_on_xla = True

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        if "input_ids" in roles:
            self.wanted += tokenized.COMPANIONS
        if data.train is not None:  # Only then is it known whether any row has an image.
            _check_image_keys(job, spec)
            self.runs_on_xla = not spec.is_shown_media

    @cached_property
    def renderer(self) -> ChatRenderer | DocumentRenderer:
        """The renderer for this task's rows, which are either conversations or documents."""
        if has_turns(self.roles):
            return ChatRenderer(self.spec, self.job)
        return DocumentRenderer(self.spec, self.job)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        """Check the keys of generation metrics, and choose the target length and the template."""
        super().configure(job, spec, roles)
        if job.eval.samples and (job.data.loss_on == "all" or "text" in roles):
            raise Refused(
                "eval.samples, and any metric of answers, need replies that stand apart from their "
                "prompts. Remove it, or train on prompts and responses without data.loss_on=all."
            )
        if job.eval.metric == "tool_calls" and job.data.loss_on != "last":
            job.eval.turns = job.eval.turns or "all"  # A tool call is seldom the last reply.
        if job.eval.turns == "all" and job.data.loss_on == "last":
            raise Refused("eval.turns=all needs every reply marked. Remove data.loss_on=last.")
        _configure_target_length(job, spec)
        choose_template(job, spec, roles)

    def cache_key(self) -> dict[str, Any]:
        # The text of each reply is cached only if generation metrics will need it.
        return super().cache_key() | {"references": bool(self.job.eval.samples)}

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        if "input_ids" in self.roles:
            return sft_encoding.encode_token_ids(self, chunk)
        if isinstance(self.renderer, ChatRenderer):
            return sft_encoding.encode_conversations(self, self.renderer, chunk)
        return sft_encoding.encode_documents(self, self.renderer, chunk)

    def loss(self, network: Network, batch: Batch) -> Loss:
        """Sum the loss of the supervised tokens, with any teacher's and any router's loss."""
        if distillation.has_teacher(batch):
            loss = distillation.mix_tokens(self.job, network, batch)
        else:
            loss = network.token_loss(batch, self.job.train.label_smoothing or 0.0)
        router_losses = network.router_losses(batch)
        if router_losses is None:
            return loss
        # An example's router loss counts once for each of its targets, as its own loss does.
        router_loss = router_losses[batch.segment_ids[batch.supervised]].sum()
        return loss + router_loss, {"router_loss": router_loss}

    def teacher_outputs(
        self, teacher: Task, predict_batches: PredictBatches, own: Examples, theirs: Examples
    ) -> list[np.ndarray]:
        """Return the teacher's likeliest tokens at each supervised position of each example.

        The teacher shares the student's vocabulary, so it reads the student's `own` examples.
        """
        assert self.job.distill is not None
        objective = partial(
            distillation.top_tokens,
            temperature=self.job.distill.temperature,
            vocabulary=self.spec.vocabulary.size,
        )
        padded = predict_batches(objective, own.all())
        return [rows[:count] for rows, count in zip(padded, own.num_targets, strict=True)]

    def example_losses(self, network: Network, batch: Batch) -> Tensor:
        return network.segment_losses(batch)

    @property
    def metrics(self) -> Mapping[str, bool]:
        metrics = {"loss": False, "perplexity": False}
        if self.job.eval.samples:
            metrics |= dict.fromkeys(ANSWER_METRICS, True)
        return metrics

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """Compute the loss, the perplexity, and any generation metrics."""
        evaluation = super().evaluate(predict_batches, examples)
        loss = evaluation.scores["loss"]
        losses = evaluation.row_scores["loss"]
        evaluation.scores = {"loss": loss, "perplexity": perplexity(loss)} | evaluation.scores
        evaluation.row_scores["perplexity"] = RowScores.of("perplexity", **losses.columns)
        return evaluation

    def baseline(self, train: Examples, examples: Examples) -> Baseline:
        """Score guessing tokens by their frequency, or always giving the commonest answer."""
        from tunewell.tasks import generation_eval

        if self.metric.name not in ("loss", "perplexity"):
            return generation_eval.commonest_answer(self, train, examples)
        return frequency_baseline(self, train, examples)


def _check_image_keys(job: Job, spec: ModelSpec) -> None:
    """Refuse the job keys that don't go with rows that have images, or with rows that have none."""
    if spec.is_shown_media and job.distill:
        raise Refused("distill: a language model's teacher is shown no images. Remove the key.")
    if not spec.is_shown_media and job.train.vision:
        raise useless("train.vision", "no row has an image")


def _configure_target_length(job: Job, spec: ModelSpec) -> None:
    """Fill in an encoder-decoder's `data.max_target_length`, and refuse its keys for a decoder."""
    data = job.data
    limit = spec.length_limit
    if not spec.config.is_encoder_decoder:
        if data.max_target_length or job.eval.beams:
            key = "data.max_target_length" if data.max_target_length else "eval.beams"
            raise useless(key, f"it is for encoder-decoders, and {spec.source.name} is a decoder")
    elif data.max_target_length and limit and data.max_target_length > limit:
        raise Refused(
            f"data.max_target_length is {data.max_target_length:,}, but {spec.source.name} takes "
            f"at most {limit:,} tokens. Set it to {limit} or less."
        )
    else:
        usual = min(MAX_TARGET_LENGTH, limit or MAX_TARGET_LENGTH)
        data.max_target_length = data.max_target_length or usual
