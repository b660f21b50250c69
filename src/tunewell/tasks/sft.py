"""Supervised fine-tuning of a language model: on replies, or on plain text."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.console import warn
from tunewell.data import tokenized
from tunewell.data.chat.conversations import Conversation, conversation_of
from tunewell.data.chat.messages import Leftovers
from tunewell.data.checks.remarks import MAX_UNREAD
from tunewell.data.columns import Header, Roles
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.labels import label_cells
from tunewell.data.order import permutation
from tunewell.data.rows import BadRow, Chunk, Pointless, TooLong, as_text, folded, joined
from tunewell.errors import Refused, quoted
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.metrics.row_scores import RowScores, perplexity
from tunewell.models.heads import LANGUAGE_MODEL
from tunewell.rendering.image_tokens import ImageTokens, up_to_last_target
from tunewell.rendering.loss_masks import Masked, MaskingTokenizer, Text
from tunewell.rendering.templates import choice
from tunewell.rendering.templates.answers import Answers
from tunewell.rendering.templates.literal import without_marks
from tunewell.rendering.templates.render import Template
from tunewell.rendering.templates.replies import Replies
from tunewell.rendering.texts import readable_characters
from tunewell.tasks import distillation
from tunewell.tasks.base import ANSWER_METRICS, Task
from tunewell.tasks.detect import sft_columns
from tunewell.tasks.detect.sft_columns import has_turns

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import Loss, PredictBatches

ROWS_FOR_FREQUENCIES = 20_000
MAX_TARGET_LENGTH = 512


class Sft(Task):
    head = LANGUAGE_MODEL
    shapes = sft_columns.SHAPES
    keys = (
        "train.label_smoothing", "data.prompt_prefix", "data.max_target_length", "distill",
        "train.vision", "data.max_image_size", "data.image_args",
    )  # fmt: skip
    runs_on_xla = True

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles) -> None:
        """Installs the job's template on the tokenizer."""
        super().__init__(spec, job, roles)
        max_target = job.data.max_target_length
        self.tokenize = MaskingTokenizer(
            spec, self.max_length, adds_prefix=not has_turns(roles), max_target=max_target
        )
        self._room = self.max_length + (max_target or 0)  # for a whole example
        self.template = self._install_template() if has_turns(roles) else None
        if self.template:
            self.stop_ids = self.tokenizer.convert_tokens_to_ids(self.template.stop_tokens)
        if "input_ids" in roles:
            self.wanted += tokenized.COMPANIONS

    def _install_template(self) -> Template:
        data, prefix = self.job.data, self.tokenize.prefix
        template = choice.install(
            self.tokenizer, data.template, data.template_args, prefix, data.prompt_prefix
        )
        prompt = template.prompt(Conversation([{"role": "user", "content": "?"}]))
        if data.template != "auto" and not prompt.startswith(prefix):
            warn(f"The template doesn't open with {prefix}, which this model expects.")
        return template

    @cached_property
    def _replies(self) -> Replies:
        assert self.template is not None
        loss_on = self.job.data.loss_on
        return Replies(
            self.template,
            last_only=loss_on == "last" or bool(self.spec.config.is_encoder_decoder),
            # A job of version 1 keeps its steps, so that its run resumes.
            may_divide=self.job.version > 1 and loss_on != "all",
        )

    @cached_property
    def _image_tokens(self) -> ImageTokens:
        assert self.template is not None
        image_tokens = ImageTokens(self.spec)
        self.template.learn_images(image_tokens.token)
        return image_tokens

    @cached_property
    def answers(self) -> Answers | None:
        return Answers(self.template) if self.template else None

    @classmethod
    def guess_roles(cls, header: Header) -> Roles:
        return sft_columns.guess_roles(header)

    @classmethod
    def suggest_roles(cls, names: list[str], sample: Chunk) -> list[Roles]:
        return sft_columns.suggest_roles(names, sample)

    @classmethod
    def can_mix(cls, first: Roles, second: Roles) -> bool:
        return True

    @classmethod
    def can_split(cls, roles: Roles) -> bool:
        return "text" in roles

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

    def inspect(self, train: Examples) -> None:
        if self.spec.is_shown_images and self.job.distill:
            raise Refused("distill: a language model's teacher is shown no images. Remove the key.")
        if self.spec.is_shown_images:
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
            documents, faults = parse_rows(chunk, self.roles, self._document)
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
                example.images = self._image_tokens.place(text.images, kept.tokens)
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

    def _document(self, cells: Cells) -> str:
        """The tokenizer adds its own prefix to plain text, so a written one would be a second."""
        text, eos = joined(cells["text"], "text"), self.tokenizer.eos_token
        return text.removesuffix(eos).removeprefix(self.tokenize.prefix) + eos

    def _render_row(self, chunk: Chunk, cells: Cells) -> tuple[list[Text], Leftovers]:
        if "label" in cells:
            mark = cells["label"][0]
            if label_cells.flag_of(mark) is None or mark in (None, ""):
                cause = f"the label {quoted(mark)} doesn't say whether the answer is good"
                raise BadRow(cause, "Give true or false")
            if not label_cells.flag_of(mark):
                raise Pointless("the answer is marked as bad")
        conversation = conversation_of(cells, answered=True, takes_images=self.spec.takes_images)
        if not conversation.images:
            return self._without_images(self.render(conversation)), conversation.leftovers
        image_tokens = self._image_tokens
        texts = image_tokens.expand(self.render(conversation), conversation.images, chunk)
        return texts, conversation.leftovers

    def _without_images(self, texts: list[Text]) -> list[Text]:
        """Refuse a row that has an image's token and no image, which must have been left out."""
        token = self.spec.image_token
        has_token = token and any(token in without_marks(each.text) for each in texts)
        if has_token and not self.job.data.ignore_columns:
            cause = f"the text holds {token}, and the row has no image"
            raise BadRow(cause, "Add it, and name its column in data.columns.image")
        return texts

    def render(self, conversation: Conversation) -> list[Text]:
        texts, question = (
            self._replies.render(conversation),
            conversation.question(),
        )
        learns_all = self.job.data.loss_on == "all" and not self.spec.config.is_encoder_decoder
        return [
            Text(as_text(each.text, "conversation"), None if learns_all else each.spans, question)
            for each in texts
        ]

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
        """As the model saw them in training."""
        text = self._prompt_text(cells)
        limit = self.spec.length_limit or len(text)  # a longer prompt is refused or cut anyway
        return self.tokenize.prompt_ids(text[: readable_characters(limit)])

    def prompt(self, cells: Cells, chunk: Chunk) -> Example:
        if not (self.template and self.spec.takes_images):
            return super().prompt(cells, chunk)
        conversation = conversation_of(cells, answered=False, takes_images=True)
        image_tokens = self._image_tokens if conversation.images else None
        texts = [Text(self.template.prompt(conversation), [], "")]
        if image_tokens is None:
            self._without_images(texts)
            return super().prompt(cells, chunk)
        (text,) = image_tokens.expand(texts, conversation.images, chunk)
        tokens = np.array(self.tokenize.prompt_ids(text.text))
        return Example(0, tokens, images=image_tokens.place(text.images, tokens))

    def lost_of_prompt(self, cells: Cells) -> int:
        if not self.job.data.max_target_length:
            return 0
        return self.tokenize.source_ids(self._prompt_text(cells))[1]

    def _prompt_text(self, cells: Cells) -> str:
        if self.template:
            return self.template.prompt(conversation_of(cells, answered=False))
        return joined(cells["text"], "text").removeprefix(self.tokenize.prefix)

    def read_answer(self, ids: list[int]) -> dict[str, Any]:
        if self.answers is None or self.spec.config.is_encoder_decoder:
            return super().read_answer(ids)
        return self.answers.read(self.tokenizer.decode(ids))

    def read_unfinished(self, ids: list[int]) -> str:
        if self.answers is None or self.spec.config.is_encoder_decoder:
            return super().read_unfinished(ids)
        return self.answers.read_unfinished(self.tokenizer.decode(ids))

    def read_reference(self, text: str) -> dict[str, Any]:
        for token in self.template.stop_tokens if self.template else ():
            text = text.rstrip().removesuffix(token) if token in text else text
        if self.answers is None or self.spec.config.is_encoder_decoder:
            return {"text": text.replace(self.tokenizer.eos_token, "")}
        return self.answers.read(text)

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

        assert self.metric is not None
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


