"""`Media`, the base class for a kind of input that is not text, and one checked file of a kind.

A cell refers to a file by a path, a data URL or the file's bytes. Any of these may be wrapped in a
dict, as the `datasets` library and chat messages do. Such a cell's value is called a reference.
"""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tunewell.data.media import references
from tunewell.data.rows import BadRow, Chunk, folded, is_filled
from tunewell.errors import Failed, quoted

Source = str | bytes | memoryview  # a file's absolute path, or its content
Dimensions = tuple[int, ...]  # such as an image's width and height

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_PATH_COLUMN = re.compile(r"(file_?)?path|file(_?name)?")
_REFERENCES_TO_GUESS_FROM = 50


@dataclass(frozen=True)
class MediaFile:
    """A file that belongs to an example, such as its image. It has been checked."""

    kind: "Media"
    source: Source
    digest: int  # a hash of the file's content, which is its identity wherever it lies
    end: int = 0  # in a conversation, the position after the file's last token

    @property
    def title(self) -> str:
        """The name by which messages and reports call the file."""
        return self.kind.title_of(self.source if isinstance(self.source, str) else None)

    def read(self) -> bytes | memoryview:
        """Return the file's content, or raise `Failed` if it has changed since it was checked."""
        if not isinstance(self.source, str):
            return self.source
        with suppress(OSError):
            content = Path(self.source).read_bytes()
            if references.digest_of(content) == self.digest:
                return content
        raise Failed(
            f"The {self.kind.noun} {self.source} has changed or gone since it was checked."
        )


