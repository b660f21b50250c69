"""Tables with a word in each row, whose rows are joined into sentences.

A sentence is one row, with the lists `tokens` and `tags`. Each further column is a list too, unless
it names the sentence or its document.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tunewell.data.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    BadRow,
    Chunk,
    Empty,
    Record,
    as_text,
    folded,
)
from tunewell.data.sources.formats import SourceFile
from tunewell.errors import Refused, listed, quoted

WORD_COLUMNS = ("word", "words", "token", "tokens", "form")
TAG_COLUMN = re.compile(r"(\w+_)?(tags?|labels?|ner|u?pos|entity|iob2?|bio)")
SENTENCE_COLUMN = re.compile(
    r"(sentence|sent|document|doc|text|file|tweet)_?(#|id|idx|index|no\.?|nr|num|number)?|id"
)
ENTITY_TAG = re.compile(r"O|[BIESLUM][-_]\S+")
SENTENCE_ENDS = frozenset(".!?\u3002\uff01\uff1f\u0964\u061f")
# The share of rows that must fit a layout. A few faulty rows are then reported, and don't hide it.
MOST = 0.9
# With more sentences than this between them, blank rows are strays or end whole documents.
MAX_SENTENCES_IN_BLOCK = 4
MIN_WORDS = 3  # in the average sentence, where the tags alone don't show what the table is


@dataclass(frozen=True)
class RowLayout:
    """Which columns hold what, and how the end of a sentence is marked."""

    words: str
    tags: str | None
    keys: tuple[str, ...]  # the columns that name the sentence or its document
    has_blank_rows: bool  # Blank rows end the sentences if there are no keys.


class _Word(NamedTuple):
    number: int  # of its line or row
    cells: dict[str, Any]
    fault: BadRow | None


def is_header(names: Iterable[str]) -> bool:
    """Return whether folded column names include a word column and a sentence id column."""
    names = set(names)
    keys = [name for name in names - {"id"} if SENTENCE_COLUMN.fullmatch(name)]
    return bool(keys and names.intersection(WORD_COLUMNS))


def are_entity_tags(cells: list[str]) -> bool:
    """Whether cells are tags of BIO or a like scheme. Labels such as U-17 and S-Bahn are not."""
    tags = [cell for cell in cells if ENTITY_TAG.fullmatch(cell)]
    prefixes = {tag[0] for tag in tags}
    has_scheme = len(prefixes) > 1 and ("O" in prefixes or {"B", "I"} <= prefixes)
    return has_scheme and len(tags) >= MOST * len(cells)


def find_layout(sample: Chunk, source_file: SourceFile, *, has_lines: bool) -> RowLayout | None:
    """Returns the layout if the first rows are words that are to be read as sentences.

    `has_lines` says whether a gap in the rows' numbers stands for a blank row.
    """
    roles = {role: folded(names[0]) for role, names in source_file.roles.items()}
    if roles and not roles.keys() & {"tokens", "tags"}:
        return None
    given = roles.get("tokens")
    candidates = [given] if given and given != "tokens" else ["tokens", *WORD_COLUMNS, "text"]
    words = next((name for name in candidates if name in sample.columns), None)
    if words is None or not _holds_words(sample, words):
        return None
    trained = source_file.trained or frozenset()
    is_for_tagger = bool(roles) or "tokens" in trained
    if words in trained and not is_for_tagger:
        return None

    tags = _tag_column(sample, words, roles.get("tags"))
    has_entities = tags is not None and are_entity_tags(_filled(sample, tags))
    if words == "text" and words != given and not has_entities:
        return None
    others = [name for name in sample.columns if name not in (words, tags)]
    keys = [name for name in others if SENTENCE_COLUMN.fullmatch(name) and _has_runs(sample, name)]
    gaps = _count_gaps(sample, words, tags, has_lines)
    full_stops = sum(word in SENTENCE_ENDS for word in _filled(sample, words))
    has_blank_rows = gaps > full_stops / MAX_SENTENCES_IN_BLOCK
    if has_entities or (tags and is_for_tagger):
        if not keys and not has_blank_rows:
            keys = [name for name in others if _numbers_sentences(sample, name)]
    elif not (tags or is_for_tagger):
        return None
    elif keys:
        if not _are_ids_of_sentences(sample, keys):
            return None
    else:
        # A list of words with their classes may have blank rows too.
        is_named_so = gaps > 1 and tags not in ("label", "labels")
        if not has_blank_rows or not (is_named_so or 2 * full_stops > gaps):
            return None
    return RowLayout(words, tags, tuple(keys), has_blank_rows)


def _text(cell: Any) -> str:
    """Return a cell as stripped text, without raising for a cell that is not text."""
    try:
        return as_text(cell, "cell").strip()
    except BadRow:  # It is raised again when the task reads the cell.
        return repr(cell)


def _filled(sample: Chunk, name: str) -> list[str]:
    """Return the texts of a column's cells that are not empty."""
    return list(filter(None, map(_text, sample.named_cells(name))))


def _holds_words(sample: Chunk, name: str) -> bool:
    """Return whether nearly all filled cells of a column are single words."""
    if any(isinstance(cell, list | dict) for cell in sample.cells(name)):
        return False
    cells = _filled(sample, name)
    single = sum(not re.search(r"\s|^\[.+\]$", cell) for cell in cells)
    return bool(cells) and single >= MOST * len(cells)


