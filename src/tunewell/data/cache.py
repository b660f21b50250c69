"""The token cache: a source's examples as flat, memory-mapped arrays, keyed by what made them."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from tunewell.console import Bar
from tunewell.data.encoding import EncodedChunk, text_hash
from tunewell.data.rows import BadRow, Chunk, Pointless, TooLong, as_text
from tunewell.data.sources import Rows
from tunewell.errors import Refused
from tunewell.files import atomic_folder, cache_folder, read_json, write_json

FORMAT = 3  # raise it when the same rows and settings would give other tokens
# Each is a file. Beside them lies one for each of the task's fields, with a value for each token.
COLUMNS = {
    "tokens": np.int32,
    # [examples]
    "lengths": np.int32,
    "num_targets": np.int32,
    "labels": np.int32,  # an index into `label_texts`
    "texts": np.uint64,  # a hash of the input, by which copies are found
    "groups": np.uint64,
    "cut": np.bool_,
    "files": np.int32,  # an index into `places`
    "numbers": np.int64,  # the line or row
    # [examples, segments], or empty where an example is a single segment
    "sizes": np.int32,
    "hashes": np.uint64,
}


class Cache:
    """An example's position here is its stable id."""

    def __init__(self, folder: Path, rows: Rows) -> None:
        self.folder = folder
        about = read_json(folder / "about.json")
        self.label_texts: list[str] = about["label_texts"]
        self.class_names: dict[str, list[str]] = about["class_names"]
        self._places = [(rows.file_titles[index], unit) for index, unit in about["places"]]
        self._titles = rows.file_titles
        self.columns = {name: _map(folder, name, kind, about) for name, kind in COLUMNS.items()}
        self.fields = {
            name: _map(folder, f"field-{name}", np.dtype(kind).type, about)
            for name, kind in about["fields"].items()
        }
        for name in ("sizes", "hashes"):
            segments = about["sizes"][name] // max(1, len(self))
            self.columns[name] = self.columns[name].reshape(len(self), segments)
        self.starts = np.concatenate([[0], np.cumsum(self.columns["lengths"], dtype=np.int64)])

    def __len__(self) -> int:
        return len(self.columns["lengths"])

    def place(self, example: int) -> dict[str, Any]:
        file, unit = self._places[self.columns["files"][example]]
        return {"file": file, unit: int(self.columns["numbers"][example])}

    def skipped(self) -> Iterator[dict[str, Any]]:
        with (self.folder / "skipped.jsonl").open(encoding="utf-8") as file:
            for line in map(json.loads, file):
                yield line | {"file": self._titles[line["file"]]}


def _map(folder: Path, name: str, kind: type, about: dict[str, Any]) -> np.ndarray:
    size = about["sizes"][name]
    if size == 0:  # an empty file can't be mapped
        return np.empty(0, kind)
    return np.asarray(np.memmap(folder / f"{name}.bin", kind, "r", shape=(size,)))


@dataclass
class Recipe:
    """How rows become examples."""

    encode: Callable[[Chunk], EncodedChunk]
    columns: list[str]  # those that `encode` reads
    field_types: Mapping[str, type]
    key: dict[str, Any]  # everything on which `encode` depends
    group_by: str | None = None
    skip_bad_rows: bool = False
    refuse_too_long: bool = False


def open_or_fill(rows: Rows, fingerprint: str, recipe: Recipe) -> Cache:
    """Returns a source's cache. Of several jobs that ask at once, one fills it and others wait."""
    choices = [recipe.group_by, recipe.skip_bad_rows, recipe.refuse_too_long]
    key = json.dumps([FORMAT, fingerprint, recipe.key, choices], sort_keys=True, default=repr)
    folder = cache_folder() / "tokens" / xxhash.xxh3_128_hexdigest(key.encode())
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            try:
                return Cache(folder, rows)
            except (OSError, ValueError, KeyError):  # absent, or damaged by a crash or a clean-up
                with atomic_folder(folder) as temporary:
                    _fill(temporary, rows, recipe)
                return Cache(folder, rows)
    except OSError as error:
        raise Refused(
            f"The token cache in {folder.parent} can't be written: {error.strerror}. "
            "Free some space, or point TUNEWELL_CACHE at another folder."
        ) from None


def _fill(folder: Path, rows: Rows, recipe: Recipe) -> None:
    label_ids: dict[str, int] = {}
    places: dict[tuple[int, str], int] = {}
    class_names: dict[str, list[str]] = {}
    kinds = COLUMNS | {f"field-{name}": kind for name, kind in recipe.field_types.items()}
    sizes = dict.fromkeys(kinds, 0)
    wanted = [*recipe.columns, recipe.group_by] if recipe.group_by else recipe.columns
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in kinds}
        skipped = stack.enter_context((folder / "skipped.jsonl").open("w", encoding="utf-8"))
        bar = stack.enter_context(Bar("Tokenizing", 1))
        for chunk in rows.chunks(wanted):
            groups = _groups(chunk, recipe.group_by)
            encoded = recipe.encode(chunk)
            file = rows.file_titles.index(chunk.file)
            for position, fault in sorted(encoded.faults.items()):
                _require_skippable(fault, chunk.where(position), recipe)
                place = {"file": file, chunk.unit: chunk.numbers[position]}
                skipped.write(json.dumps(place | {"reason": fault.cause}) + "\n")
            kept = np.delete(np.arange(len(chunk)), list(encoded.faults))
            labels = [label_ids.setdefault(label, len(label_ids)) for label in encoded.labels]
            columns = vars(encoded) | {
                "labels": labels or np.zeros(len(kept)),
                "groups": groups[kept],
                "files": np.full(len(kept), places.setdefault((file, chunk.unit), len(places))),
                "numbers": np.array(chunk.numbers)[kept],
            }
            columns |= {f"field-{name}": values for name, values in encoded.fields.items()}
            for name, kind in kinds.items():
                values: np.ndarray = np.ascontiguousarray(columns[name], dtype=kind).ravel()
                files[name].write(values.data)
                sizes[name] += len(values)
            class_names |= chunk.class_names
            bar.show(rows.share_read, f"{sizes['lengths']:,} rows")
    about = {
        "label_texts": list(label_ids),
        "class_names": class_names,
        "places": list(places),
        "fields": {name: np.dtype(kind).name for name, kind in recipe.field_types.items()},
        "sizes": sizes,
    }
    write_json(folder / "about.json", about)


def _groups(chunk: Chunk, column: str | None) -> np.ndarray:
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
    if isinstance(fault, TooLong):
        if recipe.refuse_too_long:
            raise Refused(
                f"{where}: {fault.cause}. Raise data.max_length, "
                "or set data.on_too_long to truncate or skip."
            )
    elif not recipe.skip_bad_rows and not isinstance(fault, Pointless):
        raise refusal(where, fault)


def refusal(where: str, fault: BadRow) -> Refused:
    return Refused(f"{where}: {fault.cause}. {fault.fix}, or set data.on_bad_row=skip.")
