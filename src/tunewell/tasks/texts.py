"""Tokenizes texts, or pairs of texts, for a model that reads and doesn't write."""

from dataclasses import dataclass
from typing import Any

from tunewell.errors import Refused


@dataclass
class Tokenized:
    """Each list has an entry for each row."""

    ids: list[list[int]]
    types: list[list[int]] | None  # None where all are 0
    is_cut: list[bool]


class TruncatingTokenizer:
    def __init__(self, tokenizer: Any, limit: int, *, pairs: bool) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        framing = tokenizer.num_special_tokens_to_add(pair=pairs)
        if limit <= framing:
            raise Refused(f"data.max_length leaves no room for text. Set it above {framing}.")

    def __call__(self, rows: list[list[str]]) -> Tokenized:
        """A row is one text or a pair."""
        if not rows:
            return Tokenized([], None, [])
        tokenizer, is_pair = self._tokenizer, len(rows[0]) > 1
        options = {"truncation": True, "max_length": self._limit}
        first = tokenizer(*rows[0], **options)  # which also sets the backend's truncation
        has_types = "token_type_ids" in first and (is_pair or any(first["token_type_ids"]))
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend:  # called directly, it skips the character offsets
            encodings = backend.encode_batch_fast([tuple(r) if is_pair else r[0] for r in rows])
            return Tokenized(
                [encoding.ids for encoding in encodings],
                [encoding.type_ids for encoding in encodings] if has_types else None,
                [bool(encoding.overflowing) for encoding in encodings],
            )
        sides = [list(side) for side in zip(*rows, strict=True)]
        truncated, whole = tokenizer(*sides, **options), tokenizer(*sides)
        return Tokenized(
            truncated["input_ids"],
            truncated["token_type_ids"] if has_types else None,
            [len(ids) > self._limit for ids in whole["input_ids"]],
        )
