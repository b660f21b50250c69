"""Tokenizes texts, or pairs of texts, for a model that doesn't generate, such as a classifier."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tunewell.errors import Refused


@dataclass
class Tokenized:
    """The tokens of some rows. Each list has one entry for each row."""

    ids: list[list[int]]
    types: list[list[int]] | None  # The token type ids, or None if they are all 0.
    lost_tokens: list[int]


def readable_characters(max_length: int) -> int:
    """Return how many characters of a text are worth tokenizing under a limit on its tokens.

    The rest would be truncated anyway, and tokenizing it would only cost memory.
    """
    return max(100_000, 64 * max_length)


def tokens_beyond(characters: int, tokens: int, whole: int) -> int:
    """Estimate the tokens in the unread end of a text that has `whole` characters.

    Its first `characters` were tokenized, and gave `tokens`.
    """
    if whole <= characters:
        return 0
    return math.ceil((whole - characters) * max(tokens, 1) / characters)


@contextmanager
def restoring_truncation(tokenizer: Any) -> Iterator[None]:
    """Undo the truncation that a call leaves set on a fast tokenizer's backend.

    It would otherwise be saved in tokenizer.json, and apply to whoever calls the backend next.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    before = backend.truncation if backend else None
    try:
        yield
    finally:
        if backend and before:
            backend.enable_truncation(**before)
        elif backend:
            backend.no_truncation()


class TruncatingTokenizer:
    """Tokenizes rows to at most `limit` tokens each, and counts the tokens that are lost."""

    def __init__(self, tokenizer: Any, limit: int, *, pairs: bool) -> None:
        self._tokenizer = tokenizer
        self._limit = limit
        framing = tokenizer.num_special_tokens_to_add(pair=pairs)
        if limit <= framing:
            raise Refused(f"data.max_length leaves no room for text. Set it above {framing}.")

    def __call__(self, rows: list[list[str]]) -> Tokenized:
        """Tokenize and truncate rows, each of which is one text or a pair of texts."""
        if not rows:
            return Tokenized([], None, [])
        size = readable_characters(self._limit)
        kept = slice(-size, None) if self._tokenizer.truncation_side == "left" else slice(size)
        clipped = [[text[kept] for text in row] for row in rows]
        with restoring_truncation(self._tokenizer):
            result = self._tokenize(clipped)
        for index, (row, part) in enumerate(zip(rows, clipped, strict=True)):
            if row != part:
                tokens = len(result.ids[index]) + result.lost_tokens[index]
                read = sum(map(len, part))
                whole = sum(map(len, row))
                result.lost_tokens[index] += tokens_beyond(read, tokens, whole)
        return result

    def _tokenize(self, rows: list[list[str]]) -> Tokenized:
        tokenizer = self._tokenizer
        is_pair = len(rows[0]) > 1
        first = tokenizer(*(text[:100] for text in rows[0]))
        has_types = "token_type_ids" in first and (is_pair or any(first["token_type_ids"]))
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend and not is_pair:
            # Calling the backend directly is faster, since it skips the character offsets.
            backend.enable_truncation(self._limit, direction=tokenizer.truncation_side)
            encodings = backend.encode_batch_fast([text for (text,) in rows])
            framing = tokenizer.num_special_tokens_to_add()
            return Tokenized(
                [encoding.ids for encoding in encodings],
                [encoding.type_ids for encoding in encodings] if has_types else None,
                [sum(len(part) - framing for part in each.overflowing) for each in encodings],
            )
        # A pair's overflow doesn't tell what was lost, so the few long ones are tokenized twice.
        whole = tokenizer(*map(list, zip(*rows, strict=True)), return_attention_mask=False)
        ids = whole["input_ids"]
        types = whole["token_type_ids"] if has_types else None
        lost_tokens = [max(0, len(row) - self._limit) for row in ids]
        for index in (index for index, lost in enumerate(lost_tokens) if lost):
            cut = tokenizer(*rows[index], truncation=True, max_length=self._limit)
            ids[index] = cut["input_ids"]
            if types:
                types[index] = cut["token_type_ids"]
        return Tokenized(ids, types, lost_tokens)