def _tag_column(sample: Chunk, words: str, given: str | None) -> str | None:
    """Return the name of the column of tags, or None if there is none.

    The job's own choice comes first, then a column of entity tags, and then the last column with a
    name such as `tag` or `label`.
    """
    if given in sample.columns:
        return given
    others = [name for name in reversed(sample.columns) if name != words]
    named = [name for name in others if TAG_COLUMN.fullmatch(name) and _holds_words(sample, name)]
    of_entities = [name for name in [*named, *others] if are_entity_tags(_filled(sample, name))]
    of_entities.sort(key=lambda name: "chunk" in name)
    return next(iter(of_entities + named), None)


def _count_runs(sample: Chunk, name: str) -> int:
    """Count the runs of equal values in a column, ignoring empty cells."""
    return sum(1 for _ in itertools.groupby(_filled(sample, name)))


def _has_runs(sample: Chunk, name: str) -> bool:
    """Whether a column keeps its value, or stays empty, over several rows."""
    return 0 < _count_runs(sample, name) <= MOST * len(sample)


def _numbers_sentences(sample: Chunk, name: str) -> bool:
    """Return whether a column's values look like sentence ids, whatever its name is."""
    is_new = len(set(_filled(sample, name))) == _count_runs(sample, name) > 1
    return is_new and bool(_text(sample.cells(name)[0])) and _are_ids_of_sentences(sample, [name])


def _are_ids_of_sentences(sample: Chunk, keys: list[str]) -> bool:
    """Return whether the `keys` columns hold short ids that each span several rows.

    A word that comes with its sentence's whole text, or with an id of its own, is more likely an
    example for a classifier.
    """
    are_short = all(len(cell.split()) <= 2 for key in keys for cell in _filled(sample, key))
    return are_short and len(sample) >= MIN_WORDS * max(_count_runs(sample, key) for key in keys)


def _count_gaps(sample: Chunk, words: str, tags: str | None, has_lines: bool) -> int:
    """Count the blank rows in a sample. With `has_lines`, they are gaps in the row numbers."""
    if has_lines:
        return sum(after - before > 1 for before, after in itertools.pairwise(sample.numbers))
    rows = zip(sample.cells(words), sample.cells(tags or words), strict=True)
    return sum(not any(map(_text, row)) for row in rows)


def sentences(
    chunks: Iterable[Chunk], source_file: SourceFile, layout: RowLayout, *, has_lines: bool
) -> Iterator[Chunk]:
    """Joins the rows of `chunks`, which have every column, into a row for each sentence."""
    if layout.keys:
        ends = f"{listed(layout.keys)} changes"
    else:
        ends = "a row is blank" if layout.has_blank_rows else "a word is a full stop, ! or ?"
    tags = f" and its tag (in {quoted(layout.tags)})" if layout.tags else ""
    source_file.note(f"each row holds a word{tags}. A sentence ends where {ends}.")

    rest = iter(chunks)
    first = next(rest)
    class_names = first.class_names | {"tags": first.class_names.get(layout.tags or "", [])}
    words = _words(itertools.chain([first], rest))
    records = _records(words, source_file, layout, has_lines)
    for chunk in source_file.chunks(first.unit, records):
        yield replace(chunk, class_names=class_names)


def _words(chunks: Iterable[Chunk]) -> Iterator[_Word]:
    for chunk in chunks:
        columns = {name: chunk.cells(name) for name in chunk.columns}
        for position, number in enumerate(chunk.numbers):
            fault = chunk.faults.get(position)
            if not isinstance(fault, Empty):
                cells = {name: column[position] for name, column in columns.items()}
                yield _Word(number, cells, fault)


def _records(
    words: Iterable[_Word], source_file: SourceFile, layout: RowLayout, has_lines: bool
) -> Iterator[Record]:
    """Group consecutive words into sentences, and yield a record for each sentence."""
    sentence: list[_Word] = []
    keys: dict[str, str] = {}  # of the sentence so far
    size = 0
    for word in words:
        cells = {name: _text(word.cells.get(name)) for name in (layout.words, *layout.keys)}
        own_keys = keys | {name: cells[name] for name in layout.keys if cells[name]}
        is_blank = not (
            word.fault or cells[layout.words] or _text(word.cells.get(layout.tags or ""))
        )
        if sentence:
            if layout.keys:
                has_ended = own_keys != keys
            elif layout.has_blank_rows:
                has_ended = is_blank or (has_lines and word.number > sentence[-1].number + 1)
            else:
                has_ended = _text(sentence[-1].cells.get(layout.words)) in SENTENCE_ENDS
            if has_ended:
                yield _record(sentence, size, keys, layout, source_file.wanted)
                sentence = []
                size = 0
        keys = own_keys
        if not is_blank:
            sentence.append(word)
            size += len(cells[layout.words]) + len(word.cells)
        if size > MAX_ROW_CHARACTERS:
            raise Refused(
                f"{source_file.title}: the sentence from row {sentence[0].number} on never ends, "
                f"so {TOO_LARGE}. Number the sentences in a column named sentence_id."
            )
    if sentence:
        yield _record(sentence, size, keys, layout, source_file.wanted)


def _record(
    sentence: list[_Word],
    size: int,
    keys: dict[str, str],
    layout: RowLayout,
    wanted: frozenset[str],
) -> Record:
    """Build one sentence's record, or a faulty record if any of its words has a fault."""
    for word in sentence:
        if word.fault:
            return word.number, 0, word.fault
    names = dict.fromkeys(name for word in sentence for name in word.cells)
    lists = {name: [word.cells.get(name) for word in sentence] for name in names}
    row: dict[str, Any] = {"tokens": lists.get(layout.words, [])}
    if layout.tags:
        row["tags"] = lists.get(layout.tags, [])
    for name, cells in lists.items():
        if name in wanted or name not in (layout.words, layout.tags):
            row.setdefault(name, keys.get(name) if name in layout.keys else cells)
    return sentence[0].number, size, row
