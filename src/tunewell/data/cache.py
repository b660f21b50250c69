"""The token cache, which stores a split's tokenized examples as flat, memory-mapped arrays.

A cache's folder is named by a hash of the data and of the settings that it was tokenized with.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from tunewell.console import Bar
from tunewell.data.checks.remarks import Tally
from tunewell.data.encoding import Cells, EncodedChunk, concatenate, text_hash
from tunewell.data.labels.label_cells import LabelCell
from tunewell.data.media import kinds
from tunewell.data.media.base import MediaFile
from tunewell.data.media.references import digest_of_file
from tunewell.data.rows import BadRow, Chunk, Pointless, TooLong, as_text, folded
from tunewell.data.sources.stream import Rows
from tunewell.errors import Refused, plural
from tunewell.files import atomic_folder, cache_folder, read_json, write_json

FORMAT = 8  # raise it when the same rows and settings would give other tokens
# Each column is a file. Each of the task's fields has one more, with a value for each token.
COLUMNS = {
    # [examples]
    "lengths": np.int32,
    "num_targets": np.int32,
    "labels": np.int32,  # an index into `label_cells`
    "texts": np.uint64,  # a hash of the input, by which copies are found
    "groups": np.uint64,
    "lost_tokens": np.int32,
    "sources": np.int32,  # the index of the source in a mixture
    "files": np.int32,  # an index into `places`
    "numbers": np.int64,  # the line or row
    "rows": np.int64,  # counted over the whole split, since a row may give several examples
    # The examples' values end to end. RAGGED names the columns that say how many each has.
    "tokens": np.int32,
    "sizes": np.int32,  # the segments' lengths, if an example has several
    "hashes": np.uint64,  # a hash of each segment's text
    "references": np.uint8,  # a text in UTF-8
    "media": np.uint8,  # the files' paths, or the content of those that have no path
    "media_facts": np.int64,  # per file: its bytes in `media`, is it a path, digest, end
    "size_counts": np.int32,
    "hash_counts": np.int32,
    "reference_lengths": np.int32,
    "media_bytes": np.int64,
    "media_fact_counts": np.int32,
}
MEDIA_FACTS = 4
RAGGED = {
    "tokens": "lengths",
    "sizes": "size_counts",
    "hashes": "hash_counts",
    "references": "reference_lengths",
    "media": "media_bytes",
    "media_facts": "media_fact_counts",
}


@dataclass
class Recipe:
    """One source's rows, with the function and all the settings by which they are tokenized."""

    rows: Rows
    encode: Callable[[Chunk], EncodedChunk]
    columns: list[str]  # those that `encode` reads
    field_types: Mapping[str, type]
    key: dict[str, Any]  # everything on which `encode` depends
    label_column: str | None = None
    group_by: str | None = None
    skip_bad_rows: bool = False
    refuse_too_long: bool = False
    roles: dict[str, list[str]] = field(default_factory=dict)  # columns by role, to show a row
    every_column: bool = False

    def chunks(self) -> Iterator[Chunk]:
        """Yield the source's rows with the columns that encoding and grouping need."""
        wanted = [*self.columns, self.group_by] if self.group_by else self.columns
        return self.rows.chunks(wanted, every_column=self.every_column)


class Cache:
    """The encoded examples of one split. An example's position here is its stable id.

    The constructor raises `ValueError` if a cached file is damaged, or a file of media has changed.
    """

    def __init__(self, folder: Path, recipes: list[Recipe]) -> None:
        self.folder = folder
        self.recipes = recipes
        self.sources = [recipe.rows for recipe in recipes]
        self.originals: dict[int, Cells | None] = {}  # the rows that `originals.py` has looked up
        about = read_json(folder / "about.json")
        if _checksums(folder) != about["checksums"]:
            raise ValueError("the token cache is damaged")
        if _have_changed(about["media_files"]):
            raise ValueError("a file of media has changed")
        self.media_kind = kinds.of_roles(about["media_roles"])  # None if the examples are all text
        namings = [tuple(names) for names in about["class_names"]]
        self.label_cells = [LabelCell(text, namings[index]) for text, index in about["labels"]]
        self.tallies = [Tally.from_dict(tally) for tally in about["tallies"]]  # for each source
        self._places = about["places"]
        self.columns = {name: _map(folder, name, kind) for name, kind in COLUMNS.items()}
        self.fields = {
            name: _map(folder, f"field-{name}", np.dtype(kind).type)
            for name, kind in about["fields"].items()
        }
        self.starts = {
            name: np.concatenate([[0], np.cumsum(self.columns[counts], dtype=np.int64)])
            for name, counts in RAGGED.items()
            if len(self.columns[name])
        }

    def __len__(self) -> int:
        return len(self.columns["lengths"])

    def span(self, name: str, example: int) -> slice:
        """Return the slice of one of the `RAGGED` columns that holds an example's values."""
        starts = self.starts.get(name)
        return slice(0) if starts is None else slice(starts[example], starts[example + 1])

    def values(self, name: str, example: int) -> np.ndarray:
        """Return an example's values in one of the `RAGGED` columns."""
        return self.columns[name][self.span(name, example)]

    @property
    def has_media(self) -> bool:
        """Whether any example has a file of media."""
        return self.media_kind is not None

    def media(self, example: int) -> tuple[MediaFile, ...]:
        """Return an example's files of media. Embedded ones stay in the memory map."""
        if self.media_kind is None:
            return ()
        stored = self.values("media", example).data
        facts = self.values("media_facts", example).reshape(-1, MEDIA_FACTS)
        files = []
        for size, is_path, digest, end in facts.tolist():
            own = stored[:size]
            stored = stored[size:]
            source = os.fsdecode(bytes(own)) if is_path else own
            files.append(MediaFile(self.media_kind, source, digest, end))
        return tuple(files)

    @property
    def media_counts(self) -> np.ndarray:
        """The number of files of media that each example has, [examples]."""
        return self.columns["media_fact_counts"] // MEDIA_FACTS

    @property
    def media_digests(self) -> np.ndarray:
        """The hash of each file's content in the order of the examples, [files]."""
        return self.columns["media_facts"][2::MEDIA_FACTS]

    def media_fingerprint(self) -> str:
        """Hash the content of all files of media. Moving them doesn't change the result."""
        return xxhash.xxh3_128_hexdigest(self.media_digests.tobytes())

    def place(self, example: int) -> dict[str, Any]:
        """Return the file and the line or row that an example comes from."""
        source, file, unit = self._places[self.columns["files"][example]]
        title = self.sources[source].file_titles[file]
        return {"file": title, unit: int(self.columns["numbers"][example])}

    def skipped(self) -> Iterator[dict[str, Any]]:
        """Yield the file, the line or row, and the reason of each row that was left out."""
        with (self.folder / "skipped.jsonl").open(encoding="utf-8") as file:
            for line in map(json.loads, file):
                source, index = line["file"]
                yield line | {"file": self.sources[source].file_titles[index]}


