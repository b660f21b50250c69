"""Guards the files that commands write, so that only an earlier output is ever overwritten."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from tunewell.console import short_path
from tunewell.data.sources.listing import matching
from tunewell.errors import Refused
from tunewell.files import atomic_write, notes
from tunewell.job import stored
from tunewell.job.schema import SOURCES, Job

# What a run's folder holds or will hold, by the name up to its first dot. Any JSON file is a
# record too. A user may add other files beside these.
RUN_CONTENTS = (
    "model", "checkpoints", "code", "inputs", "tensorboard", "wandb", "job", "log", "report",
    "metrics", "errors", "skipped", "teacher", "slurm", "best", "", *SOURCES,
)  # fmt: skip


def require_outside_runs(path: Path, option: str) -> None:
    """Raise `Refused` if an output path is, or would be taken for, part of a run or a sweep.

    `option` names the path's flag in the message.
    """
    for spelling in (Path(os.path.normpath(path.absolute())), _target(path)):
        run = stored.folder_around(spelling)
        if run is None or not spelling.is_relative_to(run):
            continue
        stored.require_no_links(run)
        entry = "".join(spelling.relative_to(run).parts[:1]).lower()
        if entry.partition(".")[0] in RUN_CONTENTS or entry.endswith((".json", ".safetensors")):
            raise Refused(
                f"{option}: {short_path(path)} belongs to the run {run.name}. Name another place."
            )


def require_replaceable(file: Path, option: str) -> None:
    """Raise `Refused` unless a file is new, empty, or an unchanged output of tunewell's."""
    require_outside_runs(file, option)
    target = _target(file)
    if not os.path.lexists(target):
        return
    if target.is_file():
        noted = {notes.read("output", name) for name in notes.names_of(target)} - {None}
        if target.stat().st_size == 0 or (noted and checksum_of(target) in noted):
            return
    raise Refused(
        f"{option}: {short_path(file)} exists, and would be lost. Only an earlier output is "
        "replaced, if it is unchanged and no run has trained on it. Name another file, or "
        "delete this one."
    )


@contextmanager
def written(file: Path) -> Iterator[Path]:
    """Yield a temporary path, and move it to `file` when the block ends.

    Its checksum is recorded in the user's cache, so that a later command may overwrite it.
    """
    target = _target(file)
    with atomic_write(target) as temporary:
        yield temporary
        # This is checked again, since the command may have taken long.
        require_replaceable(file, "Nothing is written")
        checksum = checksum_of(temporary)
    for name in notes.names_of(target):
        notes.add("output", name, text=checksum)


def protect(job: Job) -> None:
    """Keep later commands from overwriting a job's data files, even if tunewell wrote them."""
    for path in (path for source in job.data.all_sources() for path in source.path):
        for file in _files_at(path):
            with suppress(OSError):
                for name in notes.names_of(file):
                    notes.remove("output", name)


def _files_at(path: str) -> Iterable[Path]:
    """Returns the file at a source's path, the files in that folder, or those that match it."""
    if not Path(path).is_absolute():  # a Hub id
        return []
    if Path(path).is_dir():
        return Path(path).rglob("*")
    return [Path(path)] if Path(path).exists() else matching(path)


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))


def checksum_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
