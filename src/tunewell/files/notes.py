"""Small notes in the user's cache, about things that a file can't be believed to say of itself.

Whoever sends a folder chooses all that it holds. So the facts that the user has started a run, or
that tunewell has written a file, are kept here instead.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from tunewell.files import cache_folder


def names_of(path: Path) -> list[str]:
    """Return the two keys under which notes identify a file or folder. A copy has neither.

    The inode number outlasts a rename. The path serves on file systems whose numbers change.
    """
    return [f"path {path.resolve()}", f"inode {path.stat().st_ino}"]


def add(*subject: object, text: str = "") -> bool:
    """Store a note in the user's cache under the key `subject`, and return whether that worked."""
    file = _file(subject)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    except OSError:
        return False
    return True


def read(*subject: object) -> str | None:
    """Return the text of the note about `subject`, or None if there is no such note."""
    with suppress(OSError):
        return _file(subject).read_text(encoding="utf-8")
    return None


def remove(*subject: object) -> None:
    """Delete the note that is stored under the key `subject`, if there is one."""
    with suppress(OSError):
        _file(subject).unlink()


def _file(subject: tuple[object, ...]) -> Path:
    # Several users may share one cache.
    content = json.dumps([os.getuid(), *subject])
    return cache_folder() / "notes" / hashlib.sha256(content.encode()).hexdigest()
