"""Inspects a run's or a sweep's folder: whether it has links, and where its files have moved.

This module is in `job` and not in `runs`, because `models` also reads run folders and may not
import `runs`.
"""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tunewell.errors import Refused
from tunewell.files import atomic_write, read_json
from tunewell.job import text

RECORDS = ("status.json", "sweep.json")  # of a run, and of a sweep


def holds_records(folder: Path) -> bool:
    """Return whether a folder is a run's or a sweep's, by the content of its JSON record.

    An unrelated file that is also called status.json or sweep.json doesn't count.
    """
    for name in RECORDS:
        with suppress(OSError, ValueError, TypeError):
            if (folder / name).is_file() and "format" in read_json(folder / name):
                return True
    return False


def folder_around(path: Path) -> Path | None:
    """Return the run's or sweep's folder that is or contains `path`, or None if none does."""
    for spelling in (Path(os.path.normpath(path.absolute())), Path(os.path.realpath(path))):
        for folder in (spelling, *spelling.parents):
            if holds_records(folder):
                return folder
    return None


def require_no_links(folder: Path) -> None:
    """Raise `Refused` if a folder has a symlink or a device, which could lead to any file."""
    # W&B keeps links to its latest logs, in a folder of which tunewell reads nothing.
    link = next(_links_in(folder, skipped=folder / "wandb"), None)
    if link:
        raise Refused(
            f"{link} is a link or a special file, and tunewell follows none in a run's folder. "
            "Delete it, or put a copy of what it stands for in its place."
        )


def _links_in(folder: Path, skipped: Path) -> Iterator[Path]:
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):  # a run that trains removes old checkpoints
        return
    except PermissionError:
        if os.access(folder, os.X_OK):  # its files can be opened, but not listed
            raise Refused(f"{folder} can't be listed. Correct its permissions.") from None
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            if Path(entry.path) != skipped:
                yield from _links_in(Path(entry.path), skipped)
        elif not entry.is_file(follow_symlinks=False):
            yield Path(entry.path)


def separate_hard_links(run: Path) -> None:
    """Replaces each hard link among an idle run's own files by a copy.

    The log, the metrics and a teacher's outputs are written in place, which would also change
    the file under its other name.
    """
    for file in list(run.iterdir()):
        if file.is_file() and file.stat().st_nlink > 1:
            with atomic_write(file) as temporary:
                shutil.copyfile(file, temporary)


def original_output(run: Path) -> str | None:
    """Return the `output` folder in which a run was created, according to its job.yaml."""
    with suppress(OSError, Refused, KeyError, TypeError):
        file = run / "job.yaml"
        return os.path.normpath(run / text.parse(file.read_bytes(), str(file))["output"])
    return None


def moved(path: str, old_folder: str | None, new_folder: Path) -> str:
    """Returns where `path` is, if it has moved along with `old_folder` to `new_folder`.

    The path is returned as it is if nothing lies at the new place. It may be a glob.

    Example:
        moved("/old/train.csv", "/old/runs", Path("/new/runs")) == "/new/train.csv"
    """
    if old_folder is None or not Path(path).is_absolute():
        return path
    candidate = os.path.normpath(new_folder / os.path.relpath(path, old_folder))
    return candidate if exists(candidate) else path


def current_place(path: str, run: Path) -> str:
    """Return the present location of a path that a run has recorded.

    If the path no longer exists, look for it at the same place relative to the run's folder.
    """
    if exists(path):
        return path
    return moved(path, original_output(run), Path(os.path.normpath(run.absolute())).parent)


def exists(path: str) -> bool:
    """Return whether a path exists or, as a glob, matches anything."""
    return os.path.lexists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH207
