"""Supervised fine-tuning of a language model: on replies, or on plain text."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data import tokenized
from tunewell.data.chat.conversations import conversation_of
from tunewell.data.chat.messages import Leftovers
from tunewell.data.checks.remarks import MAX_UNREAD
from tunewell.data.columns import Roles
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.labels import label_cells
from tunewell.data.order import permutation
from tunewell.data.rows import BadRow, Chunk, Pointless, TooLong, folded
from tunewell.errors import Refused, quoted
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.metrics.row_scores import RowScores, perplexity
from tunewell.models.heads import LANGUAGE_MODEL
from tunewell.rendering.configuration import choose_template
from tunewell.rendering.image_tokens import up_to_last_target
from tunewell.rendering.loss_masks import Masked, Text
from tunewell.rendering.renderer import ChatRenderer, DocumentRenderer, has_turns
from tunewell.tasks import distillation
from tunewell.tasks.base import ANSWER_METRICS, NO_DATA, Task, TaskData
from tunewell.tasks.detect.sft import SHAPES, SftDetector

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import Loss
    from tunewell.tasks.running import PredictBatches

ROWS_FOR_FREQUENCIES = 20_000
MAX_TARGET_LENGTH = 512


class Sft(Task):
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
        self._room = self.max_length + (job.data.max_target_length or 0)  # for a whole example
        self.template = getattr(self.renderer, "template", None)
        self.tokenize = self.renderer.tokenize
        if "input_ids" in roles:
            self.wanted += tokenized.COMPANIONS
        if data.train is not None:
            self._read_training_set(data.train)

    @cached_property
    def renderer(self) -> ChatRenderer | DocumentRenderer:
        if has_turns(self.roles):
            return ChatRenderer(self.spec, self.job)
        return DocumentRenderer(self.spec, self.job)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        super().configure(job, spec, roles)
        if job.eval.samples and (job.data.loss_on == "all" or "text" in roles):
            raise Refused(
                "eval.samples, and any metric of answers, need replies that stand apart from their "
                "prompts. Remove it, or train on prompts and responses without data.loss_on=all."
            )
        if job.eval.metric == "tool_calls" and job.data.loss_on != "last":
            job.eval.turns = job.eval.turns or "all"  # a call is seldom the last reply
        if job.eval.turns == "all" and job.data.loss_on == "last":
            raise Refused("eval.turns=all needs every reply marked. Remove data.loss_on=last.")
        _configure_lengths(job, spec)
        choose_template(job, spec, roles)

    def _read_training_set(self, train: Examples) -> None:
        if self.spec.is_shown_media and self.job.distill:
            raise Refused("distill: a language model's teacher is shown no images. Remove the key.")
        if self.spec.is_shown_media:
            self.runs_on_xla = False
        elif self.job.train.vision:
            raise useless("train.vision", "no row has an image")

    def cache_key(self) -> dict[str, Any]:
        keeps_references = bool(self.job.eval.samples)
        return super().cache_key() | {"version": self.job.version, "references": keeps_references}

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        if "input_ids" in self.roles:
            return self._encode_ids(chunk)
        if self.template is None:
            documents, faults = parse_rows(chunk, self.roles, self.renderer.render)
            if self.job.data.on_too_long == "split":
                return EncodedChunk.of(self._split(documents), faults, self.field_types)
            by_row = {position: [Text(text, None, text)] for position, text in documents.items()}
        else:
            parsed, faults = parse_rows(chunk, self.roles, partial(self._render_row, chunk))
            by_row = {position: texts for position, (texts, _) in parsed.items()}
            for position, (_, leftovers) in parsed.items():
                pass_on(leftovers, chunk, position, self.roles)

        tokenized_texts = iter(self.tokenize([text for row in by_row.values() for text in row]))
        examples = []
        for position, texts in by_row.items():
            wholes = [next(tokenized_texts) for _ in texts]
            try:
                examples += self._examples(position, texts, wholes)
            except BadRow as fault:
                faults[position] = fault
        return EncodedChunk.of(examples, faults, self.field_types)

    def _examples(self, position: int, texts: list[Text], wholes: list[Masked]) -> list[EncodedRow]:
        """One row's. A text whose replies are all cut away counts as lost."""
        examples: list[EncodedRow] = []
        lost_tokens = sum(whole.lost_beyond(self._room) for whole in wholes)
        for text, whole in zip(texts, wholes, strict=True):
            kept = whole.first(self._room)
            if text.images:
                kept = up_to_last_target(kept)
            identity = text.text if examples else text.question  # a row is no copy of itself
            example = EncodedRow(position, [kept.encoding()], text_hash(identity))
            if text.images:
                example.media = self.renderer.image_tokens.place(text.images, kept.tokens)
            example.num_targets = int(np.count_nonzero(kept.loss_mask))
            if self.job.eval.samples and text.spans:
                example.reference = json.dumps([text.text[start:end] for start, end in text.spans])
            if example.num_targets:
                examples.append(example)
        fault = self._fault(lost_tokens > 0, has_targets=bool(examples))
        if fault:
            raise fault
        examples[0].lost_tokens = lost_tokens
        return examples

    def _split(self, documents: dict[int, str]) -> list[EncodedRow]:
        examples = []
        split = self.tokenize.split(list(documents.values()))
        for position, windows in zip(documents, split, strict=True):
            for window in windows:
                example = EncodedRow(position, [window.encoding()], text_hash(window.tokens.data))
                example.num_targets = len(window.tokens) - 1
                examples.append(example)
        return examples

    def _fault(self, is_cut: bool, has_targets: bool) -> BadRow | None:
        max_target = self.job.data.max_target_length
        if is_cut and not self.truncates and max_target:
            limits = f"{self.max_length:,} tokens, or its target more than {max_target:,}"
            return TooLong(f"the source has more than {limits} (data.max_target_length)")
        if is_cut and not self.truncates:
            return TooLong(f"the row has more than {self.max_length:,} tokens")
        if is_cut and not has_targets:
            return TooLong(f"the prompt alone fills data.max_length ({self.max_length:,} tokens)")
        return None if has_targets else BadRow("the row has no token to learn", "Add a reply")

    def _render_row(self, chunk: Chunk, cells: Cells) -> tuple[list[Text], Leftovers]:
        if "label" in cells:
            mark = cells["label"][0]
            if label_cells.flag_of(mark) is None or mark in (None, ""):
                cause = f"the label {quoted(mark)} doesn't say whether the answer is good"
                raise BadRow(cause, "Give true or false")
            if not label_cells.flag_of(mark):
                raise Pointless("the answer is marked as bad")
        conversation = conversation_of(
            cells, answered=True, takes_images=self.spec.media is not None
        )
        return self.renderer.render_with_media(conversation, chunk), conversation.leftovers

    def _encode_ids(self, chunk: Chunk) -> EncodedChunk:
        label_columns = self.roles.get("label", [])
        beside = tokenized.COMPANIONS + label_columns
        rows = tokenized.TokenRows(chunk, self.roles["input_ids"][0], beside, self.spec.vocabulary)
        loss_mask = np.ones(len(rows.tokens), dtype=bool)
        for name in ("completion_mask", "assistant_masks"):
            if name in rows.beside:
                loss_mask &= rows.beside[name] != 0
        if label_columns and label_columns[0] in rows.beside:
            labels = rows.beside[label_columns[0]]
            loss_mask &= labels != tokenized.IGNORED
            fault = BadRow("the labels are not the input_ids or -100", "Give them unshifted")
            rows.reject(rows.count(loss_mask & (labels != rows.tokens)) > 0, fault)
        if self.job.data.loss_on == "all":
            loss_mask[:] = True
        loss_mask[rows.starts()[rows.lengths > 0]] = False
        rows.beside = {"loss_mask": loss_mask}
        rows.limit(self.max_length, self.truncates)
        for position in np.flatnonzero(rows.count(rows.beside["loss_mask"]) == 0).tolist():
            no_targets = self._fault(bool(rows.lost_tokens[position]), has_targets=False)
            assert no_targets is not None
            rows.faults.setdefault(position, no_targets)
        rows.drop_faults()
        return EncodedChunk(
            tokens=rows.tokens,
            fields=rows.beside,
            lengths=rows.lengths,
            positions=rows.positions,
            num_targets=rows.count(rows.beside["loss_mask"]),
            texts=rows.hashes(),
            lost_tokens=rows.lost_tokens,
            faults=rows.faults,
        )

    def prompt_ids(self, cells: Cells) -> list[int]:
        return self.renderer.prompt_ids(cells)

    def prompt(self, cells: Cells, chunk: Chunk) -> Example:
        return self.renderer.generation_prompt(cells, chunk).example

    def lost_of_prompt(self, cells: Cells) -> int:
        if not self.job.data.max_target_length:
            return 0
        return self.renderer.generation_prompt(cells, Chunk("", "row", [], {})).lost_tokens

    def read_answer(self, ids: list[int]) -> dict[str, Any]:
        return self.renderer.parse_response(ids)

    def read_unfinished(self, ids: list[int]) -> str:
        return self.renderer.parse_partial_response(ids)

    def read_reference(self, text: str) -> dict[str, Any]:
        return self.renderer.parse_reference(text)

    def loss(self, network: Network, batch: Batch) -> Loss:
        if distillation.has_teacher(batch):
            loss = distillation.mix_tokens(self.job, network, batch)
        else:
            loss = self.probe(network, batch)
        router_losses = network.router_losses(batch)
        if router_losses is None:
            return loss
        # An example's counts once for each of its targets, as its own loss does.
        router_loss = router_losses[batch.segment_ids[batch.supervised]].sum()
        return loss + router_loss, {"router_loss": router_loss}

    def probe(self, network: Network, batch: Batch) -> Tensor:
        return network.token_loss(batch, self.job.train.label_smoothing or 0.0)

    def teacher_outputs(
        self, teacher: Task, predict_batches: PredictBatches, own: Examples, theirs: Examples
    ) -> list[np.ndarray]:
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
        evaluation = super().evaluate(predict_batches, examples)
        loss, losses = evaluation.scores["loss"], evaluation.row_scores["loss"]
        evaluation.scores = {"loss": loss, "perplexity": perplexity(loss)} | evaluation.scores
        evaluation.row_scores["perplexity"] = RowScores.of("perplexity", **losses.columns)
        return evaluation

    def baseline(self, train: Examples, examples: Examples) -> Baseline:
        from tunewell.tasks import generation_eval

        if self.metric.name not in ("loss", "perplexity"):
            return generation_eval.commonest_answer(self, train, examples)
        return guessing_tokens(self, train, examples, "loss_mask")