def choose_template(job: Job, spec: ModelSpec, roles: Roles) -> None:
    """Settles `data.template` and `data.prompt_prefix`, and adds the template's tokens."""
    is_encoder_decoder = bool(spec.config.is_encoder_decoder)
    if is_encoder_decoder and ("text" in roles or "input_ids" in roles):
        raise Refused(
            f"{spec.source.name} is an encoder-decoder, which needs a prompt and a "
            "response. Name them in data.columns, or choose a decoder."
        )
    if not has_turns(roles):
        if job.data.prompt_prefix:
            raise useless("data.prompt_prefix", "these rows have no prompts")
        return
    if job.data.prompt_prefix is None:
        job.data.prompt_prefix = spec.saved_prompt_prefix()
    if job.data.template == "auto":
        is_literal = is_encoder_decoder or not _asks_for_a_frame(roles)
        job.data.template = choice.default_for(spec.tokenizer, is_literal)
    if job.data.template == "chatml":
        spec.add_tokens(choice.CHATML_TOKENS)


def _asks_for_a_frame(roles: Roles) -> bool:
    """A column named as a question or an instruction does. A prompt is taken literally."""
    if any(
        role in roles for role in ("messages", "context", "system", "history", "tools", "image")
    ):
        return True
    return folded(roles["prompt"][0]) in ("instruction", "question")
