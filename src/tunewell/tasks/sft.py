"""Supervised fine-tuning of a language model: on replies, or on plain text."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from tunewell.console import warn
from tunewell.data import tokenized
from tunewell.data.cache import Encoded, text_hash
from tunewell.data.columns import Roles, names_in
from tunewell.data.conversations import Conversation, conversation_of
from tunewell.data.examples import Example, Examples
from tunewell.data.rows import BadRow, Chunk, TooLong, as_text, folded, joined
from tunewell.data.templates import choice
from tunewell.data.templates.render import Template
from tunewell.data.templates.replies import Span, with_replies
from tunewell.errors import Refused
from tunewell.job.schema import Job
from tunewell.models.batch import Batch
from tunewell.models.network import Network
from tunewell.models.spec import ModelSpec
from tunewell.tasks.base import Evaluation, PredictBatches, parse_rows
from tunewell.tasks.samples import answered


@dataclass
class Text:
    text: str
    spans: list[Span] | None  # None: every token is supervised
    question: str


class Sft:
    def __init__(self, spec: ModelSpec, job: Job, roles: Roles) -> None:
        """Installs the template on the tokenizer, and records the choice in the job."""
        data, self._spec, self._samples = job.data, spec, job.eval.samples
        self._tokenizer, self._roles, self._data = spec.tokenizer, roles, data
        self._max_length = data.max_length or 0
        self._is_encoder_decoder = bool(spec.config.is_encoder_decoder)
        self.metrics = {"loss": False, "perplexity": False}
        if self._samples:
            self.metrics["exact_match"] = True
            if data.loss_on == "all" or "text" in roles:
                raise Refused(
                    "eval.samples needs replies that stand apart from their prompts. "
                    "Remove it, or train on prompts and responses without data.loss_on=all."
                )
        self.wanted = names_in(roles) + (tokenized.COMPANIONS if "input_ids" in roles else [])
        self._template: Template | None = None
        if self._is_encoder_decoder and not {"prompt", "messages"} & set(roles):
            raise Refused(
                f"{spec.source.name} is an encoder-decoder, which needs a prompt and a "
                "response. Name them in data.columns, or choose a decoder."
            )
        if {"prompt", "messages"} & set(roles):
            self._template = self._install_template(spec)
        self._vocabulary = spec.vocabulary
        stops = self._template.stop_tokens if self._template else [self._tokenizer.eos_token]
        self.stop_ids: list[int] = self._tokenizer.convert_tokens_to_ids(stops)

    def _install_template(self, spec: ModelSpec) -> Template:
        data, roles = self._data, self._roles
        if data.template == "auto":
            # A column named as a question or an instruction asks for a frame; a prompt is literal.
            framed = {"messages", "context", "system"} & set(roles) or (
                folded(roles["prompt"][0]) in ("instruction", "question")
            )
            data.template = choice.default_for(
                self._tokenizer, self._is_encoder_decoder or not framed
            )
        if data.template == "chatml":
            spec.add_tokens(choice.CHATML_TOKENS)
        opening = self._tokenizer.decode(spec.vocabulary.prefix_ids)
        template = choice.install(self._tokenizer, data.template, data.template_args, opening)
        asked = Conversation([{"role": "user", "content": "?"}])
        if data.template != "auto" and not template.prompt(asked).startswith(opening):
            warn(f"The template doesn't open with {opening}, which this model expects.")
        return template

    def encode(self, chunk: Chunk) -> Encoded:
        if "input_ids" in self._roles:
            return self._from_ids(chunk)
        rows, faults = parse_rows(chunk, self._roles, self._parse)
        texts = list(rows.values())
        pairs = self.tokenized(texts)
        kept = []
        for (position, text), (tokens, marks) in zip(rows.items(), pairs, strict=True):
            cut = len(tokens) > self._max_length
            tokens, marks = tokens[: self._max_length], marks[: self._max_length]
            if fault := self._fault(cut, bool(marks.any())):
                faults[position] = fault
            else:
                kept.append((tokens, marks, text_hash(text.question), cut))
        tokens_of, marks_of, hashes, cuts = zip(*kept, strict=True) if kept else ((), (), (), ())
        return Encoded(
            tokens=np.concatenate([np.empty(0, np.int32), *tokens_of]),
            marks=np.concatenate([np.empty(0, bool), *marks_of]),
            lengths=np.array([len(tokens) for tokens in tokens_of]),
            weights=np.array([marks.sum() for marks in marks_of]),
            texts=list(hashes),
            cut=np.array(cuts),
            faults=faults,
        )

    def _fault(self, cut: bool, has_targets: bool) -> BadRow | None:
        if cut and self._data.on_too_long != "truncate":
            return TooLong(f"the row has more than {self._max_length:,} tokens")
        if cut and not has_targets:
            return TooLong(f"the prompt alone fills data.max_length ({self._max_length:,} tokens)")
        return None if has_targets else BadRow("the row has no token to learn", "Add a reply")

    def _parse(self, row: dict[str, list[Any]]) -> Text:
        eos = self._tokenizer.eos_token
        if self._template is None:
            text = joined(row["text"], "text")
            return Text(self._opened(text.removesuffix(eos)) + eos, None, text)
        return self.rendered(conversation_of(row, answered=True))

    def rendered(self, conversation: Conversation) -> Text:
        assert self._template is not None
        text, spans = with_replies(self._template, conversation)
        text = as_text(text, "conversation")
        if self._data.loss_on == "all" and not self._is_encoder_decoder:
            return Text(text, None, conversation.question())
        last_only = self._data.loss_on == "last" or self._is_encoder_decoder
        return Text(text, spans[-1:] if last_only else spans, conversation.question())

    def tokenized(self, texts: list[Text]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's tokens, and which of them are learned."""
        pairs = self._both_sides(texts) if self._is_encoder_decoder else self._marked(texts)
        for _, marks in pairs:
            marks[:1] = False  # nothing comes before the first token to predict it
        return pairs

    def _opened(self, text: str) -> str:
        """The tokenizer adds its own opening to plain text, so a written one would be a second."""
        return text.removeprefix(self._tokenizer.decode(self._vocabulary.prefix_ids))

    def _marked(self, texts: list[Text]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's tokens, marked where they overlap a span. Templates write their own BOS."""
        if not texts:
            return []
        offsets = self._tokenizer.is_fast and any(text.spans is not None for text in texts)
        encoded = self._tokenizer(
            [text.text for text in texts],
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            return_offsets_mapping=offsets,
        )
        opening, pairs = [] if self._template else self._vocabulary.prefix_ids, []
        for index, (text, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
            tokens = np.array(opening + ids, dtype=np.int32)
            marks = np.full(len(tokens), text.spans is None)
            if offsets:
                flat = itertools.chain.from_iterable(encoded["offset_mapping"][index])
                starts, ends = np.fromiter(flat, np.int32).reshape(-1, 2).T
            for start, end in text.spans or ():
                if offsets:
                    marks |= (ends > start) & (starts < end)
                else:
                    marks[
                        self._shared(text.text[:start], ids) : self._shared(text.text[:end], ids)
                    ] = True
            pairs.append((tokens, marks))
        return pairs

    def _shared(self, prefix: str, ids: list[int]) -> int:
        """How many of `ids` lie wholly within `prefix`, for tokenizers that give no offsets."""
        own = self._tokenizer(prefix, add_special_tokens=False)["input_ids"]
        return sum(
            1 for _ in itertools.takewhile(lambda p: p[0] == p[1], zip(own, ids, strict=False))
        )

    def _both_sides(self, texts: list[Text]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For an encoder-decoder: what precedes the last reply, then the reply as the target."""
        pairs = []
        for text in texts:
            start, end = text.spans[0] if text.spans else (len(text.text),) * 2
            source = self._source_ids(text.text[:start])
            reply = text.text[start:end].removesuffix(self._tokenizer.eos_token)
            target = self._tokenizer(text_target=reply)["input_ids"] if reply else []
            marks = np.arange(len(source) + len(target)) >= len(source)
            pairs.append((np.array(source + target, dtype=np.int32), marks))
        return pairs

    def _source_ids(self, text: str) -> list[int]:
        return list(self._tokenizer(self._opened(text))["input_ids"])

    def _from_ids(self, chunk: Chunk) -> Encoded:
        labels = self._roles.get("label", [])
        rows = tokenized.TokenRows(
            chunk, self._roles["input_ids"][0], tokenized.COMPANIONS + labels, self._vocabulary
        )
        marks = np.ones(len(rows.tokens), dtype=bool)
        for name in ("completion_mask", "assistant_masks"):
            if name in rows.beside:
                marks &= rows.beside[name] != 0
        if labels and (given := rows.beside.get(labels[0])) is not None:
            marks &= given != tokenized.IGNORED
            fault = BadRow("the labels are not the input_ids or -100", "Give them unshifted")
            rows.reject(rows.count(marks & (given != rows.tokens)) > 0, fault)
        if self._data.loss_on == "all":
            marks[:] = True
        marks[rows.starts()[rows.lengths > 0]] = False
        rows.beside = {"marks": marks}
        rows.limit(self._max_length, self._data.on_too_long == "truncate")
        for position in np.flatnonzero(rows.count(rows.beside["marks"]) == 0).tolist():
            if fault_of_row := self._fault(rows.cut[position], False):
                rows.faults.setdefault(position, fault_of_row)
        rows.drop_faults()
        marks = rows.beside["marks"]
        return Encoded(
            rows.tokens, marks, rows.lengths, rows.count(marks), rows.hashes(), rows.cut,
            faults=rows.faults,
        )  # fmt: skip

    def prompt_ids(self, row: dict[str, list[Any]]) -> list[int]:
        """The tokens after which the model is to write, as it saw them in training."""
        if self._template is None:
            text, opening = self._opened(joined(row["text"], "text")), self._vocabulary.prefix_ids
        else:
            text, opening = self._template.prompt(conversation_of(row, answered=False)), []
        if self._is_encoder_decoder:
            return self._source_ids(text)
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        if text.endswith(" "):  # in training, that space was part of the answer's first token
            ids = ids[: max(1, self._shared(text + "a", ids))]
        return list(opening + ids)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return network.token_loss(batch)

    probe = loss

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        losses = predict_batches(
            lambda network, batch: network.segment_losses(batch),
            examples.take(range(len(examples))),
        )
        loss = float(losses.sum(dtype=np.float64) / examples.weights.sum())
        result = Evaluation({})
        if self._samples:
            result = answered(predict_batches, examples, self._samples, self._spec, self.stop_ids)
        result.scores = {"loss": loss, "perplexity": math.exp(min(loss, 700))} | result.scores
        return result

    def describe(self, example: Example) -> dict[str, Any]:
        def decoded(end: int) -> str:
            ids = example.tokens[:end].tolist()
            return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

        # Decoding prefixes, not pieces, keeps the spaces that some tokenizers drop at a start.
        text, pieces, done, end = decoded(len(example)), [], 0, 0
        for supervised, same in itertools.groupby(example.marks.tolist()):
            end += len(list(same))
            reach = len(decoded(end))
            pieces.append((text[done:reach], bool(supervised)))
            done = reach
        learned = "".join(piece for piece, supervised in pieces if supervised)
        return {"text": text, "supervised": learned, "pieces": pieces}
