"""Finds each word's first token, and cuts a long text into windows that overlap."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import regex

from tunewell.data.labels.offsets import UNSPACED

# In a script without spaces, an entity may begin at any character.
_WORD = regex.compile(rf"https?://\S*[\w/]|[\w--[{UNSPACED}]]+|\S\p{{M}}*", regex.VERSION1)
CONTEXT = 8  # An eighth of a window, on either side, is context whose words it does not tag.


@dataclass
class Words:
    """A text's tokens, without the special ones around them, and where its words lie."""

    tokens: np.ndarray
    starts: np.ndarray  # [words], in characters
    ends: np.ndarray
    first_tokens: np.ndarray  # [words]; -1 for a word that gives no token
    # The smallest parts of these words that can have a tag of their own: a token, or the several
    # tokens of one character. Words that were given as a list are not divided.
    pieces: "Words | None" = None


def add_leading_space(tokenizer: Any) -> None:
    """Make a byte-level tokenizer put a space before a text's first word.

    To RoBERTa and GPT-2, a word without a space before it is the rest of another word. The setting
    is saved with the tokenizer, so that plain transformers reads a text as training did.
    """
    pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    if type(pre_tokenizer).__name__ == "ByteLevel":
        pre_tokenizer.add_prefix_space = True
        tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True


def extents_of(words: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the end of each word in the text that joins them with spaces."""
    lengths = np.array(list(map(len, words)))
    ends = np.cumsum(lengths + 1) - 1
    return ends - lengths, ends


def in_list(
    words: list[str], ids: list[int], offsets: list[tuple[int, int]], spaces_open_words: bool = True
) -> Words:
    """Locate listed words among the tokens of the text that joins them with spaces.

    With `spaces_open_words`, a token of a lone space is the first token of the word after it, as
    with transformers' `is_split_into_words`.
    """
    starts, ends = extents_of(words)
    token_ends = np.array([end for _, end in offsets], np.int64)
    # [tokens]: the word that each token belongs to.
    owners = np.searchsorted(ends, token_ends).clip(max=len(words) - 1)
    candidates = np.flatnonzero((token_ends > starts[owners]) | spaces_open_words)
    owned, firsts = np.unique(owners[candidates], return_index=True)
    first_tokens = np.full(len(words), -1)
    first_tokens[owned] = candidates[firsts]
    return Words(np.array(ids, np.int32), starts, ends, first_tokens)


def in_text(
    text: str, ids: list[int], offsets: list[tuple[int, int]], spaces_open_words: bool = False
) -> Words:
    """Divide a text into words, and locate them among its tokens.

    A word is a run of letters and digits, or any other single sign. Words that share a token count
    as one.
    """
    boundaries = {match.start() for match in _WORD.finditer(text)}
    pieces = _pieces(text, ids, offsets, spaces_open_words)
    # [pieces]: a piece opens a word at a boundary, after white space, and at the start.
    opens_word = np.isin(pieces.starts, list(boundaries))
    opens_word[1:] |= pieces.starts[1:] > pieces.ends[:-1]
    opens_word[:1] = True
    closes_word = np.roll(opens_word, -1)
    return Words(
        pieces.tokens,
        pieces.starts[opens_word],
        pieces.ends[closes_word],
        pieces.first_tokens[opens_word],
        pieces,
    )


def _pieces(
    text: str, ids: list[int], offsets: list[tuple[int, int]], spaces_open_words: bool
) -> Words:
    """Find the characters of each token, without white space. The tokens of one character join."""
    starts: list[int] = []
    ends: list[int] = []
    first_tokens = []
    for token, (start, end) in enumerate(offsets):
        piece = text[start:end]
        if not piece.strip():
            continue
        start += len(piece) - len(piece.lstrip())
        end = start + len(piece.strip())
        if not ends or start >= ends[-1]:
            starts.append(start)
            ends.append(end)
            follows_space = token > 0 and text[slice(*offsets[token - 1])] in ("", " ")
            first_tokens.append(token - 1 if follows_space and spaces_open_words else token)
        else:  # This character has more than one token.
            ends[-1] = max(ends[-1], end)
    columns = np.array([starts, ends, first_tokens], np.int64)
    return Words(np.array(ids, np.int32), columns[0], columns[1], columns[2])


def windows(words: Words, room: int) -> list[tuple[slice, slice]]:
    """Cut a text into overlapping windows of at most `room` tokens.

    Each window is a slice of the tokens, and a slice of the words that it tags. Every word is
    tagged in exactly one window.
    """
    count = len(words.first_tokens)
    total = len(words.tokens)
    if total <= room:
        return [(slice(0, total), slice(0, count))]
    margin = room // CONTEXT
    places = np.maximum.accumulate(words.first_tokens)  # A word without a token joins the last.
    result = []
    word = 0
    while word < count:
        first = int(next(place for place in words.first_tokens[word:] if place >= 0))
        start = max(0, min(first - margin, total - room))
        limit = total if start + room == total else start + room - margin
        end_word = int(np.searchsorted(places, limit))
        result.append((slice(start, start + room), slice(word, end_word)))
        word = end_word
    return result