def _have_changed(digests: dict[str, int]) -> bool:
    """Return whether the content of any file no longer has the digest given for its path."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(digest_of_file, digests)) != list(digests.values())


def _map(folder: Path, name: str, kind: type) -> np.ndarray:
    """Map one of the cache's columns into memory, read-only."""
    file = folder / f"{name}.bin"
    if file.stat().st_size == 0:  # an empty file can't be mapped
        return np.empty(0, kind)
    return np.asarray(np.memmap(file, kind, "r"))


def _checksums(folder: Path) -> dict[str, str]:
    """Hash each of the files in a cache's folder that hold its examples."""
    checksums = {}
    for path in [*folder.glob("*.bin"), folder / "skipped.jsonl"]:
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    return checksums


def open_or_fill(recipes: list[Recipe]) -> Cache:
    """Return a split's cache, and fill it first if it is missing or out of date.

    If several jobs ask at once, one fills it and the others wait.
    """
    parts = [
        [r.rows.fingerprint, r.key, r.group_by, r.skip_bad_rows, r.refuse_too_long] for r in recipes
    ]
    key = json.dumps([FORMAT, parts], sort_keys=True, default=repr)
    folder = cache_folder() / "tokens" / xxhash.xxh3_128_hexdigest(key.encode())
    unusable = (OSError, ValueError, KeyError, TypeError)  # absent, or damaged
    with suppress(*unusable):  # No lock is taken, so workers can verify it in parallel.
        return Cache(folder, recipes)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            with suppress(*unusable):
                return Cache(folder, recipes)
            with atomic_folder(folder) as temporary:
                _fill(temporary, recipes)
            return Cache(folder, recipes)
    except OSError as error:
        raise Refused(
            f"The token cache in {folder.parent} can't be written: {error.strerror}. "
            "Free some space, or point TUNEWELL_CACHE at another folder."
        ) from None


def _fill(folder: Path, recipes: list[Recipe]) -> None:
    """Encode all rows of the recipes, and write the cache's files into a folder."""
    with ExitStack() as stack:
        writer = _Writer(folder, recipes[0].field_types, stack)
        bar = stack.enter_context(Bar("Tokenizing", len(recipes)))
        for source, recipe in enumerate(recipes):
            rows = recipe.rows
            tally = Tally()
            files = {title: index for index, title in enumerate(rows.file_titles)}
            for chunk in recipe.chunks():
                writer.add(chunk, recipe, source, files[chunk.file])
                tally.add(chunk, files[chunk.file])
                bar.show(source + rows.share_read, plural(writer.rows, "row"))
            writer.tallies.append(tally)
    write_json(folder / "about.json", writer.about() | {"checksums": _checksums(folder)})


