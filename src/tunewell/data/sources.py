"""A source of the job becomes a list of files, and those a stream of rows."""

import glob
import importlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tunewell.console import short_path
from tunewell.data import hub
from tunewell.data.formats import Reader, SourceFile, text
from tunewell.data.order import permutation
from tunewell.data.rows import Chunk, folded
from tunewell.data.splits import choose_split, usual_split
from tunewell.errors import Refused, first_line, nearest, quoted
from tunewell.files import read_json
from tunewell.job.schema import Source

# Ending: the module of `formats` that reads it, imported on first use.
FORMATS = {
    ".csv": "delimited", ".tsv": "delimited", ".tab": "delimited", ".psv": "delimited",
    ".jsonl": "jsons", ".ndjson": "jsons", ".json": "jsons",
    ".parquet": "arrow", ".arrow": "arrow", ".feather": "arrow",
    ".xlsx": "xlsx", ".xlsm": "xlsx",
    ".txt": "text", ".text": "text", ".md": "text",
}  # fmt: skip


class DataFile(NamedTuple):
    path: Path
    title: str  # what messages call it


class Rows:
    """The rows of one source, read as often as needed and never held whole.

    Args:
        source: The job's `data.train` or the like.
        split: "train", "eval" or "test": the split to take, if the source has several.
        seed: Chooses the sample, if the source has a `limit`.

    Example:
        for chunk in Rows(job.data.train, "train").chunks(["text", "label"]):
            texts = chunk.cells("text")
    """

    def __init__(self, source: Source, split: str, seed: int = 0) -> None:
        self.source = source
        self._seed = seed
        self.notes: dict[str, None] = {}  # what the readers decided: an ordered set
        self._learned: dict[Path, dict[str, Any]] = {}
        self.share_read = 0.0
        self.files = [file for path in source.path for file in _files(path, source, split)]
        self.file_titles = [source.title or file.title for file in self.files]
        self.title = source.title or ", ".join(map(short_path, source.path[:3]))
        for file in self.files:
            _format(file.path)  # refuses an unknown ending now

    def first_chunks(self, wanted: Iterable[str]) -> Iterator[Chunk]:
        """Yields each file's first chunk, with every column. Refuses if no file has a row."""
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

    def column_names(self, wanted: Iterable[str]) -> set[str]:
        """Returns the columns of all files. JSON is read whole, as any row may bring a new one."""
        names = {name for chunk in self.first_chunks(wanted) for name in chunk.columns}
        for path, title in self.files:
            if _format(path) == "jsons":
                for chunk in self._read(self._source_file(path, title, wanted)):
                    names |= set(chunk.columns)
        return names

    def chunks(self, wanted: Iterable[str]) -> Iterator[Chunk]:
        """Yields the rows in order, with at least the `wanted` columns."""
        if self.source.limit is None:
            yield from self._all(wanted)
            return
        count = sum(len(chunk) for chunk in self._all(wanted))
        chosen = np.zeros(count, dtype=bool)
        chosen[permutation(count, "limit", self._seed)[: self.source.limit]] = True
        done = 0
        for chunk in self._all(wanted):
            positions = np.flatnonzero(chosen[done : done + len(chunk)]).tolist()
            if positions:
                yield chunk.take(positions)
            done += len(chunk)

    def fingerprint(self) -> str:
        """Hashes the files' content, and the keys that select rows from it."""
        sample = self.source.limit and (self.source.limit, self._seed)
        digest = xxhash.xxh3_128(repr((self.source.sheet, sample)).encode())
        for path, _ in self.files:
            digest.update(f"{_format(path)} {path.stat().st_size}".encode())
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
        return digest.hexdigest()

    def _all(self, wanted: Iterable[str]) -> Iterator[Chunk]:
        for index, (path, title) in enumerate(self.files):
            source_file = self._source_file(path, title, wanted)
            for chunk in self._read(source_file):
                self.share_read = (index + source_file.share_read) / len(self.files)
                yield chunk

    def _source_file(self, path: Path, title: str, wanted: Iterable[str]) -> SourceFile:
        names = frozenset(map(folded, wanted))
        title = self.source.title or title
        learned = self._learned.setdefault(path, {})
        return SourceFile(path, title, names, self.source.sheet, self.notes, learned)

    def _read(self, source_file: SourceFile) -> Iterator[Chunk]:
        kind = _format(source_file.path)
        try:
            if kind == "text" and (source_file.wanted - {"text"} or text.has_header(source_file)):
                kind = "delimited"  # Excel saves tab-separated tables as .txt
            read: Reader = importlib.import_module(f"tunewell.data.formats.{kind}").read
            for chunk in read(source_file):
                if self.source.title:
                    chunk.unit = "row"
                yield chunk
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise Refused(
                f"{source_file.title} can't be read: {cause}. "
                "Check its permissions, or copy it again."
            ) from None


