"""Tells columns of free text from those of classes, ids, URLs, dates and paths."""

import re
from statistics import fmean

from tunewell.data import columns
from tunewell.data.columns import Header, Roles
from tunewell.data.labels import targets
from tunewell.data.rows import Chunk, folded

LONG_TEXT_WORDS = 8  # A column with this many words in its average cell is long text.
SENTENCE_WORDS = 3  # Fewer words are more likely the name of a class.
MANY_VALUES = 50  # More distinct values, of which few recur, are not classes however short.
MIN_FILLED_SHARE = 0.05  # A column that is filled in a smaller share of the rows is ignored.
ROWS_TO_MEASURE = 200
CHARACTERS_TO_MEASURE = 2000

# Chinese, Japanese, Thai, Lao, Burmese and Khmer have no spaces. Two characters count as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_LETTER = re.compile(r"[^\W\d_]")
_NOT_A_WORD = re.compile(r"\d.*\d|://")
_PATH = re.compile(r"([A-Za-z]:\\|[~.]*/|\w+://).*|.*[/\\].*\.[A-Za-z]\w{1,4}")
_DATA = re.compile(r"""\{\s*["'].*\}|\[\s*["'{\[\d].*\]""", re.DOTALL)  # JSON, in a table's cell


def count_words(text: str) -> float:
    """Count the words of prose. Numbers, ids, URLs, paths and JSON have none."""
    text = text.strip()
    if _DATA.fullmatch(text) or (len(text) < 300 and _PATH.fullmatch(text)):
        return 0
    spaced, characters = _UNSPACED.subn(" ", text[:CHARACTERS_TO_MEASURE])
    words = [word for word in spaced.split() if _LETTER.search(word)]
    return characters / 2 + sum(not _NOT_A_WORD.search(word[:100]) for word in words)


def holds_sentences(sample: Chunk, name: str) -> bool:
    """Return whether a column's cells are sentences, and too varied to be the names of classes."""
    texts = _texts(sample, name)[:ROWS_TO_MEASURE]
    is_varied = len(set(texts)) > min(MANY_VALUES, len(texts) / 4)
    return is_varied and fmean(map(count_words, texts)) >= SENTENCE_WORDS


def holds_answers(sample: Chunk, name: str, source: str) -> bool:
    """Return whether a column holds a text for each text in column `source`, and not classes."""
    cells = [cell.strip() for cell in sample.cells(name) if isinstance(cell, str)]
    distinct = list(dict.fromkeys(filter(None, cells)))
    sources = len(set(map(str, sample.cells(source))))
    if len(distinct) <= sources / 2:
        return False
    words = fmean(map(count_words, distinct[:ROWS_TO_MEASURE]))
    if source in columns.SOURCES and len(distinct) >= sources:
        return words > 0.5  # Beside a `source`, a target of its own for each row is no class.
    if words < LONG_TEXT_WORDS and targets.guess_kind(distinct, len(cells), None) == "multiple":
        return False
    return words >= SENTENCE_WORDS or (words > 0.5 and len(distinct) > MANY_VALUES)


def unread_columns(header: Header, roles: Roles) -> list[str]:
    """Return the columns of long text that training would ignore, since `roles` omits them.

    A shorter text counts too if its column is named as a response, or if it is a sentence and
    longer than the input that is read.
    """
    sample = header.sample
    used = {folded(name).partition(".")[0] for name in columns.names_in(roles)}
    names = [name for name in header.free if name not in used]
    if not names or "tokens" in roles:  # Beside a list of words, other columns annotate those.
        return []
    sample = sample.take(range(0, len(sample), 1 + len(sample) // ROWS_TO_MEASURE))
    read = [_texts(sample, name) for name in columns.names_in(roles)]
    inputs = [_texts(sample, name) for name in columns.names_in(columns.without_answers(roles))]
    input_words = sum(fmean(map(count_words, texts)) for texts in inputs)
    labels = sample.cells(roles["label"][0]) if "label" in roles else [None] * len(sample)

    unread = []
    for name in names:
        texts = _texts(sample, name)
        filled = [row for row, text in enumerate(texts) if text.strip()]
        if len(filled) < MIN_FILLED_SHARE * len(sample):
            continue
        words = fmean(count_words(texts[row]) for row in filled)
        is_response = name in columns.RESPONSES and "label" in roles
        if is_response:
            is_long = words >= 2
        else:
            is_long = words >= LONG_TEXT_WORDS or words > max(input_words, LONG_TEXT_WORDS / 2)
        if not is_long or (not is_response and _follow_labels(texts, labels)):
            continue
        copies = sum(_is_copy(texts[row], [column[row] for column in read]) for row in filled)
        if copies < 0.9 * len(filled):
            unread.append(name)
    return unread


def _texts(sample: Chunk, name: str) -> list[str]:
    return [_text_in(cell) for cell in sample.cells(name)]


def _text_in(cell: object) -> str:
    """Return a cell's text: a string, a list of sentences, or the contents of messages."""
    if isinstance(cell, list):
        if all(isinstance(item, str) and count_words(item) < SENTENCE_WORDS for item in cell):
            return ""  # tags, keywords or tokens
        return " ".join(map(_text_in, cell))
    if isinstance(cell, dict):
        return _text_in(cell.get("content") or cell.get("value"))
    return cell if isinstance(cell, str) else ""


def _follow_labels(texts: list[str], labels: list[object]) -> bool:
    """Return whether the label determines the text, as with a class description or a licence."""
    names = list(map(str, labels))
    return len(set(zip(names, texts, strict=True))) == len(set(names)) <= len(texts) / 2


def _is_copy(text: str, read: list[str]) -> bool:
    """Return whether a text only repeats the `read` texts, which training already uses.

    It may be a part of them, or all of them within a prompt template, as in Alpaca.
    """
    own = _letters(text)
    parts = [letters for letters in map(_letters, read) if letters]
    return own in "".join(parts) or (len(parts) > 1 and all(part in own for part in parts))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())
