"""Decodes files into lines, and reads plain text with one example on each line or in each file."""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TextIO, cast

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Chunk, Empty, Record, folded
from tunewell.data.sources.formats import SourceFile, word_rows
from tunewell.errors import Refused, quoted

# Without this short list, chardet would take a short Western file for Turkish or Cyrillic.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
MIN_LETTERS = 4  # With fewer distinct non-ASCII letters, chardet's guess is chance.
MIN_CONFIDENCE = 0.2  # chardet reaches this for other scripts, but not for other Latin alphabets.
_BLOCK = 2**20
EMPTY_ROW = Empty("the row is empty", "Fill it in")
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
        _check_is_western(sample, source_file)
    return encoding


def _check_is_western(sample: bytes, source_file: SourceFile) -> None:
    """Check that Windows-1252 is a plausible encoding: note the choice, or refuse the file.

    Almost any bytes decode as Windows-1252, so chardet is asked again with all its encodings
    allowed.
    """
    import chardet

    words = b" ".join(word for word in sample.split() if not word.isascii())
    guess = chardet.detect(words, compat_names=False)
    western = words.decode("cp1252", errors="replace")
    is_telling = len({byte for byte in words if byte > 127}) >= MIN_LETTERS
    if not is_telling or words.decode(guess["encoding"] or "cp1252", errors="replace") == western:
        source_file.note("not UTF-8, so read as Windows-1252.")
    elif guess["confidence"] >= MIN_CONFIDENCE:
        raise Refused(
            f"{source_file.title} is neither UTF-8 nor Windows-1252; it looks like "
            f'{guess["encoding"]}. Save it as UTF-8: in Excel, as "CSV UTF-8" or as xlsx.'
        )
    else:
        source_file.note(
            f"not UTF-8, so read as Windows-1252, which gives {quoted(western)}. It may be "
            f"{guess['encoding']}: if those letters are wrong, save it as UTF-8.",
            doubtful=True,
        )


def _sample(stream: IO[bytes]) -> bytes:
    """Returns the first block that is not plain ASCII, since a file may be too large to hold."""
    while block := stream.read(_BLOCK):
        if not block.isascii():
            return block + stream.read(4)  # so that the block's last character is whole
    stream.seek(0)
    return stream.read(_BLOCK)


def _is_damaged_utf8(sample: bytes) -> bool:
    """Return whether a sample is UTF-8 with a few stray bytes, which Windows-1252 would garble."""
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
    return len(names & KNOWN_NAMES) > 1 or word_rows.is_header(names)


def read(source_file: SourceFile) -> Iterator[Chunk]:
    """Reads each line that isn't blank as a row with the column `text`."""
    return source_file.chunks("line", _records(source_file))


def _records(source_file: SourceFile) -> Iterator[Record]:
    """Yield a record for each line with text. At inference, blank lines before it count too."""
    last = 0
    with open_text(source_file) as stream:
        for number, line in enumerate(lines(stream, source_file), 1):
            if not line.strip():
                continue
            if source_file.is_predicted:
                yield from ((blank, 0, EMPTY_ROW) for blank in range(last + 1, number))
            yield number, len(line), {"text": line.rstrip("\r\n")}
            last = number


def read_whole(source_file: SourceFile) -> Iterator[Chunk]:
    """Reads the file as one row with the column `text`. A row to predict also has `file`."""
    with open_text(source_file) as stream:
        text = stream.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        raise Refused(
            f"{source_file.title}: as one document, {TOO_LARGE}. "
            "Divide it, or set the source's key each to line."
        )
    row = {"text": text.replace("\r\n", "\n").strip("\n")}
    if source_file.is_predicted:
        row = {"file": source_file.title} | row
    elif not text.strip():
        source_file.note("it is empty.")
        return iter(())
    return source_file.chunks("line", [(1, len(text), row)])
