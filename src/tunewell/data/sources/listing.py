"""Finds the files behind a source's paths, globs, folders and Hub ids."""

import glob
import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from tunewell.console import say, short_path, warn
from tunewell.data.media import folders, kinds, nesting
from tunewell.data.media.base import Media
from tunewell.data.rows import MAX_ROW_CHARACTERS
from tunewell.data.sources import hub
from tunewell.data.sources.formats import SourceFile, conll, media_files, text
from tunewell.data.sources.splits import choose_split, usual_split
from tunewell.errors import Refused, listed, nearest, quoted
from tunewell.files import read_json
from tunewell.job.schema import Job, Source

# For each file extension, the module of `formats` that reads it. It is imported on first use.
FORMATS = {
    ".csv": "delimited", ".tsv": "delimited", ".tab": "delimited", ".psv": "delimited",
    ".jsonl": "jsons", ".ndjson": "jsons", ".json": "jsons",
    ".parquet": "arrow", ".arrow": "arrow", ".feather": "arrow",
    ".xlsx": "xlsx", ".xlsm": "xlsx",
    ".txt": "text", ".text": "text", ".md": "text",
}  # fmt: skip
MEDIA_FILES_PER_NOTE = 100


class DataFile(NamedTuple):
    """A file or folder to read, with the name by which messages call it."""

    path: Path
    title: str  # what messages call it


def resolve_documents(job: Job) -> None:
    """Record in a new job that each file of a glob of plain text files is one document."""
    for source in job.data.all_sources():
        roles = (source.columns or job.data.columns).roles()
        if source.each or roles not in ({}, {"text": ["text"]}):
            continue
        if source is not job.data.corpus and all(map(_is_glob_of_documents, source.path)):
            source.each = "file"


def _is_glob_of_documents(pattern: str) -> bool:
    """Return whether a glob matches only text files that are neither tables nor CoNLL."""
    files = [] if Path(pattern).exists() else matching(pattern)
    if not files or not all(map(_is_text, files)):
        return False
    is_small = all(file.stat().st_size <= MAX_ROW_CHARACTERS for file in files)
    first = SourceFile(files[0], short_path(files[0]))
    return is_small and not text.has_header(first) and not conll.recognises(first)


def _is_text(path: Path) -> bool:
    return FORMATS.get(_ending(path)) == "text"


def is_folder_of_documents(written: str) -> bool:
    """Return whether a path is a folder that is neither a saved data set nor one of media."""
    path = Path(written)
    is_saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
    return path.is_absolute() and path.is_dir() and not is_saved and not media_kind_in(path)


def media_kind_in(folder: Path) -> Media | None:
    """Return the kind of media that a folder holds, or None if it is no folder of media.

    Media beside documents or tables only illustrate those, so such a folder doesn't count.
    """
    names = media_files.files_in(folder) if folder.is_dir() else []
    kind = media_files.main_kind(names)
    if kind is None:
        return None
    others = [Path(name) for name in names if not kind.has_ending(name)]
    tables = [file for file in others if _ending(file) in FORMATS and not folders.is_metadata(file)]
    # A few text files among very many others are notes on them, as in Tiny ImageNet.
    if len(names) > MEDIA_FILES_PER_NOTE * len(others):
        tables = [file for file in tables if _ending(file) != ".txt"]
    return None if tables else kind


def media_splits(folder: Path) -> dict[str, Path]:
    """Return the folders of "train", "eval" and "test", if a folder of media has splits."""
    if not media_kind_in(folder):
        return {}
    root = folders.unwrap(folder)
    return {split: root / name for split, name in folders.find_splits(root).items()}


def _media_folder(folder: Path, chosen: str | None, split: str) -> Path:
    """Return the folder that holds a split's classes, or the split's table of metadata."""
    root = folders.unwrap(folder)
    splits = folders.find_splits(root)
    if splits:
        chosen = chosen and chosen.partition("/")[0]
        available = folders.subfolders(root)
        if chosen not in available:
            chosen = splits.get(folders.split_named(chosen or split) or "", chosen)
        root /= choose_split(short_path(folder), available, chosen, split)
        root = folders.unwrap(root, is_split=True)
    elif chosen and folders.metadata_of(root):
        raise Refused(f"{short_path(folder)} has no splits. Remove the source's split key.")
    return folders.metadata_of(root) or root


def chosen_media(written: str, source: Source, split: str) -> list[str] | None:
    """List the files in the subfolders that a source's `split` names, as in `train/images`.

    The result is None if the key names no more than one of the splits at the top of the folder.
    """
    path = Path(written)
    if not source.split or not path.is_absolute():
        return None
    kind = media_kind_in(path)
    if kind is None:
        return None
    subfolders = source.split.split("/")[1 if media_splits(path) else 0 :]
    if not subfolders:
        return None
    names = _media_in(_media_folder(path, source.split, split))
    for subfolder in subfolders:
        names = nesting.within(names, subfolder)
        if not names:
            raise Refused(
                f"{short_path(path)} has no split {quoted(subfolder)}, nor {kind.plural} in "
                "folders of that name. Correct the source's split key, or remove it."
            )
    return names


def media_of(source: Source, split: str) -> list[str]:
    """List the files of media that a source reads from folders, each relative to its folder."""
    names = []
    for path in map(Path, source.path):
        if path.is_absolute() and media_kind_in(path):
            chosen = chosen_media(str(path), source, split)
            names += chosen or _media_in(_media_folder(path, source.split, split))
    return names


