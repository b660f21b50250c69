"""JSON Lines and JSON arrays, streamed."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from tunewell.data.labels.spans import NOT_ANNOTATED
from tunewell.data.rows import (
    MAX_COLUMNS,
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    TOO_WIDE,
    BadRow,
    Chunk,
    Empty,
    Number,
    Pointless,
    Record,
    folded,
)
from tunewell.data.sources.formats import SourceFile, nested
from tunewell.data.sources.formats.text import EMPTY_ROW, lines, open_text
from tunewell.errors import Refused, quoted

_DECODER = json.JSONDecoder(parse_float=Number, strict=False)
_WRAPPERS = ("data", "rows", "records", "items", "examples", "train", "dataset", "samples",
             "instances", "results")  # fmt: skip
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")
# spaCy's pairs of a text and its entities. NER Annotator writes null for a text that was skipped.
_ARRAY_OF_PAIRS = re.compile(r'\[\s*(null\s*,\s*)*+\[\s*"([^"\\]|\\.)*+"\s*,\s*\{')
_SPACE = re.compile(r"\s*")
_folded = functools.lru_cache(maxsize=4096)(folded)


def read(source_file: SourceFile) -> Iterator[Chunk]:
    """Reads JSON Lines or an array. The content decides, as both turn up under either ending."""
    if "is one value a line" not in source_file.learned:
        source_file.learned["is one value a line"] = _is_json_lines(source_file)
    read_records = _lines if source_file.learned["is one value a line"] else _values
    records = read_records(source_file)
    first = list(itertools.islice(records, 2))  # In MRQA's files the first line is a header.
    records = itertools.chain(first, records)
    if any(nested.needs_flattening(row, source_file.wanted) for _, _, row in first):
        return source_file.chunks("row", _flattened(records, source_file))
    return source_file.chunks("line", records)


def _flattened(records: Iterator[Record], source_file: SourceFile) -> Iterator[Record]:
    """Yield the rows that lie within nested records. They share lines, so they are numbered."""
    numbers = itertools.count(1)
    for _, _, outer in records:
        if isinstance(outer, BadRow):
            yield next(numbers), 0, outer
        elif outer.keys() != {"header"}:
            for row in nested.flatten(outer):
                number = next(numbers)
                try:
                    yield number, len(str(row)), _row(row, source_file)
                except BadRow as fault:
                    yield number, 0, fault


def _is_json_lines(source_file: SourceFile) -> bool:
    """Return whether a file has one row on each line, rather than an array or indented JSON."""
    with open_text(source_file) as stream:
        start = stream.read(2**16).lstrip()
        if re.match(r'\[\s*".*\}\s*\][ \t]*([\r\n]|$)', start):  # a pair of spaCy's on each line
            return True
        if start.startswith("[") or re.match(r"\{[ \t]*[\r\n]", start):
            return False
        if re.match(r".*\}[ \t]*[\r\n]\s*\{", start):  # a second object follows the first
            return True
        stream.seek(0)
        return _Cursor(stream, source_file.title).enter_wrapper() is None


def parse(text: str) -> Any:
    """Parses one JSON value. Raises `BadRow` if it is invalid or nested too deeply."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP, "Flatten it") from None
    except ValueError as error:
        cause = getattr(error, "msg", "a number is too long").removesuffix(" at")
        place = f" at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else ""
        raise BadRow(f"this is not valid JSON ({cause}{place})") from None
    _check_depth(value, text)
    return value


