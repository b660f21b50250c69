"""Keeps control tokens that a message spells, such as <|im_end|>, as ordinary text.

A chat template turns a conversation into one string, in which the tokenizer can't tell the
template's control tokens from those that a user has typed. So `protect` first puts an invisible
mark into each typed one. `LiteralTokenizer` later drops the marks, after the tokenizer has looked
for control tokens and before it splits the remaining text.
"""

import re
from functools import cached_property
from typing import Any

MARK = "\ufdd0"  # Unicode reserves it for a program's own use
Offsets = list[tuple[int, int]]


def protect(value: Any, control_tokens: re.Pattern[str]) -> Any:
    """Mark the control tokens in a text, or in all the texts of nested lists and dicts."""
    if isinstance(value, list):
        return [protect(item, control_tokens) for item in value]
    if isinstance(value, dict):
        return {
            protect(key, control_tokens): protect(item, control_tokens)
            for key, item in value.items()
        }
    if isinstance(value, str) and control_tokens.search(value):
        # The lookahead also finds a token that overlaps another.
        return re.sub(f"(?={control_tokens.pattern})(?s:.)", rf"\g<0>{MARK}", value)
    return value


def without_marks(text: str) -> str:
    return text.replace(MARK, "")


class LiteralTokenizer:
    """Tokenizes a rendered conversation, adding no special token of the tokenizer's own."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def ids(self, text: str) -> list[int]:
        """Return the token ids of a rendered text, in which marked control tokens stay text."""
        if MARK in text:
            return self.with_offsets(text)[0]
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def with_offsets(self, text: str) -> tuple[list[int], Offsets]:
        """Return a marked text's tokens, and where each lies in it if the tokenizer can tell."""
        if not self._tokenizer.is_fast:
            return self._piece_by_piece(text)
        encoding = self._dropping_marks.encode(text, add_special_tokens=False)
        added = self._tokenizer.added_tokens_decoder
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # Some tokenizers find a control token after normalizing, or as an ordinary word.
            if token in added and MARK in text[start:end]:
                return self._piece_by_piece(text)
        return encoding.ids, encoding.offsets

    @cached_property
    def _dropping_marks(self) -> Any:
        """A copy of the tokenizer's backend, whose normalizer first removes the marks."""
        from tokenizers import Tokenizer, normalizers

        backend = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        steps = [normalizers.Replace(MARK, "")]
        if backend.normalizer is not None:
            steps.append(backend.normalizer)
        backend.normalizer = normalizers.Sequence(steps)
        return backend

    def _piece_by_piece(self, text: str) -> tuple[list[int], Offsets]:
        """Tokenize the stretches between the marks apart, so that no token can span a mark."""
        ids: list[int] = []
        offsets: Offsets = []
        start = 0
        for piece in text.split(MARK):
            encoded = self._tokenizer(
                piece, add_special_tokens=False, return_offsets_mapping=self._tokenizer.is_fast
            )
            ids += encoded["input_ids"]
            offsets += [(start + a, start + b) for a, b in encoded.get("offset_mapping", ())]
            start += len(piece) + len(MARK)
        return ids, offsets
