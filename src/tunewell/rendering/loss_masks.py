"""Tokenizes rendered texts for a language model, and computes their loss masks."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tunewell.data.encoding import Encoding
from tunewell.data.media.base import MediaFile
from tunewell.rendering.templates.literal import MARK, LiteralTokenizer
from tunewell.rendering.templates.replies import Span
from tunewell.rendering.texts import readable_characters, tokens_beyond

if TYPE_CHECKING:
    from tunewell.models.spec import ModelSpec

PIECE = 2**17  # characters of a long document that are tokenized at once
PIECES_AT_ONCE = 8


@dataclass
class Text:
    """A rendered text, with the parts of it that the model is to learn."""

    text: str
    spans: list[Span] | None  # The ranges of characters that carry a loss, or None for all.
    question: str  # All that the model is given. Duplicate rows are found by it.
    images: list[MediaFile] = field(default_factory=list)


class Masked(NamedTuple):
    """The token ids of a text, and for each token whether it carries a loss."""

    tokens: np.ndarray
    loss_mask: np.ndarray
    unread_tokens: int = 0  # An estimate for the end of a very long text, which was not tokenized.

    def first(self, count: int) -> Masked:
        """Return the first `count` tokens."""
        return Masked(self.tokens[:count], self.loss_mask[:count])

    def lost_beyond(self, count: int) -> int:
        """Count the tokens that truncating to `count` tokens would lose."""
        return max(0, len(self.tokens) - count) + self.unread_tokens

    def encoding(self) -> Encoding:
        return Encoding(self.tokens, {"loss_mask": self.loss_mask})


class MaskingTokenizer:
    """Tokenizes texts for a decoder or an encoder-decoder, and marks the supervised tokens.

    Attributes:
        prefix: The text that the tokenizer itself puts before every input, usually BOS or nothing.
    """

    def __init__(
        self, spec: ModelSpec, max_length: int, *, adds_prefix: bool, max_target: int | None = None
    ) -> None:
        """Set the length limits.

        Args:
            spec: The model, whose tokenizer is used.
            max_length: The most tokens of an example, or of an encoder-decoder's source.
            adds_prefix: Whether to start each text with BOS. A chat template writes its own.
            max_target: The most tokens of an encoder-decoder's target.
        """
        vocabulary = spec.vocabulary
        self._tokenizer = spec.tokenizer
        self._max_length = max_length
        self._max_target = max_target
        self._literal = LiteralTokenizer(spec.tokenizer)
        self._is_encoder_decoder = bool(spec.config.is_encoder_decoder)
        # The special tokens that the tokenizer puts before and after every text.
        self._opening_ids = vocabulary.prefix_ids
        self._closing_ids = vocabulary.suffix_ids
        self.prefix: str = self._tokenizer.decode(vocabulary.prefix_ids)
        self._prefix_ids = vocabulary.prefix_ids if adds_prefix else []

    def __call__(self, texts: list[Text]) -> list[Masked]:
        """Tokenize texts, and compute their loss masks.

        A decoder's text is not truncated here, but the end of a very long one is left unread.
        """
        if self._is_encoder_decoder:
            return [self._source_and_target(text) for text in texts]
        size = readable_characters(self._max_length)
        clipped = [Text(text.text[:size], text.spans, text.question) for text in texts]
        results = self._for_decoder(clipped)
        for index, (text, result) in enumerate(zip(texts, results, strict=True)):
            result.loss_mask[:1] = False  # nothing comes before the first token to predict it
            unread = tokens_beyond(size, len(result.tokens), len(text.text))
            results[index] = result._replace(unread_tokens=unread)
        return results

    def split(self, documents: list[str]) -> Iterator[list[Masked]]:
        """Yield each document as windows, in which each of its tokens is supervised once.

        A window starts with the tokenizer's BOS, or else with the last token of the window before.
        """
        for tokens in self.whole(documents):
            lead = np.array(self._prefix_ids, np.int32)
            if len(lead):
                starts = range(0, len(tokens), self._max_length - len(lead))
                windows = [np.concatenate([lead, tokens[at : at + starts.step]]) for at in starts]
            else:
                starts = range(0, max(1, len(tokens) - 1), self._max_length - 1)
                windows = [tokens[at : at + self._max_length] for at in starts]
            yield [Masked(window, np.arange(len(window)) > 0) for window in windows]

    def whole(self, documents: list[str]) -> Iterator[np.ndarray]:
        """Yield all the tokens of each document, without adding special tokens."""
        pieces = [_pieces(document) for document in documents]
        ids = self._piece_ids([piece for document in pieces for piece in document])
        for document in pieces:
            yield np.concatenate(list(itertools.islice(ids, len(document))))

    def _piece_ids(self, pieces: list[str]) -> Iterator[np.ndarray]:
        """Yield the tokens of each piece of text, tokenizing in batches of bounded size."""
        batch: list[str] = []
        size = 0
        for number, piece in enumerate(pieces, 1):
            batch.append(piece)
            size += len(piece)
            if size >= PIECES_AT_ONCE * PIECE or number == len(pieces):
                encoded = self._tokenizer(
                    batch, add_special_tokens=False, return_attention_mask=False
                )
                yield from (np.array(ids, np.int32) for ids in encoded["input_ids"])
                batch = []
                size = 0

    def prompt_ids(self, text: str) -> list[int]:
        """Tokenize a prompt into the same tokens that preceded its reply in training."""
        if self._is_encoder_decoder:
            return self.source_ids(text)[0]
        ids = self.ids(text)
        if text.endswith(" "):  # in training, that space was part of the answer's first token
            ids = ids[: max(1, self._tokens_within(text + "a", ids))]
        return self._prefix_ids + ids

    def ids(self, text: str) -> list[int]:
        """Tokenize a rendered text as it is, adding no special tokens."""
        return self._literal.ids(text)

    def _for_decoder(self, texts: list[Text]) -> list[Masked]:
        """Tokenize a decoder's texts. A token is supervised if it overlaps one of the spans."""
        if not texts:
            return []
        has_offsets = self._tokenizer.is_fast and any(text.spans is not None for text in texts)
        encoded = self._tokenizer(
            [text.text for text in texts],
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            return_offsets_mapping=has_offsets,
        )
        results = []
        for index, (text, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
            offsets = encoded["offset_mapping"][index] if has_offsets else []
            if MARK in text.text:
                ids, offsets = self._literal.with_offsets(text.text)
            if text.spans is None:
                tokens = np.array(self._prefix_ids + ids, dtype=np.int32)
                results.append(Masked(tokens, np.ones(len(tokens), bool)))
            elif has_offsets:
                results.append(self._mask_by_offsets(text, ids, offsets))
            else:
                loss_mask = np.zeros(len(ids), bool)
                for start, end in text.spans:
                    first = self._tokens_within(text.text[:start], ids)
                    loss_mask[first : self._tokens_within(text.text[:end], ids)] = True
                results.append(Masked(np.array(ids, np.int32), loss_mask))
        return results

    def _mask_by_offsets(self, text: Text, ids: list[int], offsets: list[Span]) -> Masked:
        """Compute a loss mask from the character offsets that a fast tokenizer gives."""
        for start, _ in text.spans or ():
            if text.text[start - 1 : start + 1] == "\n\n":
                self._part_line_breaks(text.text, start, ids, offsets)
        flat = np.fromiter(itertools.chain.from_iterable(offsets), np.int32)
        token_starts, token_ends = flat.reshape(-1, 2).T
        loss_mask = np.zeros(len(ids), bool)
        for start, end in text.spans or ():
            loss_mask |= (token_ends > start) & (token_starts < end)
        return Masked(np.array(ids, np.int32), loss_mask)

    def _part_line_breaks(self, text: str, at: int, ids: list[int], offsets: list[Span]) -> None:
        """Split the token that joins a prompt's last line break with its reply's first.

        A generation prompt ends before that token is complete, so the model could never produce it.
        The reply starts at the character `at`. Both `ids` and `offsets` are changed in place.
        """
        for index, (start, end) in enumerate(offsets):
            if start < at < end:
                left = self.ids(text[start:at])
                right = self.ids(text[at:end])
                if self._tokenizer.decode(left + right) == self._tokenizer.decode(ids[index]):
                    ids[index : index + 1] = left + right
                    parted = [(start, at)] * len(left) + [(at, end)] * len(right)
                    offsets[index : index + 1] = parted
                return

    def _tokens_within(self, start_of_text: str, ids: list[int]) -> int:
        """Count how many of a text's `ids` lie wholly within its start, without using offsets."""
        start_ids = self.ids(start_of_text)
        count = 0
        while count < min(len(ids), len(start_ids)) and ids[count] == start_ids[count]:
            count += 1
        return count

    def _source_and_target(self, text: Text) -> Masked:
        """Tokenize an encoder-decoder's example: the last reply is the target, after its source."""
        start, end = text.spans[0] if text.spans else (len(text.text), len(text.text))
        source, lost_tokens = self.source_ids(text.text[:start])
        reply = text.text[start:end].removesuffix(self._tokenizer.eos_token)
        target: list[int] = []
        if reply:
            target, lost_of_target = self._cut("text_target", reply, self._max_target)
            lost_tokens += lost_of_target
        tokens = np.array(source + target, dtype=np.int32)
        return Masked(tokens, np.arange(len(tokens)) >= max(1, len(source)), lost_tokens)

    def source_ids(self, text: str) -> tuple[list[int], int]:
        """Return an encoder-decoder's source tokens, and the number that truncation removed."""
        limit = self._max_length if self._max_target else None
        return self._cut("text", text.removeprefix(self.prefix), limit)

    def _cut(self, argument: str, text: str, limit: int | None) -> tuple[list[int], int]:
        """Tokenize and truncate a source or a target. Return its ids and the number of tokens lost.

        `argument` is the tokenizer's keyword for that side. The closing special tokens are kept.
        """
        size = readable_characters(limit or self._max_length)
        ids = list(self._tokenizer(**{argument: text[:size]})["input_ids"])
        if MARK in text:
            ids = self._opening_ids + self.ids(text[:size]) + self._closing_ids
        lost_tokens = tokens_beyond(size, len(ids), len(text))
        if limit is None or len(ids) <= limit:
            return ids, lost_tokens
        closing = len(self._closing_ids)
        kept = ids[: limit - closing] + ids[len(ids) - closing :]
        return kept, lost_tokens + len(ids) - limit


def _pieces(document: str) -> list[str]:
    """Split a long document into pieces at spaces, where most tokenizers begin a token anyway."""
    pieces = []
    start = 0
    while len(document) - start > 2 * PIECE:
        space = re.compile(r"(?<=\S) (?=\S)").search(document, start + PIECE, start + 2 * PIECE)
        end = space.start() if space else start + PIECE
        pieces.append(document[start:end])
        start = end
    return [*pieces, document[start:]]
