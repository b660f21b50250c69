"""CoNLL's columns: a word on each line, with its tags, and a blank line after each sentence.

A sentence is one row, with the lists `tokens` and `tags`. Where a file has further columns, each
is there too, as `column_3` and so on.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Chunk, Record, folded
from tunewell.data.sources.formats import SourceFile, word_rows
from tunewell.data.sources.formats.text import lines, open_text
from tunewell.data.sources.formats.word_rows import (
    ENTITY_TAG,
    MOST,
    SENTENCE_ENDS,
    TAG_COLUMN,
    WORD_COLUMNS,
)
from tunewell.errors import Refused, plural

HEAD_CHARACTERS = 2**18  # The layout is inferred from this much of the file.
OWN_ENDING = re.compile(r"\.(conll\w*|iob\d?|bio|bioes)(\.gz)?$", re.IGNORECASE)
_TABLE_ENDING = re.compile(r"\.(csv|tsv|tab|psv)(\.gz)?$", re.IGNORECASE)
_WORD_CLASS = re.compile(r"[^a-z\s]{1,12}|[A-Z][A-Za-z]{1,7}")  # such as NN, PRP$ or Ncmsn
_PHRASE_TAG = re.compile(r"[BIES]-(NP|VP|PP)")
_INDEX = re.compile(r"\d+([-.]\d+)?")


@dataclass(frozen=True)
class _Layout:
    """How a CoNLL file separates its columns, and which of them hold the words and the tags."""

    separator: str  # a tab or a space
    width: int
    words: int  # the index of the column of words, from 0
    tags: int | None
    has_entities: bool
    is_indexed: bool  # whether the first column counts the words

    def is_comment(self, line: str, fields: list[str]) -> bool:
        """Return whether a line is a comment.

        A leading # is not enough: it marks a comment in CoNLL-U, but a hashtag in WNUT-17.
        """
        if not line.startswith("#"):
            return False
        if self.is_indexed or len(fields) != self.width or re.match(r"# \S+ = ", line):
            return True
        pattern = ENTITY_TAG if self.has_entities else _WORD_CLASS
        return self.tags is not None and not pattern.fullmatch(fields[self.tags])


def is_wanted(source_file: SourceFile) -> bool:
    """Return whether the columns in use, if any are known, are ones that a CoNLL file has."""
    names = source_file.wanted
    return not names or any(re.fullmatch(r"tokens|tags|column_\d+", name) for name in names)


def recognises(source_file: SourceFile) -> bool:
    """Return whether a file is in CoNLL format, and cache its layout for `read`."""
    if "conll" not in source_file.learned:
        try:
            source_file.learned["conll"] = _find_layout(source_file)
        except (Refused, OSError, EOFError):  # it is no text, which its own reader will say
            source_file.learned["conll"] = None
    return source_file.learned["conll"] is not None


def _split(line: str, separator: str) -> list[str]:
    """Split a line at tabs or ASCII spaces. Other white space may be a word, and is kept."""
    if separator == "\t":
        return [field.strip(" ") for field in line.rstrip("\t ").split("\t")]
    return re.split(r"[ \t]+", line.strip(" \t"))


def _find_layout(source_file: SourceFile) -> _Layout | None:
    """Infer the layout from the start of a file, or return None if the file is not CoNLL."""
    with open_text(source_file) as stream:
        head = stream.read(HEAD_CHARACTERS)
    head_lines = re.split(r"\r\n?|\n", head.strip())
    if len(head) == HEAD_CHARACTERS:
        head_lines.pop()  # The last line may be cut short.
    filled = [line for line in head_lines if line.strip()]
    plain = [line for line in filled if not line.startswith(("#", "-DOCSTART-"))]
    if not plain:
        return None
    separator = "\t" if sum("\t" in line.strip() for line in plain) > len(plain) / 2 else " "
    rows = [_split(line, separator) for line in plain]
    widths = [len(row) for row in rows]
    width = max(set(widths), key=widths.count)
    rows = [row for row in rows if len(row) == width]
    if len(rows) < min(MOST * len(plain), len(plain) - 1):
        return None
    columns = [list(column) for column in zip(*rows, strict=True)]

    is_named_so = bool(OWN_ENDING.search(source_file.path.name))
    is_indexed = width > 2 and _mostly(columns[0], _INDEX)
    candidates = list(range(int(is_indexed), width))
    tags = _entity_column(columns, candidates)
    has_entities = tags is not None
    if tags is None and is_indexed and width == 10:
        tags = 3  # CoNLL-U's universal part of speech
    elif tags is None:
        classes = [n for n in candidates[1:] if is_named_so or _mostly(columns[n], _WORD_CLASS)]
        tags = classes[-1] if classes else None
    words = next((number for number in candidates if number != tags), None)
    if words is None:
        return None
    if not is_named_so:
        if tags is None or not _mostly(columns[words], re.compile(r"[^ ]*")):
            return None
        # A table of words and their labels has no sentences, and no B- or I-.
        has_prefixes = has_entities and set(columns[tags]) != {"O"}
        blanks = len(head_lines) - len(filled)
        if not has_prefixes and not 0 < blanks < len(rows) / 2:
            return None
    layout = _Layout(separator, width, words, tags, has_entities, is_indexed)
    return None if _is_table(source_file.path.name, head_lines, columns, layout) else layout


def _is_table(name: str, head_lines: list[str], columns: list[list[str]], layout: _Layout) -> bool:
    """Return whether a file that could be parsed as CoNLL is really an ordinary table."""
    has_table_ending = bool(_TABLE_ENDING.search(name))
    if not has_table_ending and not re.search(r"\.(te?xt|md)(\.gz)?$", name, re.IGNORECASE):
        return False  # no other reader would take it
    header = {folded(cell) for cell in head_lines[0].split("\t")}
    if word_rows.is_header(header):
        return True
    assert layout.tags is not None
    tags = columns[layout.tags]
    has_entities = word_rows.are_entity_tags(tags)
    if len(header & KNOWN_NAMES) > 1 and not has_entities:
        return True
    if not has_table_ending:
        return False
    filled = [line for line in head_lines if line.strip()]
    if layout.separator == " " and any(_mostly(filled, re.compile(f".*[{s}].*")) for s in ",;|"):
        return True
    if has_entities:
        return False
    if len(header) == layout.width and _is_header(head_lines[0].split("\t"), layout):
        return True  # The table's reader will find the sentences, if there are any.
    # Other tags look like any table's labels, so the blocks must look like sentences.
    last_words = [
        _split(line, layout.separator)[layout.words :][:1]
        for line, following in itertools.pairwise([*head_lines, ""])
        if line.strip() and not following.strip()
    ]
    ends = sum(not SENTENCE_ENDS.isdisjoint(word) for word in last_words)
    has_usual_tags = bool({"NOUN", "NN"} & set(tags)) or 2 * tags.count("O") > len(tags)
    return 2 * ends < len(last_words) and not (has_usual_tags and len(last_words) > 2)


def _mostly(cells: list[str], pattern: re.Pattern[str]) -> bool:
    """Return whether nearly all cells match a pattern, allowing for a few faulty ones."""
    matches = sum(bool(pattern.fullmatch(cell)) for cell in cells)
    return matches >= max(1, min(MOST * len(cells), len(cells) - 1))


def _entity_column(columns: list[list[str]], candidates: list[int]) -> int | None:
    """Return the index of the column with the most entity tags, or None if there is none.

    A column of phrase chunks, such as B-NP, is chosen only if no other column has such tags.
    """

    def rank(number: int) -> tuple[bool, int]:
        cells = columns[number]
        return not any(map(_PHRASE_TAG.fullmatch, cells)), len(cells) - cells.count("O")

    tagged = [number for number in candidates if _mostly(columns[number], ENTITY_TAG)]
    return max(tagged, key=rank, default=None)


def read(source_file: SourceFile) -> Iterator[Chunk]:
    """Read a file that `recognises` has accepted, with one row for each sentence."""
    assert recognises(source_file)
    layout: _Layout = source_file.learned["conll"]
    if layout.width > 2 and layout.tags is not None and "tags" in source_file.wanted:
        source_file.note(
            f"the words are in column {layout.words + 1} and the tags in column {layout.tags + 1}. "
            "data.columns.tags=column_N takes another."
        )
    return source_file.chunks("line", _records(source_file, layout))


def _records(source_file: SourceFile, layout: _Layout) -> Iterator[Record]:
    with open_text(source_file) as stream:
        numbered = enumerate(lines(stream, source_file), 1)
        for is_blank, block in itertools.groupby(numbered, lambda pair: not pair[1].strip()):
            record = None if is_blank else _sentence(block, layout, source_file)
            if record:
                yield record


def _sentence(
    block: Iterator[tuple[int, str]], layout: _Layout, source_file: SourceFile
) -> Record | None:
    """Parse a block of numbered lines into one record, or return None if it has no words."""
    rows: list[list[str]] = []
    first = size = 0
    for number, line in block:
        line = line.lstrip("\ufeff").rstrip("\r\n")
        fields = _split(line, layout.separator)
        if layout.is_comment(line, fields) or line.startswith("-DOCSTART-"):
            continue
        if len(fields) != layout.width:  # as when an editor has put a space in place of a tab
            fields = _split(line, " ")
        if len(fields) != layout.width:
            cause = f"the line has {plural(len(fields), 'column')}, and the others {layout.width}"
            return number, 0, BadRow(cause, "Give each word its tag")
        if layout.is_indexed and re.fullmatch(r"\d+[-.]\d+", fields[0]):
            continue  # CoNLL-U lists a contraction, and then its words
        if number == 1 and _is_header(fields, layout):
            continue
        first = first or number
        size = size + len(line)
        if size > MAX_ROW_CHARACTERS:
            raise Refused(
                f"{source_file.title}, line {first}: {TOO_LARGE}. "
                "End each sentence with a blank line."
            )
        rows.append(fields)
    return (first, size, _cells(rows, layout, source_file.wanted)) if rows else None


def _is_header(fields: list[str], layout: _Layout) -> bool:
    if layout.tags is None or folded(fields[layout.words]) not in WORD_COLUMNS:
        return False
    return bool(TAG_COLUMN.fullmatch(folded(fields[layout.tags])))


def _cells(rows: list[list[str]], layout: _Layout, wanted: frozenset[str]) -> dict[str, Any]:
    """Turn a sentence's lines into a row with `tokens`, `tags` and any numbered columns."""
    columns = [list(column) for column in zip(*rows, strict=True)]
    cells = {"tokens": columns[layout.words]}
    if layout.tags is not None:
        cells["tags"] = columns[layout.tags]
    for number, column in enumerate(columns, 1):
        if layout.width > 2 or f"column_{number}" in wanted:
            cells[f"column_{number}"] = column
        if str(number) in wanted:
            cells[str(number)] = column
    return cells
