"""Reads a folder of images, or a lone one, as rows. An image's subfolder is its label."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from tunewell.data.media.images.kind import IMAGES
from tunewell.data.rows import Chunk, Record
from tunewell.data.sources.formats import SourceFile
from tunewell.errors import listed

_LITTER = re.compile(r"\..*|__MACOSX|@eaDir|thumbs\.db|desktop\.ini", re.IGNORECASE)
_LEVEL_COLUMN = re.compile(r"folder_([1-9]\d*)")
_ABOUT = re.compile(r"(readme|licen[cs]e|labels|classes)(\..*)?", re.IGNORECASE)


def files_in(folder: Path) -> list[str]:
    """Lists all but what systems and publishers leave in a folder, relative to it and sorted."""
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_litter(name)]
        inside = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        kept = (name for name in files if not is_litter(name))
        names += [inside + n for n in kept if is_image(n) or not _ABOUT.fullmatch(n)]
    return sorted(names)


def is_litter(name: str) -> bool:
    """Whether a file or a folder is one that operating systems leave behind."""
    return _LITTER.fullmatch(name) is not None


def is_image(name: str) -> bool:
    return IMAGES.has_ending(name)


def level_column(level: int) -> str:
    """Returns the column that holds each image's folder at a level, counted from 1."""
    return f"folder_{level}"


def read(source_file: SourceFile) -> Iterator[Chunk]:
    path = source_file.path
    if "files" not in source_file.learned:
        source_file.learned["files"] = files_in(path) if path.is_dir() else [path.name]
    names = [name for name in source_file.learned["files"] if is_image(name)]
    others = [name for name in source_file.learned["files"] if not is_image(name)]
    if others:
        source_file.note(f"only images are read, and not {listed(others, 3)}.", doubtful=True)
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
            yield number, len(name), {"image": name} | row

    return source_file.chunks("row", records())
