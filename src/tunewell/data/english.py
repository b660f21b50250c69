"""Tells whether a data set's texts are in English, from a sample of its rows."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from tunewell.data.rows import Chunk

ROWS_READ = 100_000  # The sample is spread over this many of a source's first rows.
ROWS_OF_A_CHUNK = 300
SAMPLE = 600  # texts
CHARACTERS = 500  # of each text
# A few words fit many languages, so a text counts as foreign only if another language is this many
# times as likely as English. Tweets, comments and code then have at most 3% in foreign texts.
ODDS = 10
NO_LANGUAGE = "zxx"  # py3langid's name for numbers, markup and identifiers


def sample_texts(chunks: Iterable[Chunk], names: list[str]) -> list[str]:
    """Return the beginnings of some texts in the named columns, evenly spread over the rows."""
    texts = []
    rows_read = 0
    for chunk in chunks:
        rows = chunk.take(_spread(len(chunk), ROWS_OF_A_CHUNK))
        for cells in zip(*(rows.cells(name) for name in names), strict=True):
            texts.append([" ".join(_strings(cell))[:CHARACTERS] for cell in cells])
        rows_read += len(chunk)
        if rows_read >= ROWS_READ:
            break
    chosen = _spread(len(texts), SAMPLE // len(names) + 1)
    return [text for row in chosen for text in texts[row] if text.strip()]


def foreign_share(texts: list[str]) -> float:
    """Return the share of the characters that are in texts of another language than English."""
    foreign = sum(len(text) for text in texts if _is_foreign(text))
    return foreign / max(1, sum(map(len, texts)))


def _is_foreign(text: str) -> bool:
    """Return whether a text is clearly in another language than English."""
    chances = dict(_identifier().rank(text))
    likeliest = max(chances, key=chances.__getitem__)
    return likeliest != NO_LANGUAGE and bool(chances[likeliest] > ODDS * chances["en"])


@cache
def _identifier() -> Any:
    """Load py3langid's model, which comes with the package and takes half a second."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _strings(cell: Any) -> Iterator[str]:
    """Yield the texts of a cell, which may be a list of words or a conversation."""
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, list):
        for item in cell:
            yield from _strings(item)
    # A message's role, and a system prompt, are often English whatever the user's language.
    elif isinstance(cell, dict) and "system" not in (cell.get("role"), cell.get("from")):
        yield from _strings([cell.get(key) for key in ("content", "value", "text")])


def _spread(count: int, most: int) -> list[int]:
    """Return up to `most` of the positions below `count`, at even distances."""
    positions: list[int] = np.linspace(0, count - 1, min(count, most)).astype(int).tolist()
    return positions