class _Writer:
    """Appends encoded chunks to a cache's files. The `stack` closes those files."""

    def __init__(self, folder: Path, field_types: Mapping[str, type], stack: ExitStack) -> None:
        self._field_types = field_types
        self._kinds = COLUMNS | {f"field-{name}": kind for name, kind in field_types.items()}
        self._files = {
            name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in self._kinds
        }
        self._skipped = stack.enter_context((folder / "skipped.jsonl").open("w", encoding="utf-8"))
        # The columns hold indices into these three tables.
        self._places: dict[tuple[int, int, str], int] = {}
        self._class_names: dict[tuple[str, ...], int] = {}
        self._labels: dict[tuple[str, int], int] = {}
        self._media_files: dict[str, int] = {}
        self._media_roles: set[str] = set()
        self.tallies: list[Tally] = []
        self.rows = 0

    def add(self, chunk: Chunk, recipe: Recipe, source: int, file: int) -> None:
        """Encode a chunk and append its examples. A bad row is recorded as skipped, or refused.

        `source` is the index of the recipe, and `file` that of the file within its source.
        """
        groups = _groups(chunk, recipe.group_by)
        encoded = recipe.encode(chunk)
        for position, fault in sorted(encoded.faults.items()):
            _require_skippable(fault, chunk.where(position), recipe)
            line = {"file": [source, file], chunk.unit: chunk.numbers[position]}
            self._skipped.write(json.dumps(line | {"reason": fault.cause}) + "\n")

        count = len(encoded.lengths)
        zeros = np.zeros(count)
        names = tuple(chunk.class_names.get(folded(recipe.label_column), ()))
        naming = _number(self._class_names, names)
        references = [text.encode() for text in encoded.references]
        columns = vars(encoded) | {
            "labels": [_number(self._labels, (text, naming)) for text in encoded.labels] or zeros,
            "groups": groups[encoded.positions],
            "sources": np.full(count, source),
            "files": np.full(count, _number(self._places, (source, file, chunk.unit))),
            "numbers": np.array(chunk.numbers)[encoded.positions],
            "rows": self.rows + encoded.positions,
            "sizes": concatenate(encoded.sizes, np.int32),
            "size_counts": list(map(len, encoded.sizes)) or zeros,
            "hashes": concatenate(encoded.hashes, np.uint64),
            "hash_counts": list(map(len, encoded.hashes)) or zeros,
            "references": np.frombuffer(b"".join(references), np.uint8),
            "reference_lengths": list(map(len, references)) or zeros,
        }
        columns |= {f"field-{name}": values for name, values in encoded.fields.items()}
        columns |= _media_columns(encoded)
        self._media_files |= chunk.media_files
        self._media_roles.update(files[0].kind.role for files in encoded.media if files)
        self.rows += len(chunk)
        for name, kind in self._kinds.items():
            self._files[name].write(np.ascontiguousarray(columns[name], dtype=kind).data)

    def about(self) -> dict[str, Any]:
        """Return what the cache keeps in about.json, beside its columns."""
        return {
            "labels": list(self._labels),
            "class_names": list(self._class_names),
            "places": list(self._places),
            "media_files": self._media_files,
            "media_roles": sorted(self._media_roles),
            "fields": {name: np.dtype(kind).name for name, kind in self._field_types.items()},
            "tallies": [tally.to_dict() for tally in self.tallies],
        }


def _media_columns(encoded: EncodedChunk) -> dict[str, Any]:
    """Lay out the files of a chunk's examples as the cache's four columns for media."""
    sizes = np.zeros(len(encoded.lengths), np.int64)
    counts = np.zeros(len(encoded.lengths), np.int64)
    stored = bytearray()
    facts = []
    for index, files in enumerate(encoded.media):
        for file in files:
            content = os.fsencode(file.source) if isinstance(file.source, str) else file.source
            stored += content
            facts += [len(content), isinstance(file.source, str), file.digest, file.end]
            sizes[index] += len(content)
            counts[index] += MEDIA_FACTS
    return {
        "media": np.frombuffer(stored, np.uint8),
        "media_facts": facts,
        "media_bytes": sizes,
        "media_fact_counts": counts,
    }


def _number(numbers: dict[Any, int], value: object) -> int:
    """Return the index of a value in a table, and give it the next one if it is new."""
    return numbers.setdefault(value, len(numbers))


def _groups(chunk: Chunk, column: str | None) -> np.ndarray:
    """Hash each row's cell in the column of `data.group_by`. Without a column, all hashes are 0."""
    groups = np.zeros(len(chunk), dtype=np.uint64)
    for position, cell in enumerate(chunk.cells(column) if column else ()):
        try:
            name = as_text(cell, "group").strip()
        except BadRow as fault:
            chunk.faults.setdefault(position, fault)
        else:  # a row without a group is a group of its own
            groups[position] = text_hash(name or f"\0{chunk.numbers[position]}")
    return groups


def _require_skippable(fault: BadRow, where: str, recipe: Recipe) -> None:
    """Raise `Refused` for a bad row, unless the job allows such rows to be skipped."""
    if isinstance(fault, TooLong):
        if recipe.refuse_too_long:
            raise Refused(
                f"{where}: {fault.cause}. Raise data.max_length, "
                "or set data.on_too_long to truncate or skip."
            )
    elif not recipe.skip_bad_rows and not isinstance(fault, Pointless):
        raise refusal(where, fault)


def refusal(where: str, fault: BadRow) -> Refused:
    """Build the user-facing error for a bad row. `where` names its file and its line."""
    return Refused(f"{where}: {fault.cause}. {fault.fix}, or set data.on_bad_row=skip.")