def guessing_tokens(task: Task, train: Examples, examples: Examples, field: str) -> Baseline:
    """The loss or perplexity of the training tokens' frequencies, on those that `field` marks."""

    def count(split: Examples) -> np.ndarray:
        some = split.take(permutation(len(split), "frequencies")[:ROWS_FOR_FREQUENCIES])
        tokens = np.concatenate([each.tokens[each.fields[field] > 0] for each in some])
        return np.bincount(tokens, minlength=task.spec.needed_rows)

    known, wanted = count(train), count(examples)
    smoothed = known + np.count_nonzero(known) / len(known)  # as Witten and Bell do it
    loss = float(-(wanted * np.log(smoothed / smoothed.sum())).sum() / wanted.sum())
    is_loss = task.metric is None or task.metric.name == "loss"
    return Baseline("Guessing each token by its frequency", loss if is_loss else perplexity(loss))


def pass_on(leftovers: Leftovers, chunk: Chunk, position: int, roles: Roles) -> None:
    """Notes in a chunk what one of its conversations holds beyond the rendered text."""
    column = folded(
        next(
            roles[role][0] for role in ("messages", "chosen", "prompt", "response") if role in roles
        )
    )
    for name in (f"{column}.{field}" for field in leftovers.fields):
        if name not in chunk.unread and len(chunk.unread) < MAX_UNREAD:
            chunk.unread.append(name)
    for remark in leftovers.remarks:
        chunk.remark(position, remark)


def _configure_lengths(job: Job, spec: ModelSpec) -> None:
    """An encoder-decoder's own, unless a job of version 1 has them share `data.max_length`."""
    data, limit = job.data, spec.length_limit
    if not spec.config.is_encoder_decoder:
        if data.max_target_length or job.eval.beams:
            key = "data.max_target_length" if data.max_target_length else "eval.beams"
            raise useless(key, f"it is for encoder-decoders, and {spec.source.name} is a decoder")
    elif data.max_target_length and limit and data.max_target_length > limit:
        raise Refused(
            f"data.max_target_length is {data.max_target_length:,}, but {spec.source.name} takes "
            f"at most {limit:,} tokens. Set it to {limit} or less."
        )
    elif job.version > 1:
        usual = min(MAX_TARGET_LENGTH, limit or MAX_TARGET_LENGTH)
        data.max_target_length = data.max_target_length or usual
