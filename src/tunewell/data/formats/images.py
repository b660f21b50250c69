"""Reads a folder of images, or a lone one, as rows. An image's subfolder is its label."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from tunewell.data.formats import SourceFile
from tunewell.data.images.references import ENDINGS
from tunewell.data.rows import Chunk, Record
from tunewell.errors import listed

_LITTER = re.compile(r"\..*|__MACOSX|@eaDir|thumbs\.db|desktop\.ini", re.IGNORECASE)
_ABOUT = re.compile(r"(readme|licen[cs]e|labels|classes)(\..*)?", re.IGNORECASE)


def files_in(folder: Path) -> list[str]:
    """Lists all but what systems and publishers leave in a folder, relative to it and sorted."""
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_litter(name)]
        inside = Path(parent).relative_to(folder)
        kept = (name for name in files if not is_litter(name))
        names += [str(inside / n) for n in kept if is_image(n) or not _ABOUT.fullmatch(n)]
    return sorted(names)


def is_litter(name: str) -> bool:
    """Whether a file or a folder is one that operating systems leave behind."""
    return _LITTER.fullmatch(name) is not None


def is_image(name: str) -> bool:
    return name.lower().endswith(ENDINGS)


def read(source_file: SourceFile) -> Iterator[Chunk]:
    path = source_file.path
    if "files" not in source_file.learned:
        source_file.learned["files"] = files_in(path) if path.is_dir() else [path.name]
    names = [name for name in source_file.learned["files"] if is_image(name)]
    others = [name for name in source_file.learned["files"] if not is_image(name)]
    if others:
        source_file.note(f"only images are read, and not {listed(others, 3)}.", doubtful=True)
    has_labels = any("/" in name for name in names)

    def records() -> Iterator[Record]:
        for number, name in enumerate(names, 1):
            label, is_inside, _ = name.partition("/")
            row = {"label": label if is_inside else ""} if has_labels else {}
            source_file.share_read = number / len(names)
            yield number, len(name), {"image": name} | row

    return source_file.chunks("row", records())
