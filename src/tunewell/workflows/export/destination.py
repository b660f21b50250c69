"""The folder that an export goes to. An earlier export's files are replaced, and no others."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tunewell.console import short_path
from tunewell.errors import Refused, listed
from tunewell.files import read_json, sync, write_json
from tunewell.runs import outputs

RECORD = "export.json"
EDITABLE_BYTES = 2**20  # Smaller files, such as a Modelfile, are checked for the user's edits.


def require_free(to: Path) -> None:
    """Refuse a destination that can't be written, or that holds more than an earlier export."""
    outputs.require_outside_runs(to, "--to")
    existing = next(path for path in to.parents if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise Refused(f"--to: {existing} is not a folder that can be written. Name another.")
    if edited := _edited_names(to):
        raise Refused(
            f"--to: {listed(sorted(edited))} in {short_path(to)} has changed since it was "
            "exported, and would be lost. Move it, or name another folder."
        )
    if to.is_file() or to == Path.cwd() or _names_in(to) - _exported_names(to):
        raise Refused(f"--to: {short_path(to)} is in use. Name a new or an empty folder.")


@contextmanager
def draft_of(to: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files move to `to` if the block ends without an error."""
    to.parent.mkdir(parents=True, exist_ok=True)
    draft = to.with_name(f".{to.name}.draft")
    with _locked(to):
        shutil.rmtree(draft, ignore_errors=True)  # left by an export that was killed
        draft.mkdir()
        try:
            yield draft
            _publish(draft, to)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _locked(to: Path) -> Iterator[None]:
    file = to.with_name(f".{to.name}.lock")
    try:
        held = FileLock(file).acquire(blocking=False)
    except Timeout:
        raise Refused(
            f"--to: another export is writing {short_path(to)}. Wait for it, or name another."
        ) from None
    with held:
        try:
            yield
        finally:
            file.unlink(missing_ok=True)


def _publish(draft: Path, to: Path) -> None:
    """Move a finished export from `draft` to `to`, replacing only an earlier export's files.

    An existing folder is filled file by file, since the user may have added files to it meanwhile.
    """
    new = _names_in(draft)
    small = [name for name in new - {RECORD} if (draft / name).stat().st_size < EDITABLE_BYTES]
    checksums = {name: outputs.checksum_of(draft / name) for name in sorted(small)}
    write_json(draft / RECORD, read_json(draft / RECORD) | {"checksums": checksums})
    for name in new:
        sync(draft / name)
    present = _names_in(to)
    earlier = (present & _exported_names(to)) - _edited_names(to)
    if taken := sorted(new & (present - earlier)):
        raise Refused(
            f"--to: {listed(taken)} appeared in {short_path(to)} during the export, and would be "
            "overwritten. Name a new or an empty folder."
        )
    if not to.exists():
        draft.rename(to)
        sync(to.parent)
        return
    for name in earlier - new:
        (to / name).unlink()
    for name in [*(new - {RECORD}), RECORD]:
        shutil.move(draft / name, to / name)
    sync(to)


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*")}


def _edited_names(folder: Path) -> set[str]:
    """Return the files of an earlier export that the user has changed."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        checksums = read_json(folder / RECORD)["checksums"]
        present = [name for name in _names_in(folder) if name in checksums]
        return {name for name in present if outputs.checksum_of(folder / name) != checksums[name]}
    return set()


def _exported_names(folder: Path) -> set[str]:
    """Return the names of the files that an earlier export wrote, according to its record."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return {RECORD, *read_json(folder / RECORD)["files"]}
    return set()
