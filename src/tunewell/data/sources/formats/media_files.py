"""Reads a folder of media, or one such file, as rows. A file's subfolder is its label."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tunewell.data.media import kinds
from tunewell.data.media.base import Media
from tunewell.data.rows import Chunk, Record
from tunewell.data.sources.formats import SourceFile
from tunewell.errors import listed

_LITTER = re.compile(r"\..*|__MACOSX|@eaDir|thumbs\.db|desktop\.ini", re.IGNORECASE)
_LEVEL_COLUMN = re.compile(r"folder_([1-9]\d*)")
_ABOUT = re.compile(r"(readme|licen[cs]e|labels|classes)(\..*)?", re.IGNORECASE)


def files_in(folder: Path) -> list[str]:
    """List a folder's files by their sorted relative paths, without hidden files and READMEs."""
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_litter(name)]
        inside = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        kept = (name for name in files if not is_litter(name))
        names += [inside + n for n in kept if not _ABOUT.fullmatch(n) or kinds.of_file(n)]
    return sorted(names)


def is_litter(name: str) -> bool:
    """Return whether a file or a folder is one that operating systems leave behind."""
    return _LITTER.fullmatch(name) is not None


def main_kind(names: list[str]) -> Media | None:
    """Return the kind of media that most of the named files are, or None if none is any."""
    counts = Counter({kind: sum(map(kind.has_ending, names)) for kind in kinds.KINDS})
    ((kind, count),) = counts.most_common(1)
    return kind if count else None


def names_in(path: Path) -> list[str]:
    """List the files that `read` chooses among: those of a folder, or the one file itself."""
    return files_in(path) if path.is_dir() else [path.name]


def level_column(level: int) -> str:
    """Return the name of the column that holds each file's folder at a level, counted from 1."""
    return f"folder_{level}"


def read(source_file: SourceFile) -> Iterator[Chunk]:
    """Yield a row for each file, with its path and the names of the folders that it lies in."""
    if "files" not in source_file.learned:
        source_file.learned["files"] = names_in(source_file.path)
    every_name = source_file.learned["files"]
    kind = main_kind(every_name)
    if kind is None:
        return iter(())
    names = [name for name in every_name if kind.has_ending(name)]
    others = [name for name in every_name if not kind.has_ending(name)]
    if others:
        remark = f"only {kind.plural} are read, and not {listed(others, 3)}."
        source_file.note(remark, doubtful=True)
    depth = max((name.count("/") for name in names), default=0)
    # The columns of the levels exist only on request, so that no guess has to choose among them.
    asked = sorted(source_file.wanted | (source_file.trained or frozenset()))
    levels = {match[0]: int(match[1]) for match in map(_LEVEL_COLUMN.fullmatch, asked) if match}
    if "label" in asked or not levels:
        levels["label"] = 1

    def records() -> Iterator[Record]:
        for number, name in enumerate(names, 1):
            parents = dict(enumerate(name.split("/")[:-1], 1))
            row = {
                column: parents.get(min(level, depth), "")
                for column, level in levels.items()
                if depth
            }
            source_file.share_read = number / len(names)
            yield number, len(name), {kind.role: name} | row

    return source_file.chunks("row", records())