class Media(ABC):
    """A kind of input that is not text, as the data holds it. `kinds.KINDS` lists one of each.

    A subclass sets the attributes that have no default, and implements `inspect`. It imports its
    decoding library only inside methods, since every job loads every kind. The model's side of a
    kind is a `MediaProcessor`, in `models/media`.
    """

    role: str  # its key in `data.columns`
    noun: str  # for messages, such as "image"
    one: str  # likewise, "an image"
    plural: str  # likewise, "images". Runs store a count and a fingerprint under this word.
    endings: tuple[str, ...]  # its file extensions, in lower case
    mime_type: str  # the MIME type of its most common format, such as "image/jpeg"
    model_advice: str  # a sentence for somebody whose model can't take this kind
    signatures: tuple[bytes, ...] = ()  # the bytes with which its files begin
    column_words: tuple[str, ...] = ()  # beside the role, the words in its columns' usual names
    part_types: tuple[str, ...] = ()  # the `type` of a part of a message that holds such a file
    job_keys: tuple[str, ...] = ()  # the keys that are refused unless the model takes this kind
    saved_files: tuple[str, ...] = ()  # the files that it adds to a trained model's folder

    def __repr__(self) -> str:
        return self.plural

    # Checking and showing files

    @abstractmethod
    def inspect(self, source: Source, title: str) -> Dimensions:
        """Decode a file as a run will, and return its dimensions.

        Raises:
            BadRow: If the file can't be used. The message names the file by its `title`.
        """

    def check(self, reference: Any, chunk: Chunk) -> tuple[MediaFile, Dimensions]:
        """Find, hash and decode the file that a row of the chunk refers to, or raise `BadRow`."""
        source = self.locate(reference, chunk.folder)
        title = quoted(self.title_of(reference))
        if isinstance(source, str):
            # A missing file is recorded too, so that the cache is filled again when it appears.
            digest = chunk.media_files[source] = references.digest_of_file(source)
            if not digest:
                fix = "Correct the path, which starts from the data file's folder"
                raise BadRow(f"the {self.noun} {title} is missing, or can't be read", fix)
        else:
            digest = references.digest_of(source)
        return MediaFile(self, source, digest), self.inspect(source, title)

    def preview(self, file: MediaFile) -> str:
        """Return what a report's table shows of a file: a text, or a small JPEG as a data URL."""
        return file.title

    def title_of(self, reference: Any) -> str:
        """Return the name by which messages and reports call the file that a reference means."""
        written = self.content_of(reference)
        if isinstance(written, str) and not written.startswith("data:"):
            return written
        if isinstance(reference, dict) and reference.get("path"):
            return str(reference["path"])
        return f"(an embedded {self.noun})"

    # Following references

    def content_of(self, reference: Any) -> Any:
        """Take the path, data URL or bytes out of a reference's dicts, or return None."""
        keys = ("bytes", "base64", *self.part_types, "url", "path")
        while isinstance(reference, dict):
            key = next((key for key in keys if is_filled(reference.get(key))), None)
            reference = reference[key] if key else None
            if key in ("bytes", "base64") and isinstance(reference, str):  # JSON has no bytes.
                return reference if reference.startswith("data:") else f"data:;base64,{reference}"
        return reference

    def locate(self, reference: Any, folder: Path | None) -> Source:
        """Return the absolute path or the content of a reference's file, or raise `BadRow`.

        Args:
            reference: What a cell holds.
            folder: Where relative paths start. If it is None, no path is allowed.
        """
        written = self.content_of(reference)
        if isinstance(written, bytes):
            return written
        if not isinstance(written, str):
            cause = f"the {self.noun} is {quoted(reference)}"
            raise BadRow(cause, "Give a file's path, or its bytes")
        if written.startswith("data:"):
            try:
                return base64.b64decode(written.partition("base64,")[2])
            except ValueError:
                cause = f"the {self.noun}'s data URL is not in base64"
                raise BadRow(cause, "Encode it again") from None
        if folder is None:
            fix = f"Send it as data:{self.mime_type};base64,..."
            raise BadRow(f"the {self.noun} is not a data URL", fix)
        return self._resolve_path(written, folder)

    def _resolve_path(self, written: str, folder: Path) -> str:
        """Turn a path or a `file://` URL into an absolute path. Any other URL raises `BadRow`."""
        if folder.name.endswith(references.COPIES):
            copy = folder / references.copy_name(written)
            if copy.is_file():
                return str(copy)
        if written.startswith("file://"):
            written = unquote(written.removeprefix("file://").removeprefix("localhost"))
        elif _URL.match(written):
            cause = f"the {self.noun} {quoted(written)} is a URL, and tunewell fetches nothing"
            raise BadRow(cause, "Download it, and give its path")
        # Tables that were made on Windows have its slashes, and a cell may end in a stray space.
        spellings = [written, written.strip().replace("\\", "/")]
        with suppress(OSError, ValueError):
            written = next((each for each in spellings if (folder / each).exists()), written)
        return str(folder / written)

    def is_part(self, item: Any) -> bool:
        """Return whether an item of a message's content holds a file of this kind."""
        return isinstance(item, dict) and item.get("type") in self.part_types

    def parts_in(self, cell: Any) -> Iterator[dict[str, Any]]:
        """Yield the parts of a cell's messages that hold a file of this kind, at any depth."""
        if isinstance(cell, str) and cell.startswith(("[", "{")) and self.role in cell:
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        if self.is_part(cell):
            yield cell
        elif isinstance(cell, list | dict):
            for item in cell.values() if isinstance(cell, dict) else cell:
                yield from self.parts_in(item)

    def is_object(self, value: Any) -> bool:
        """Return whether a value from Python is a decoded file, such as an image of Pillow's."""
        return False

    def encode_object(self, value: Any) -> bytes:
        """Write a value for which `is_object` holds as a file, and return the file's content."""
        raise TypeError(f"{type(value).__name__} can't be written as {self.one}")

    # Recognising files and columns

    def has_ending(self, name: str) -> bool:
        """Return whether a file's name ends as those of this kind do."""
        return name.lower().endswith(self.endings)

    def is_data_url(self, text: str) -> bool:
        """Return whether a text is a data URL that names a MIME type of this kind."""
        return text.startswith("data:" + self.mime_type.partition("/")[0])

    def recognises(self, reference: Any) -> bool:
        """Return whether a value looks like a reference to such a file. No file is opened."""
        written = self.content_of(reference)
        if isinstance(written, bytes):
            return isinstance(reference, dict) or written.startswith(self.signatures)
        if not isinstance(written, str) or written.startswith(("http://", "https://")):
            return False
        is_embedded = self.is_data_url(written) or written.startswith("data:;")
        return is_embedded or self.has_ending(written.strip())

    @property
    def usual_columns(self) -> tuple[str, ...]:
        """The column names that mean this kind even where the first rows leave them empty."""
        return self.role, self.plural

    def is_usual_name(self, column: str) -> bool:
        """Return whether a column's name suggests such files, as `photo_path` and `file` do."""
        words = "|".join((self.role, *self.column_words))
        pattern = rf"(.*_)?({words})s?(_(path|file|name|bytes)s?|_?\d+)?"
        name = folded(column)
        return bool(re.fullmatch(pattern, name) or _PATH_COLUMN.fullmatch(name))

    def find_columns(self, sample: Chunk, names: Iterable[str]) -> list[str]:
        """Return those of the named columns that hold such files, judging by a file's first rows.

        A column with a usual name needs one cell that looks like a reference. In any other column
        all cells must look like one.
        """
        by_name = []
        by_content = []
        for name in names:
            values = references.listed_in(sample.cells(name))[:_REFERENCES_TO_GUESS_FROM]
            flags = list(map(self.recognises, values))
            may_fill_later = name in self.usual_columns and not values
            if self.is_usual_name(name) and (any(flags) or may_fill_later):
                by_name.append(name)
            elif flags and all(flags):
                by_content.append(name)
        usual = [name for name in by_name if name in self.usual_columns]
        return usual[:1] or by_name or by_content[:1]
