"""Supervised fine-tuning of a language model: on replies, or on plain text."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tunewell.console import warn
from tunewell.data import columns, tokenized
from tunewell.data.columns import Header, Roles, Shape
from tunewell.data.conversations import Conversation, conversation_of
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Examples
from tunewell.data.rows import BadRow, Chunk, TooLong, as_text, folded, joined
from tunewell.data.templates import choice
from tunewell.data.templates.render import Template
from tunewell.data.templates.replies import Span, with_replies
from tunewell.errors import Refused
from tunewell.job.schema import Job
from tunewell.models.heads import LANGUAGE_MODEL
from tunewell.tasks.base import Evaluation, Task

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import PredictBatches


@dataclass
class Text:
    text: str
    spans: list[Span] | None  # of the characters to learn; None for all
    question: str  # by which copies of a row are found


class Masked(NamedTuple):
    tokens: np.ndarray
    loss_mask: np.ndarray

    def first(self, count: int) -> Masked:
        return Masked(self.tokens[:count], self.loss_mask[:count])

    def encoding(self) -> Encoding:
        return Encoding(self.tokens, {"loss_mask": self.loss_mask})


class Sft(Task):
    head = LANGUAGE_MODEL
    shapes = (
        Shape(("prompt", "response"), optional=("context", "system")),
        Shape(("messages",), optional=("system", "tools")),
        Shape(("text",)),
        Shape(("input_ids",), optional=("label",)),
    )
    keys = ("train.label_smoothing",)
    runs_on_xla = True

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles) -> None:
        """Installs the job's template on the tokenizer."""
        super().__init__(spec, job, roles)
        self._is_encoder_decoder = bool(spec.config.is_encoder_decoder)
        self._vocabulary = spec.vocabulary
        self._prefix = self.tokenizer.decode(self._vocabulary.prefix_ids)  # usually BOS or nothing
        self._template = self._install_template() if _has_turns(roles) else None
        if self._template:
            self.stop_ids = self.tokenizer.convert_tokens_to_ids(self._template.stop_tokens)
        if "input_ids" in roles:
            self.wanted += tokenized.COMPANIONS

    def _install_template(self) -> Template:
        data = self.job.data
        template = choice.install(self.tokenizer, data.template, data.template_args, self._prefix)
        prompt = template.prompt(Conversation([{"role": "user", "content": "?"}]))
        if data.template != "auto" and not prompt.startswith(self._prefix):
            warn(f"The template doesn't open with {self._prefix}, which this model expects.")
        return template

    @classmethod
    def guess_roles(cls, header: Header) -> Roles:
        given, free, task_is_given = header.given, header.free, header.task_is_given
        if "input_ids" in given or ("input_ids" in free and not given):
            return _guess_for_token_ids(header)
        # A text alone may have its label in another column.
        if cls.fits(given) and (task_is_given or "text" not in given):
            return given
        if any(name in free for name in columns.LABELS) and not task_is_given and not given:
            return {}  # beside a label, even a prompt and a response may be meant for a classifier

        messages = header.only(columns.MESSAGES)
        prompt = given.get("prompt") or header.prompt(columns.PROMPTS)
        response = given.get("response") or header.only(columns.RESPONSES)
        roles = dict(given)
        if messages and "prompt" not in given and "response" not in given:
            roles["messages"] = messages
            roles.setdefault("tools", header.only(["tools"]))
            roles.setdefault("system", header.only(columns.SYSTEMS))
        elif prompt and response:
            roles |= {"prompt": prompt, "response": response}
            for role, names in header.beside_prompt(prompt).items():
                roles.setdefault(role, names)
        elif not given and "text" in free and (task_is_given or len(free) == 1):
            roles["text"] = ["text"]
        elif free and not task_is_given:
            return {}  # other columns stand beside the text, and one may be its label
        return columns.without_empty(roles)

    @classmethod
    def suggest_roles(cls, names: list[str], sample: Chunk) -> dict[str, str]:
        prompt = next((name for name in columns.PROMPTS if name in names), names[0])
        others = [name for name in (*columns.RESPONSES, *names) if name in names and name != prompt]
        return {"prompt": prompt, "response": others[0] if others else "COLUMN"}

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        super().configure(job, spec, roles)
        if job.eval.samples and (job.data.loss_on == "all" or "text" in roles):
            raise Refused(
                "eval.samples, and a metric of your own, need replies that stand apart from their "
                "prompts. Remove it, or train on prompts and responses without data.loss_on=all."
            )
        choose_template(job, spec, roles)

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        if "input_ids" in self.roles:
            return self._encode_ids(chunk)
        texts, faults = parse_rows(chunk, self.roles, self._parse)
        rows = []
        for position, whole in zip(texts, self.tokenize(list(texts.values())), strict=True):
            is_cut, kept = len(whole.tokens) > self.max_length, whole.first(self.max_length)
            num_targets = int(np.count_nonzero(kept.loss_mask))
            fault = self._fault(is_cut, num_targets > 0)
            if fault:
                faults[position] = fault
            else:
                input_hash = text_hash(texts[position].question)
                rows.append(EncodedRow([kept.encoding()], input_hash, is_cut, num_targets))
        return EncodedChunk.of(rows, faults, self.field_types)

    def _fault(self, is_cut: bool, has_targets: bool) -> BadRow | None:
        if is_cut and self.job.data.on_too_long != "truncate":
            return TooLong(f"the row has more than {self.max_length:,} tokens")
        if is_cut and not has_targets:
            return TooLong(f"the prompt alone fills data.max_length ({self.max_length:,} tokens)")
        return None if has_targets else BadRow("the row has no token to learn", "Add a reply")

    def _parse(self, cells: Cells) -> Text:
        if self._template:
            return self.render(conversation_of(cells, answered=True))
        text, eos = joined(cells["text"], "text"), self.tokenizer.eos_token
        return Text(self._without_prefix(text.removesuffix(eos)) + eos, None, text)

    def render(self, conversation: Conversation) -> Text:
        assert self._template is not None
        text, replies = with_replies(self._template, conversation)
        spans: list[Span] | None = replies
        if self.job.data.loss_on == "last" or self._is_encoder_decoder:
            spans = replies[-1:]
        elif self.job.data.loss_on == "all":
            spans = None
        return Text(as_text(text, "conversation"), spans, conversation.question())

    def tokenize(self, texts: list[Text]) -> list[Masked]:
        if self._is_encoder_decoder:
            results = [self._tokenize_source_and_target(text) for text in texts]
        else:
            results = self._tokenize_for_decoder(texts)
        for result in results:
            result.loss_mask[:1] = False  # nothing comes before the first token to predict it
        return results

    def _without_prefix(self, text: str) -> str:
        """The tokenizer adds its own prefix to plain text, so a written one would be a second."""
        return text.removeprefix(self._prefix)

    def _tokenize_for_decoder(self, texts: list[Text]) -> list[Masked]:
        """A token is learned if it overlaps a span."""
        if not texts:
            return []
        has_offsets = self.tokenizer.is_fast and any(text.spans is not None for text in texts)
        encoded = self.tokenizer(
            [text.text for text in texts],
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            return_offsets_mapping=has_offsets,
        )
        prefix_ids = [] if self._template else self._vocabulary.prefix_ids  # which it writes itself
        results = []
        for index, (text, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
            tokens = np.array(prefix_ids + ids, dtype=np.int32)
            loss_mask = np.full(len(tokens), text.spans is None)
            if has_offsets:
                offsets = itertools.chain.from_iterable(encoded["offset_mapping"][index])
                token_starts, token_ends = np.fromiter(offsets, np.int32).reshape(-1, 2).T
            for start, end in text.spans or ():
                if has_offsets:
                    loss_mask |= (token_ends > start) & (token_starts < end)
                else:
                    first = self._tokens_within(text.text[:start], ids)
                    loss_mask[first : self._tokens_within(text.text[:end], ids)] = True
            results.append(Masked(tokens, loss_mask))
        return results

    def _tokens_within(self, start_of_text: str, ids: list[int]) -> int:
        """How many of a text's `ids` lie wholly within its start, without character offsets."""
        count = 0
        start_ids = self.tokenizer(start_of_text, add_special_tokens=False)["input_ids"]
        while count < min(len(ids), len(start_ids)) and ids[count] == start_ids[count]:
            count += 1
        return count

    def _tokenize_source_and_target(self, text: Text) -> Masked:
        """For an encoder-decoder: what precedes the last reply, then the reply."""
        start, end = text.spans[0] if text.spans else (len(text.text), len(text.text))
        source = self._source_ids(text.text[:start])
        reply = text.text[start:end].removesuffix(self.tokenizer.eos_token)
        target = self.tokenizer(text_target=reply)["input_ids"] if reply else []
        tokens = np.array(source + target, dtype=np.int32)
        return Masked(tokens, np.arange(len(tokens)) >= len(source))

    def _source_ids(self, text: str) -> list[int]:
        return list(self.tokenizer(self._without_prefix(text))["input_ids"])

    def _encode_ids(self, chunk: Chunk) -> EncodedChunk:
        label_columns = self.roles.get("label", [])
        beside = tokenized.COMPANIONS + label_columns
        rows = tokenized.TokenRows(chunk, self.roles["input_ids"][0], beside, self._vocabulary)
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
        rows.limit(self.max_length, self.job.data.on_too_long == "truncate")
        for position in np.flatnonzero(rows.count(rows.beside["loss_mask"]) == 0).tolist():
            no_targets = self._fault(bool(rows.cut[position]), has_targets=False)
            assert no_targets is not None
            rows.faults.setdefault(position, no_targets)
        rows.drop_faults()
        return EncodedChunk(
            tokens=rows.tokens,
            fields=rows.beside,
            lengths=rows.lengths,
            num_targets=rows.count(rows.beside["loss_mask"]),
            texts=rows.hashes(),
            cut=rows.cut,
            faults=rows.faults,
        )

    def prompt_ids(self, cells: Cells) -> list[int]:
        """As the model saw them in training."""
        if self._template:
            text, prefix_ids = self._template.prompt(conversation_of(cells, answered=False)), []
        else:
            text = self._without_prefix(joined(cells["text"], "text"))
            prefix_ids = self._vocabulary.prefix_ids
        if self._is_encoder_decoder:
            return self._source_ids(text)
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        if text.endswith(" "):  # in training, that space was part of the answer's first token
            ids = ids[: max(1, self._tokens_within(text + "a", ids))]
        return list(prefix_ids + ids)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return network.token_loss(batch, self.job.train.label_smoothing or 0.0)

    def probe(self, network: Network, batch: Batch) -> Tensor:
        return self.loss(network, batch)

    def example_losses(self, network: Network, batch: Batch) -> Tensor:
        return network.segment_losses(batch)

    @property
    def metrics(self) -> Mapping[str, bool]:
        metrics = {"loss": False, "perplexity": False}
        if self.job.eval.samples:
            metrics["exact_match"] = True
        return metrics

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        evaluation = super().evaluate(predict_batches, examples)
        loss = evaluation.scores["loss"]
        perplexity = math.exp(min(loss, 700))  # beyond which it would overflow
        evaluation.scores = {"loss": loss, "perplexity": perplexity} | evaluation.scores
        return evaluation


def choose_template(job: Job, spec: ModelSpec, roles: Roles) -> None:
    """Settles `data.template`, and adds the tokens that it needs."""
    is_encoder_decoder = bool(spec.config.is_encoder_decoder)
    if not _has_turns(roles):
        if is_encoder_decoder:
            raise Refused(
                f"{spec.source.name} is an encoder-decoder, which needs a prompt and a "
                "response. Name them in data.columns, or choose a decoder."
            )
        return
    if job.data.template == "auto":
        is_literal = is_encoder_decoder or not _asks_for_a_frame(roles)
        job.data.template = choice.default_for(spec.tokenizer, is_literal)
    if job.data.template == "chatml":
        spec.add_tokens(choice.CHATML_TOKENS)


def _has_turns(roles: Roles) -> bool:
    return "prompt" in roles or "messages" in roles


def _asks_for_a_frame(roles: Roles) -> bool:
    """A column named as a question or an instruction does. A prompt is taken literally."""
    if any(role in roles for role in ("messages", "context", "system")):
        return True
    return folded(roles["prompt"][0]) in ("instruction", "question")


def _guess_for_token_ids(header: Header) -> Roles:
    roles = dict(header.given)
    roles.setdefault("input_ids", ["input_ids"])
    label = roles.get("label") or header.only(columns.LABELS)
    if header.holds_lists(label):
        roles["label"] = label
    elif label and not header.task_is_given:
        return {}  # one label for a whole row, as a classifier has
    return roles
