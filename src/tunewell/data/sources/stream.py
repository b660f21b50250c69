"""A source's files as one stream of rows."""

import importlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tunewell.console import short_path
from tunewell.data.columns import Roles
from tunewell.data.media import kinds, references
from tunewell.data.media.base import Media
from tunewell.data.order import permutation
from tunewell.data.rows import Chunk, folded
from tunewell.data.sources.formats import (
    FormatReader,
    SourceFile,
    annotated,
    conll,
    media_files,
    text,
)
from tunewell.data.sources.listing import (
    DataFile,
    chosen_media,
    format_of,
    is_folder_of_documents,
    list_files,
    require_format,
)
from tunewell.errors import Refused, first_line
from tunewell.job.schema import Source


class Rows:
    """The rows of one source, read as often as needed and never held whole.

    Args:
        source: The job's `data.train` or the like.
        split: "train", "eval" or "test": the split to take, if the source has several.
        seed: Chooses the sample, if the source has a `limit`.
        trained: For rows to predict, the columns that the model was trained on. Empty rows are
            then kept, so that the results line up.

    Example:
        for chunk in Rows(job.data.train, "train").chunks(["text", "label"]):
            texts = chunk.cells("text")
    """

    def __init__(
        self, source: Source, split: str, seed: int = 0, trained: Iterable[str] | None = None
    ) -> None:
        self.source = source
        self._seed = seed
        self._trained = None if trained is None else frozenset(map(folded, trained))
        self.notes: dict[str, bool] = {}  # what the readers decided, and whether it is doubtful
        self._learned: dict[Path, dict[str, Any]] = {}
        self.share_read = 0.0
        # The roles of the columns, as far as they are known. They tell whether a table with a word
        # in each row is read as sentences.
        self.roles: Roles = {}
        self.files: list[DataFile] = []
        self._chooses_media = False
        for written in source.path:
            self.files += list_files(written, source, split)
            if chosen := chosen_media(written, source, split):
                self._learned[self.files[-1].path] = {"files": chosen}
                self._chooses_media = True
        self.file_titles = [source.title or file.title for file in self.files]
        self.title = source.title or ", ".join(map(short_path, source.path[:3]))
        self.stem = Path(source.path[0]).name.partition(".")[0].strip("*") or split
        for path, title in self.files:
            require_format(self._source_file(path, title, ()))
        self._reads_whole_files = source.each == "file" or (
            source.each is None and any(map(is_folder_of_documents, source.path))
        )

    @cached_property
    def media_kind(self) -> Media | None:
        """The kind of media that the source's files are, or None if any of them is a table."""
        if any(format_of(path) != "media_files" for path, _ in self.files):
            return None
        names = [name for path, _ in self.files for name in media_files.names_in(path)]
        return media_files.main_kind(names)

    def first_chunks(self, wanted: Iterable[str]) -> Iterator[Chunk]:
        """Yield each file's first chunk, with every column. Refuse a source that has no row."""
        empty = True
        for path, title in self.files:
            source_file = self._source_file(path, title, wanted)
            source_file.every_column = True
            for chunk in self._read(source_file):
                empty = False
                yield chunk
                break
        if empty:
            raise Refused(f"{self.title} has no rows. Check that it is the file you meant.")

    def column_names(self, wanted: Iterable[str]) -> dict[str, str]:
        """Map each column's normalised name to its name as the files spell it.

        JSON is read whole, as any row may bring a new column.
        """
        names: dict[str, str] = {}
        for path, title in self.files:
            source_file = self._source_file(path, title, wanted)
            source_file.every_column = True
            for chunk in self._read(source_file):
                names |= {name: chunk.spellings.get(name, name) for name in chunk.columns}
                if format_of(path) != "jsons":
                    break
        return names

    def present_among(self, names: set[str], wanted: Iterable[str]) -> set[str]:
        """Return the normalised column `names` that any file has. JSON is read whole."""
        present = {name for chunk in self.first_chunks(wanted) for name in chunk.columns}
        for path, title in self.files:
            if format_of(path) == "jsons":
                for chunk in self._read(self._source_file(path, title, names)):
                    present |= set(chunk.columns)
        return names & present

    def chunks(self, wanted: Iterable[str], *, every_column: bool = False) -> Iterator[Chunk]:
        """Yield the rows in order, with the `wanted` columns or with all of them."""
        if self.source.limit is None:
            yield from self._all(wanted, every_column)
            return
        count = sum(len(chunk) for chunk in self._all(wanted, every_column=False))
        chosen = np.zeros(count, dtype=bool)
        chosen[permutation(count, "limit", self._seed)[: self.source.limit]] = True
        done = 0
        for chunk in self._all(wanted, every_column):
            positions = np.flatnonzero(chosen[done : done + len(chunk)]).tolist()
            if positions:
                yield chunk.take(positions)
            done += len(chunk)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' content, and of the keys that select rows from it."""
        return self._hash()

    def has_changed(self) -> bool:
        """Return whether a file has changed since the fingerprint was taken."""
        return self._hash() != self.fingerprint

    def _hash(self) -> str:
        """Compute the fingerprint. Runs store it, so the way it is computed must not change."""
        sample = self.source.limit and (self.source.limit, self._seed)
        digest = xxhash.xxh3_128(repr((self.source.sheet, sample)).encode())
        if self._reads_whole_files:
            digest.update(b"each file")
        if self._chooses_media:
            digest.update(ascii(self.source.split).encode())
        for path, _ in self.files:
            if path.is_dir():  # The token cache fingerprints its files' content.
                digest.update(ascii(media_files.files_in(path)).encode())
                continue
            kind = kinds.of_file(path.name)
            if kind:
                digest.update(ascii(path.name).encode())
            format_name = kind.plural if kind else format_of(path)
            digest.update(f"{format_name} {path.stat().st_size}".encode())
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
        return digest.hexdigest()

    def _all(self, wanted: Iterable[str], every_column: bool) -> Iterator[Chunk]:
        """Yield the chunks of every file, whatever the source's `limit`."""
        for index, (path, title) in enumerate(self.files):
            source_file = self._source_file(path, title, wanted)
            source_file.every_column = every_column
            for chunk in self._read(source_file):
                self.share_read = (index + source_file.share_read) / len(self.files)
                yield chunk

    def _source_file(self, path: Path, title: str, wanted: Iterable[str]) -> SourceFile:
        names = frozenset(map(folded, wanted))
        title = self.source.title or title
        learned = self._learned.setdefault(path, {})
        return SourceFile(
            path,
            title,
            names,
            self.source.sheet,
            self.notes,
            learned,
            trained=self._trained,
            roles=self.roles,
        )

    def _read(self, source_file: SourceFile) -> Iterator[Chunk]:
        """Yield one file's chunks, and raise `Refused` if the file can't be read."""

        def read_again() -> Iterator[Chunk]:
            return self._read(replace(source_file, every_column=True, remarks=[]))

        try:
            for chunk in self._reader(source_file)(source_file):
                chunk.read_again = read_again
                chunk.folder = references.folder_for(source_file.path)
                if self.source.title:
                    chunk.unit, chunk.folder = "row", Path.cwd()
                yield chunk
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise Refused(
                f"{source_file.title} can't be read: {cause}. "
                "Check its permissions, or copy it again."
            ) from None

    def _reader(self, source_file: SourceFile) -> FormatReader:
        """Choose the function that reads a file, by its ending, its content and the job."""
        kind = format_of(source_file.path)
        may_be_conll = kind in ("text", "delimited") and conll.is_wanted(source_file)
        if may_be_conll and self.source.each is None and conll.recognises(source_file):
            return conll.read
        if kind == "text" and self._reads_whole_files:
            return text.read_whole
        if kind == "text" and (source_file.wanted - {"text"} or text.has_header(source_file)):
            kind = "delimited"  # Excel saves tab-separated tables as .txt
        read: FormatReader = importlib.import_module(f"tunewell.data.sources.formats.{kind}").read
        if kind in ("text", "media_files", "conll"):
            return read
        return partial(annotated.read, read, has_lines=kind in ("delimited", "xlsx"))
