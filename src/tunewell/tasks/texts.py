"""Tokenizes texts, or pairs of texts, for a model that reads and doesn't write."""

from typing import Any

from tunewell.errors import Refused


class Cutter:
    def __init__(self, tokenizer: Any, limit: int, *, pairs: bool) -> None:
        self._tokenizer, self.limit = tokenizer, limit
        framing = tokenizer.num_special_tokens_to_add(pair=pairs)
        if limit <= framing:
            raise Refused(f"data.max_length leaves no room for text. Set it above {framing}.")

    def __call__(
        self, rows: list[list[str]]
    ) -> tuple[list[list[int]], list[list[int]], list[bool]]:
        """Token ids, token types (none where all are 0), and which rows were cut."""
        if not rows:
            return [], [], []
        tokenizer, sides = self._tokenizer, [list(side) for side in zip(*rows, strict=True)]
        options = {"truncation": True, "max_length": self.limit}
        first = tokenizer(*rows[0], **options)  # which also sets the back end's truncation
        typed = "token_type_ids" in first and (len(sides) > 1 or any(first["token_type_ids"]))
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            # Without the character offsets, which transformers always has it work out.
            found = backend.encode_batch_fast(list(map(tuple, rows)) if sides[1:] else sides[0])
            types = [encoding.type_ids for encoding in found] if typed else []
            return [e.ids for e in found], types, [bool(e.overflowing) for e in found]
        encoded, whole = tokenizer(*sides, **options), tokenizer(*sides)["input_ids"]
        cut = [len(ids) > self.limit for ids in whole]
        return encoded["input_ids"], encoded["token_type_ids"] if typed else [], cut
