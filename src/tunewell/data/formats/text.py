"""Bytes to lines of text, and the plain text format: one example on each line."""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TextIO, cast

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.formats import SourceFile
from tunewell.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Chunk, Record, chunked, folded
from tunewell.errors import Refused

# Among all that chardet knows, it would take a short Western file for Turkish or Cyrillic.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_BLOCK = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_text(source_file: SourceFile) -> Iterator[TextIO]:
    """Opens the file as text, unpacked if it is gzip, with its line endings untouched."""
    with io.BufferedReader(_TrackedFile(source_file), _BLOCK) as file:
        stream: IO[bytes] = file
        if file.peek(2).startswith(_GZIP_MAGIC):
            stream = cast(IO[bytes], gzip.GzipFile(fileobj=file))
        if "encoding" not in source_file.learned:
            source_file.learned["encoding"] = _encoding(stream, source_file)
        encoding = source_file.learned["encoding"]
        stream.seek(0)
        try:
            yield io.TextIOWrapper(stream, encoding=encoding, newline="")
        except UnicodeError:
            raise _not_text(stream, encoding, source_file) from None


class _TrackedFile(io.FileIO):
    """A file that records how much of it has been read, for the progress bar."""

    def __init__(self, source_file: SourceFile) -> None:
        super().__init__(source_file.path)
        self._source_file = source_file
        self._size = max(1, source_file.path.stat().st_size)

    def readinto(self, buffer: Any) -> int | None:
        self._source_file.share_read = self.tell() / self._size
        return super().readinto(buffer)


def _encoding(stream: IO[bytes], source_file: SourceFile) -> str:
    """Asks chardet for the file's encoding."""
    import chardet  # here, so that commands that read no text file don't wait for it

    sample = _sample(stream)
    guess = chardet.detect(
        sample, max_bytes=_BLOCK + 4, include_encodings=ENCODINGS, compat_names=False
    )
    encoding = guess["encoding"] or "utf-8"  # it names none for what looks like a binary file
    if encoding == "cp1252" and not sample.isascii():  # ASCII may quote an HTML page's charset
        if _is_damaged_utf8(sample):
            raise _not_text(stream, "utf-8", source_file)
        source_file.note("not UTF-8, so read as Windows-1252.")
    return encoding


def _sample(stream: IO[bytes]) -> bytes:
    """Returns the first block that is not plain ASCII, since a file may be too large to hold."""
    while block := stream.read(_BLOCK):
        if not block.isascii():
            return block + stream.read(4)  # so that the block's last character is whole
    stream.seek(0)
    return stream.read(_BLOCK)


def _is_damaged_utf8(sample: bytes) -> bool:
    """Whether it is UTF-8 with a few stray bytes. Windows-1252 would garble all its accents."""
    valid = sample.decode("utf-8", errors="ignore")
    stray_bytes = len(sample) - len(valid.encode())
    accents = len(valid) - len(valid.encode("ascii", errors="ignore"))
    return 0 < stray_bytes <= accents


def _not_text(stream: IO[bytes], encoding: str, source_file: SourceFile) -> Refused:
    """Builds the refusal that names the first line which can't be decoded."""
    stream.seek(0)
    lenient = io.TextIOWrapper(stream, encoding=encoding, errors="replace", newline="")
    numbered = enumerate(lines(lenient, source_file), 1)
    number = next((number for number, line in numbered if "\ufffd" in line), 1)
    return Refused(
        f"{source_file.title}, line {number}: these bytes are not {encoding} text, "
        "as the file's start is. Save the file as UTF-8."
    )


def lines(stream: TextIO, source_file: SourceFile) -> Iterator[str]:
    """Yields the lines, and refuses one that is too long before it fills the memory."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise Refused(f"{source_file.title}, line {number}: {TOO_LARGE}. Split it.")
        yield line


def has_header(source_file: SourceFile) -> bool:
    """Whether the first line names two columns, with a tab between them."""
    with open_text(source_file) as stream:
        names = {folded(cell) for cell in stream.readline(1000).split("\t")}
    return len(names & KNOWN_NAMES) > 1


def read(source_file: SourceFile) -> Iterator[Chunk]:
    """Reads each line that isn't blank as a row with the column `text`."""
    return chunked(source_file.title, "line", _records(source_file))


def _records(source_file: SourceFile) -> Iterator[Record]:
    with open_text(source_file) as stream:
        for number, line in enumerate(lines(stream, source_file), 1):
            if line.strip():
                yield number, len(line), {"text": line.rstrip("\r\n")}