def _media_in(folder: Path) -> list[str]:
    """List the files of a folder's main kind of media, relative to the folder."""
    names = media_files.files_in(folder)
    kind = media_files.main_kind(names)
    return list(filter(kind.has_ending, names)) if kind else []


def _documents_in(folder: Path) -> list[Path]:
    """List the text files in a folder and its subfolders, or refuse a folder that has tables."""
    files = matching(f"{glob.escape(str(folder))}/**")
    others = [file for file in files if not _is_text(file)]
    tables = [file for file in others if _ending(file) in FORMATS]
    if tables or len(others) == len(files):
        contents = " or ".join(["documents", *(kind.plural for kind in kinds.KINDS)])
        fix = f"Name a file of rows, or a folder that holds {contents}."
        if tables:
            subfolders = "*/" * (len(tables[0].relative_to(folder).parts) - 1)
            pattern = f"{short_path(folder)}/{subfolders}*{''.join(_suffixes(tables[0]))}"
            fix = f"Name a file in it, or a glob such as {shlex.quote(pattern)}."
        raise Refused(
            f"{short_path(folder)} is a folder, but not one written by save_to_disk, nor one of "
            f"{contents} alone. {fix}"
        )
    if others:
        names = listed([file.name for file in others], 3)
        warn(f"{short_path(folder)}: only .txt and .md files are read, and not {names}.")
    return [file for file in files if _is_text(file)]


def other_splits(source: Source) -> dict[str, Source]:
    """Return the evaluation and test splits of a saved `DatasetDict` or a folder of media."""
    folder = Path(source.path[0])
    if len(source.path) > 1 or source.split or not folder.is_dir():
        return {}
    if (folder / "dataset_dict.json").is_file():
        available = _listed_in(folder / "dataset_dict.json", "splits")
        names = {split: usual_split(available, split) for split in ("eval", "test")}
    else:
        names = dict(_labelled_media_splits(folder))
    return {
        split: Source.model_validate({"path": source.path, "split": name})
        for split, name in names.items()
        if name and split != "train"
    }


def _labelled_media_splits(folder: Path) -> dict[str, str]:
    """Return the names of a folder's splits that have labels, and say which are left out."""
    splits = media_splits(folder)
    names = {
        split: path.name
        for split, path in splits.items()
        if split == "train" or folders.has_classes(folders.unwrap(path, is_split=True))
    }
    if "train" in splits:
        unused = [n for n in folders.subfolders(splits["train"].parent) if n not in names.values()]
        if unused:
            left_out = listed(unused, 3)
            say(f"{short_path(folder)}: only labelled splits are read, and not {left_out}.")
    return names


def _suffixes(path: Path) -> list[str]:
    """Return a file's ending as it is spelled, with any `.gz` after it."""
    return path.suffixes[-2:] if path.suffix.lower() == ".gz" else [path.suffix]


def _ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_of(path: Path) -> str:
    """Return the name of the `formats` module that reads a path; "conll" for unknown extensions."""
    if kinds.of_file(path.name) or path.is_dir():
        return "media_files"
    return FORMATS.get(_ending(path), "conll")


def require_format(source_file: SourceFile) -> None:
    """Refuse a file whose ending is unknown, unless its content is in CoNLL's format."""
    path = source_file.path
    if format_of(path) == "conll" and not conll.recognises(source_file):
        raise Refused(
            f"{short_path(path)}: the ending {quoted(_ending(path))} is not a known format, and "
            "the file doesn't hold a word and its tags on each line. "
            f"Use one of {', '.join(FORMATS)}; text formats may be gzipped."
        )


def list_files(written: str, source: Source, split: str) -> list[DataFile]:
    """List the files behind one path, glob, folder or Hub id."""
    path = Path(written)
    if not path.is_absolute():
        files = hub.download(written, source, split)
        return [DataFile(file, f"{written} ({file.name})") for file in files]
    asks_for_a_part = source.config or (source.split and not media_kind_in(path))
    if asks_for_a_part and not (path / "dataset_dict.json").is_file() and not media_splits(path):
        raise Refused(
            f"{short_path(path)} has no splits or configs; only Hub data sets and a saved "
            "DatasetDict do. Remove the key."
        )
    if is_folder_of_documents(written):
        files = _documents_in(path)
    elif media_kind_in(path):
        files = [_media_folder(path, source.split, split)]
    elif path.is_dir():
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
    """List the files that a glob matches, in natural order."""
    names = sorted(glob.glob(pattern, recursive=True), key=_natural)  # noqa: PTH207
    return [Path(name) for name in names if Path(name).is_file()]


def _natural(name: str) -> list[int | str]:
    """Return a sort key under which part-2 comes before part-10."""
    parts = re.split(r"([0-9]+)", name)  # every second one is a number
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _saved_dataset(folder: Path, chosen: str | None, split: str) -> list[Path]:
    """List the Arrow files of one split of a folder that `save_to_disk` wrote."""
    if (folder / "dataset_dict.json").is_file():
        available = _listed_in(folder / "dataset_dict.json", "splits")
        folder = folder / choose_split(short_path(folder), available, chosen, split)
    files = [
        folder / entry["filename"] for entry in _listed_in(folder / "state.json", "_data_files")
    ]
    for file in files:
        if not file.is_file():
            raise Refused(f"{short_path(file)} is missing from the saved data set. Copy it again.")
    return files


def _listed_in(file: Path, key: str) -> list:
    """Read a list from one of a saved data set's JSON files, or refuse a damaged one."""
    try:
        return list(read_json(file)[key])
    except (OSError, ValueError, KeyError, TypeError):
        raise Refused(f"{short_path(file)} is damaged. Run save_to_disk again.") from None
