"""Bytes to lines of text, and the plain text format: one example on each line."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO, cast

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.formats import SourceFile
from tunewell.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Chunk, Record, chunked, folded
from tunewell.errors import Refused

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLOCK = 2**20


@contextmanager
def open_text(source_file: SourceFile) -> Iterator[TextIO]:
    """The file as text, unpacked if it is gzip, with its line endings untouched."""
    size = max(1, source_file.path.stat().st_size)

    class Watched(io.FileIO):
        def readinto(self, buffer: "io.WriteableBuffer") -> int | None:  # type: ignore[name-defined]
            source_file.share_read = self.tell() / size
            return super().readinto(buffer)

    with io.BufferedReader(Watched(source_file.path), _BLOCK) as file:
        packed = file.peek(2)[:2] == b"\x1f\x8b"
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if packed else file
        if "encoding" not in source_file.learned:
            source_file.learned["encoding"] = _encoding(stream, source_file)
        encoding = source_file.learned["encoding"]
        stream.seek(0)
        try:
            yield io.TextIOWrapper(stream, encoding=encoding, newline="")
        except UnicodeError:
            stream.seek(0)
            lenient = io.TextIOWrapper(stream, encoding=encoding, errors="replace", newline="")
            line = next(
                (n for n, text in enumerate(lines(lenient, source_file), 1) if "\ufffd" in text), 1
            )
            raise Refused(
                f"{source_file.title}, line {line}: these bytes are not {encoding} text, "
                "as the file's start is. Save the file as UTF-8."
            ) from None


def _encoding(stream: IO[bytes], source_file: SourceFile) -> str:
    """A byte-order mark decides, else the first bytes beyond ASCII: UTF-8 or Windows-1252."""
    block = stream.read(_BLOCK)
    for mark, encoding in _MARKS:
        if block.startswith(mark):
            return encoding
    if b"\0" in block[:2]:
        return "utf-16-be" if block[0] == 0 else "utf-16-le"
    while block.isascii() and b"\n" in block:
        block = stream.read(_BLOCK)
    text = (block + stream.read(3)).decode("utf-8", errors="surrogateescape")[:_BLOCK]
    beyond = [character for character in set(text) if not character.isascii()]
    stray = sum(text.count(c) for c in beyond if "\udc80" <= c <= "\udcff")
    if stray and stray > sum(text.count(c) for c in beyond) - stray:
        source_file.note("not UTF-8, so read as Windows-1252.")
        return "cp1252"
    return "utf-8"


def lines(stream: TextIO, source_file: SourceFile) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise Refused(f"{source_file.title}, line {number}: {TOO_LARGE}. Split it.")
        yield line


def has_header(source_file: SourceFile) -> bool:
    """Whether the first line names two columns, with a tab between them."""
    with open_text(source_file) as stream:
        return len(KNOWN_NAMES & set(map(folded, stream.readline(1000).split("\t")))) > 1


def read(source_file: SourceFile) -> Iterator[Chunk]:
    def records() -> Iterator[Record]:
        with open_text(source_file) as stream:
            for number, line in enumerate(lines(stream, source_file), 1):
                if line.strip():
                    yield number, len(line), {"text": line.rstrip("\r\n")}

    return chunked(source_file.title, "line", records())
