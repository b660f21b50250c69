"""Finds text in the data that won't reach the model as it stands in the file."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tunewell.data.columns import Roles
from tunewell.data.encoding import EncodedChunk
from tunewell.data.media import kinds
from tunewell.data.rows import Chunk, Remark
from tunewell.rendering.renderer import Renderer

_LIKE_A_TOKEN = re.compile(r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,40}\]")
# The replacement character, and UTF-8 that was once read as Windows-1252.
_GARBLED = re.compile("\ufffd|[\u00c2\u00c3][\u0080-\u00bf]|\u00e2\u20ac.?")
_MAX_CHARACTERS = 1000  # So many distinct characters of a row are looked up in the vocabulary.


class ChangedText:
    """Finds the texts that tokenizing would change, and adds a remark on each to its chunk."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        writes: bool,
        fills_masks: bool = False,
        renderer: Renderer | None = None,
    ) -> None:
        """Find out what this tokenizer may do to a text.

        Args:
            tokenizer: The model's tokenizer.
            writes: Whether the model learns to generate the texts, so lost line breaks matter.
            fills_masks: Whether a mask token in a text is meant as that token.
            renderer: The task's renderer, if it has one.
        """
        self._has_template = bool((renderer or tokenizer).chat_template)
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self._special = {token.content for token in added if token.special}
        if fills_masks:
            self._special.discard(tokenizer.mask_token)
        self._odd_special = [
            t for t in self._special if not _LIKE_A_TOKEN.fullmatch(t) and t.strip()
        ]
        self._unknown = tokenizer.unk_token
        self._unknown_id = tokenizer.unk_token_id
        if self._unknown_id in (tokenizer.eos_token_id, tokenizer.bos_token_id):
            self._unknown_id = None  # as in tokenizers of bytes, which know every character
        self._bos = tokenizer.bos_token or ""
        self._eos = tokenizer.eos_token or ""
        self._is_unknown: dict[str, bool] = {}
        self._loses_line_breaks = writes and "\n" not in tokenizer.decode(self._ids("a\nb"))

    def check(self, chunk: Chunk, columns: list[str], encoded: EncodedChunk | None) -> None:
        """Check the texts in a chunk's `columns`.

        Unknown characters are found only if the chunk's `encoded` tokens are given.
        """
        if not columns:
            return
        cells = zip(*map(chunk.cells, columns), strict=True)
        rows = [list(_texts_in(list(row))) for row in cells]
        for position, texts in enumerate(rows):
            for text in texts:
                for remark in self._remarks_on(text):
                    chunk.remark(position, remark)
        if encoded is None or self._unknown_id is None:
            return
        places = np.flatnonzero(encoded.tokens == self._unknown_id)
        examples = np.searchsorted(np.cumsum(encoded.lengths), places, side="right")
        for position in np.unique(encoded.positions[examples]).tolist():
            distinct = list(dict.fromkeys("".join(rows[position])))[:_MAX_CHARACTERS]
            remark = Remark(
                f"some text is not in the model's vocabulary, and becomes {self._unknown}",
                "If it matters, list it in data.added_tokens, or choose another model",
                tuple(filter(self._lacks, distinct)),
            )
            chunk.remark(position, remark)

    def _remarks_on(self, text: str) -> Iterator[Remark]:
        """Yield remarks on a text's control tokens, garbled characters and lost line breaks."""
        tokens = [token for token in self._odd_special if token in text]
        if "<" in text or "[" in text:
            # A text may well open with BOS and close with EOS.
            inner = text.strip().removeprefix(self._bos).removesuffix(self._eos)
            tokens += [token for token in _LIKE_A_TOKEN.findall(inner) if token in self._special]
        if tokens and self._has_template:
            fix = (
                "It stays text in a user's, a system's or a tool's message, and becomes that token "
                "in a reply, in a document, and under data.template=plain"
            )
            yield Remark("some text spells one of the model's control tokens", fix, tuple(tokens))
        elif tokens:
            fix = "If it is meant as text, spell it otherwise"
            yield Remark("some text becomes one of the model's control tokens", fix, tuple(tokens))
        garbled = [] if text.isascii() else _GARBLED.findall(text)
        if garbled:
            fix = "Export the data again, as UTF-8"
            yield Remark("some text was garbled by a wrong encoding", fix, tuple(garbled))
        if self._loses_line_breaks and "\n" in text.strip():
            fix = "If they matter, choose another model"
            yield Remark("there are line breaks, which the model's tokenizer drops", fix)

    def _lacks(self, character: str) -> bool:
        """Return whether a character becomes the unknown token."""
        if character not in self._is_unknown:
            self._is_unknown[character] = self._unknown_id in self._ids(character)
        return self._is_unknown[character]

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])


def text_columns(roles: Roles) -> list[str]:
    """Return the columns whose texts are tokenized."""
    if "input_ids" in roles:
        return []
    labels = ("label", "score", "tags", "spans", *kinds.roles())
    return [name for role in roles if role not in labels for name in roles[role]]


def _texts_in(cell: Any) -> Iterator[str]:
    """Yield every string in a cell, at any depth."""
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, list | dict):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from _texts_in(item)