def _check_depth(value: Any, text: str) -> None:
    """Raise `BadRow` if a value, which was parsed from `text`, is nested too deeply."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, list)]
        nested += [list(item.values()) for item in level if isinstance(item, dict)]
        if not nested:
            return
        level = [item for items in nested for item in items]
    raise BadRow(TOO_DEEP, "Flatten it")


def _row(value: Any, source_file: SourceFile) -> dict[str, Any]:
    """Convert a parsed JSON value to a row with folded column names, or raise `BadRow`."""
    if isinstance(value, list) and list(map(type, value)) == [str, dict]:  # spaCy's training pairs
        if not value[0].strip() and not source_file.is_predicted:
            raise Pointless("the text is empty")  # NER Annotator makes one of each blank line
        value = {"text": value[0]} | value[1]
    if value is None and source_file.learned.get("wrapper") == "annotations":
        raise Empty(NOT_ANNOTATED) if source_file.is_predicted else Pointless(NOT_ANNOTATED)
    if not isinstance(value, dict):
        raise BadRow(f"the row is {quoted(value)}, not an object", 'Write {"column": value, ...}')
    if len(value) > MAX_COLUMNS:
        raise BadRow(TOO_WIDE, "Keep those in use")
    if source_file.is_predicted and all(map(_is_blank, value.values())):
        raise Empty(EMPTY_ROW.cause, EMPTY_ROW.fix)
    row = {_folded(name): cell for name, cell in value.items()}
    if source_file.every_column and not row.keys() <= source_file.spellings.keys():
        source_file.spellings |= {_folded(name): name for name in value}
    if len(row) < len(value):
        names = [_folded(name) for name in value]
        repeated = [name for name in source_file.wanted if names.count(name) > 1]
        if repeated:
            raise BadRow(f"two keys read as {quoted(repeated[0])}", "Rename one")
    return row


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _lines(source_file: SourceFile) -> Iterator[Record]:
    """Yield a record for each line of a JSON Lines file that is not blank."""
    with open_text(source_file) as stream:
        for number, line in enumerate(lines(stream, source_file), 1):
            line = line.lstrip("\ufeff").strip()  # Concatenated files keep their byte-order marks.
            if line:
                try:
                    yield number, len(line), _row(parse(line), source_file)
                except BadRow as fault:
                    yield number, 0, fault


def _values(source_file: SourceFile) -> Iterator[Record]:
    """Yield a record for each item of a JSON array, or for each of a series of objects."""
    with open_text(source_file) as stream:
        cursor = _Cursor(stream, source_file.title)
        wrapper = source_file.learned["wrapper"] = cursor.enter_wrapper()
        if wrapper:
            source_file.note(f"the rows are those under {wrapper!r}.")
        else:
            stream.seek(0)
            cursor = _Cursor(stream, source_file.title)
        in_array = bool(wrapper) or cursor.accept("[")
        closing = "]" if in_array else ""
        while cursor.peek() not in (closing, ""):
            line = cursor.line
            value, text = cursor.value()
            try:
                _check_depth(value, text)
                yield line, len(text), _row(value, source_file)
            except BadRow as fault:
                yield line, 0, fault
            if in_array and not cursor.accept(",") and cursor.peek() != "]":
                raise cursor.broken("a comma or the closing ] is missing")
        if in_array and not cursor.accept("]"):
            raise cursor.broken("the file ends before the closing ]")
        if wrapper:
            cursor.leave_wrapper()
        if cursor.peek():
            raise cursor.broken("more follows the array of rows")


class _Cursor:
    """An incremental JSON parser that holds only a window of the file in memory."""

    def __init__(self, stream: TextIO, title: str) -> None:
        self._stream = stream
        self._title = title
        self.text = ""
        self.at = 0  # in `text`
        self.line = 1  # in the file

    def _extend(self) -> bool:
        """Drops what was parsed and reads more. Returns False at the end of the file."""
        more = self._stream.read(max(2**20, len(self.text) - self.at))
        self.text = self.text[self.at :] + more
        self.at = 0
        return bool(more)

    def move(self, to: int) -> None:
        """Advance to a position in the window, and count the lines that are passed."""
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """Skips whitespace, and returns the next character, or "" at the end."""
        while True:
            space = _SPACE.match(self.text, self.at)
            self.move(space.end() if space else self.at)
            if self.at < len(self.text) or not self._extend():
                return self.text[self.at : self.at + 1]

    def accept(self, sign: str) -> bool:
        """Moves past the next character, if it is `sign`."""
        if self.peek() != sign:
            return False
        self.at += 1
        return True

    def value(self) -> tuple[Any, str]:
        """Parses the next value, reading on as far as it takes. Returns it with its text."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise Refused(f"{self._title}, line {self.line}: {TOO_DEEP}. Flatten it.") from None
            except ValueError as error:
                ahead = getattr(error, "pos", self.at) - self.at
                cause = getattr(error, "msg", "a number is too long")
                cut_off = "Unterminated" in cause or self.at + ahead > len(self.text) - 16
                if cut_off and len(self.text) - self.at > MAX_ROW_CHARACTERS:
                    raise Refused(
                        f"{self._title}, line {self.line}: {TOO_LARGE}. Split it."
                    ) from None
                if not (cut_off and self._extend()):
                    self.move(self.at + ahead)
                    raise self.broken(cause.removesuffix(" at")) from None
            else:
                text = self.text[self.at : end]
                self.move(end)
                return value, text

    def enter_wrapper(self) -> str | None:
        """Advance into the array of rows in an object such as {"version": 1, "data": [...]}.

        Return the array's key, or None if the text is not such an object.
        """
        with suppress(Refused):  # whatever is wrong is found again when the rows are read
            is_open = self.accept("{")
            while is_open and self.peek() == '"':
                key, _ = self.value()
                self.accept(":")
                self.peek()
                if len(self.text) - self.at < 1000:
                    self._extend()
                has_rows = key in _WRAPPERS and _ARRAY_OF_OBJECTS.match(self.text, self.at)
                may_have_pairs = key in (*_WRAPPERS, "annotations")
                if has_rows or (may_have_pairs and _ARRAY_OF_PAIRS.match(self.text, self.at)):
                    self.accept("[")
                    return str(key)
                self.value()
                is_open = self.accept(",")
        return None

    def leave_wrapper(self) -> None:
        """Skip the keys that follow the array of rows, and refuse a second array of rows."""
        while self.accept(",") and self.peek():
            key, _ = self.value()
            self.accept(":")
            self.peek()
            if _ARRAY_OF_OBJECTS.match(self.text, self.at):
                raise self.broken(f"more rows follow, under {quoted(key)}")
            self.value()
        self.accept("}")

    def broken(self, cause: str) -> Refused:
        """Build the error for invalid JSON at the current line."""
        return Refused(
            f"{self._title}, line {self.line}: this is not a valid JSON array of rows ({cause}). "
            "Correct it; no row after this place can be read."
        )
