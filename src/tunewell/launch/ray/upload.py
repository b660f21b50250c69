"""The files that go with a job to a cluster, and the names that paths have there."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from tunewell.console import say, short_path
from tunewell.data.sources import matching
from tunewell.job.loading import TEMPLATES
from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder, is_run

MAX_BYTES = 2**30  # the head holds them in memory for a moment
PARCEL_BYTES = 2**25


def on_cluster(path: str) -> str:
    """A path within a run that is only mirrored here, as the cluster knows it."""
    here = Path(path)
    for folder in (here, *here.parents) if here.is_absolute() else ():
        if is_run(folder) and (there := RunFolder(folder).elsewhere()):
            return str(there / here.relative_to(folder))
    return path


def pack(job: Job, folder: Path, storage: str | None) -> dict[str, str]:
    """Copies the job's own files into its folder, and points the job at the copies.

    A path that names nothing here is the cluster's. Returns each original by its copy's name.
    """
    copies: dict[str, str] = {}
    room = MAX_BYTES

    def packed(written: str) -> str:
        nonlocal room
        path = Path(written)
        if written in copies or not path.is_absolute() or not path.exists():
            return copies.get(written, written)
        if storage and path.is_relative_to(storage):
            return written
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
        if size > room:
            say(f"{short_path(path)} is too large to send, so the nodes must see it at that path.")
            return written
        room -= size
        copy = folder / "inputs" / str(len(copies) + 1) / path.name
        copy.parent.mkdir(parents=True)
        if path.is_dir():
            shutil.copytree(path, copy, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(path, copy)
        copies[written] = str(copy.relative_to(folder))
        return copies[written]

    data = job.data
    for source in data.sources().values():
        source.path = [packed(path) for written in source.path for path in _expanded(written)]
    if data.template not in TEMPLATES:
        data.template = packed(data.template)
    if isinstance(data.labels, str):
        data.labels = packed(data.labels)
    if (zero := job.compute.deepspeed) and zero.file:
        zero.file = packed(zero.file)
    job.model = on_cluster(job.model)
    return {copy: original for original, copy in copies.items()}


def _expanded(written: str) -> list[str]:
    is_pattern = Path(written).is_absolute() and not Path(written).exists()
    return (is_pattern and [str(file) for file in matching(written)]) or [written]


def parcels(folder: RunFolder) -> Iterator[bytes]:
    """A new run's folder as a zip file, in pieces that Ray's server takes."""
    with tempfile.TemporaryFile() as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path in folder.path.rglob("*"):
                name = path.relative_to(folder.path)
                if path.is_file() and str(name) not in ("ray.json", ".lock", ".launcher"):
                    archive.write(path, name)
        file.seek(0)
        while piece := file.read(PARCEL_BYTES):
            yield piece