def other_splits(source: Source) -> dict[str, Source]:
    """The evaluation and test splits that a saved `DatasetDict` brings along."""
    folder = Path(source.path[0])
    if len(source.path) > 1 or source.split or not (folder / "dataset_dict.json").is_file():
        return {}
    available = _listed_in(folder / "dataset_dict.json", "splits")
    sources = {}
    for split in ("eval", "test"):
        name = usual_split(available, split)
        if name:
            sources[split] = Source.model_validate({"path": source.path, "split": name})
    return sources


def _format(path: Path) -> str:
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    if ending not in FORMATS:
        raise Refused(
            f"{short_path(path)}: the ending {quoted(ending)} is not a known format. "
            f"Use one of {', '.join(FORMATS)}; text formats may be gzipped."
        )
    return FORMATS[ending]


def _files(written: str, source: Source, split: str) -> list[DataFile]:
    """Lists the files behind one path, glob, folder or Hub id."""
    path = Path(written)
    if not path.is_absolute():
        files = hub.download(written, source, split)
        return [DataFile(file, f"{written} ({file.name})") for file in files]
    if not (path / "dataset_dict.json").is_file() and (source.split or source.config):
        raise Refused(
            f"{short_path(path)} has no splits or configs; only Hub data sets and a saved "
            "DatasetDict do. Remove the key."
        )
    if path.is_dir():
        files = _saved_dataset(path, source.split, split)
    elif path.exists():
        if not path.is_file() or not os.access(path, os.R_OK):
            raise Refused(
                f"{short_path(path)} is not a file that can be read. Check its permissions."
            )
        files = [path]
    else:
        files = matching(written)
    if not files:
        beside = [other.name for other in path.parent.glob("*")]
        raise Refused(
            f"There is no file {short_path(path)}.{nearest(path.name, beside)} Check the path: "
            "in a job file it starts from that file's folder, elsewhere from the working folder."
        )
    return [DataFile(file, short_path(file)) for file in files]


def matching(pattern: str) -> list[Path]:
    """Lists the files that a glob matches, in natural order."""
    names = sorted(glob.glob(pattern, recursive=True), key=_natural)  # noqa: PTH207
    return [Path(name) for name in names if Path(name).is_file()]


def _natural(name: str) -> list[int | str]:
    """Sorts part-2 before part-10."""
    parts = re.split(r"([0-9]+)", name)  # every second one is a number
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _saved_dataset(folder: Path, chosen: str | None, split: str) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        available = _listed_in(folder / "dataset_dict.json", "splits")
        folder = folder / choose_split(short_path(folder), available, chosen, split)
    if not (folder / "state.json").is_file():
        raise Refused(
            f"{short_path(folder)} is a folder, but not one written by save_to_disk. "
            f"Name a file in it, or a glob such as '{short_path(folder)}/*.csv'."
        )
    files = [
        folder / entry["filename"] for entry in _listed_in(folder / "state.json", "_data_files")
    ]
    for file in files:
        if not file.is_file():
            raise Refused(f"{short_path(file)} is missing from the saved data set. Copy it again.")
    return files


def _listed_in(file: Path, key: str) -> list:
    try:
        return list(read_json(file)[key])
    except (ValueError, KeyError, TypeError):
        raise Refused(f"{short_path(file)} is damaged. Run save_to_disk again.") from None
