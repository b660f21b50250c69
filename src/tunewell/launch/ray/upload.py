"""Packs a job's local files for a Ray cluster, and translates paths to those on the cluster."""

import mmap
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tunewell.console import say, short_path
from tunewell.data.columns import Roles
from tunewell.data.media import kinds, references
from tunewell.data.media.base import Media
from tunewell.data.rows import BadRow
from tunewell.data.sources.listing import matching, resolve_documents
from tunewell.data.sources.stream import Rows
from tunewell.errors import Refused
from tunewell.job.paths import TEMPLATES
from tunewell.job.schema import Job, Source
from tunewell.runs.folder import LAUNCHER_LOCK, WRITER_LOCK, RunFolder, is_run

MAX_BYTES = 2**30  # the head holds them in memory for a moment
PARCEL_BYTES = 2**25
NOT_SENT = ("ray.json", WRITER_LOCK, LAUNCHER_LOCK)


def on_cluster(path: str) -> str:
    """Translate a path in the local copy of a Ray run to the path on its cluster.

    Any other path is returned unchanged.
    """
    local = Path(path)
    if not local.is_absolute():
        return path
    for folder in (local, *local.parents):
        remote = RunFolder(folder).remote_path() if is_run(folder) else None
        if remote:
            return str(remote / local.relative_to(folder))
    return path


def pack(job: Job, folder: Path, storage: str | None) -> dict[str, str]:
    """Copies the job's own files into the run's `inputs/`, and points the job at the copies.

    Args:
        job: The job, which is changed in place.
        folder: The run's folder.
        storage: The cluster's shared folder, whose files needn't be sent.

    Returns:
        A dict from the path of each copy to the path of its original.
    """
    inputs = _Inputs(folder, storage)
    data = job.data
    resolve_documents(job)  # This must come before the globs are expanded.
    for source in data.all_sources():
        originals = [path for pattern in source.path for path in _expand(pattern)]
        source.path = list(map(inputs.add, originals))
        for original in originals:
            inputs.add_media(original, source, (source.columns or data.columns).roles())
    if data.template not in TEMPLATES:
        data.template = inputs.add(data.template)
    if isinstance(data.labels, str):
        data.labels = inputs.add(data.labels)
    deepspeed = job.compute.deepspeed
    if deepspeed and deepspeed.file:
        deepspeed.file = inputs.add(deepspeed.file)
    job.model = on_cluster(job.model)
    if job.grpo:
        job.grpo.rewards = list(map(on_cluster, job.grpo.rewards))
    if job.distill:
        job.distill.teacher = on_cluster(job.distill.teacher)
    return {copy: original for original, copy in inputs.copies.items()}


class _Inputs:
    """Copies a job's input files into the run's `inputs/`, up to `MAX_BYTES` in all."""

    def __init__(self, folder: Path, storage: str | None) -> None:
        self._folder = folder
        self._storage = storage
        self._bytes_left = MAX_BYTES
        self.copies: dict[str, str] = {}  # by the original's path

    def add(self, original: str) -> str:
        """Copies a file or a folder if it is to be sent. Returns the path for the job to use."""
        if original in self.copies:
            return self.copies[original]
        path = Path(original)
        if not path.is_absolute() or not path.exists():
            return original  # a Hub id, or a path on the cluster
        if self._storage and path.is_relative_to(self._storage):
            return original
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
        if size > self._bytes_left:
            say(f"{short_path(path)} is too large to send, so the nodes must see it at that path.")
            return original

        self._bytes_left -= size
        copy = self._folder / "inputs" / str(len(self.copies) + 1) / path.name
        copy.parent.mkdir(parents=True)
        if path.is_dir():
            shutil.copytree(path, copy, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(path, copy)
        self.copies[original] = str(copy.relative_to(self._folder))
        return self.copies[original]

    def add_media(self, original: str, source: Source, roles: Roles) -> None:
        """Copy the media files that a copied data file names into a folder beside its copy.

        `roles` are the columns that the job gives for that file. Others are searched too.
        """
        if original not in self.copies or not Path(original).is_file():
            return
        copies = self._folder / f"{self.copies[original]}{references.COPIES}"
        table = source.model_copy(update={"path": [original], "limit": None})
        for kind in kinds.KINDS:
            to_send = {
                written: file
                for written, file in _files_named_in(table, kind, roles.get(kind.role, [])).items()
                if not (self._storage and Path(written).is_relative_to(self._storage))
            }
            size = sum(file.stat().st_size for file in to_send.values())
            if size > self._bytes_left:
                raise Refused(
                    f"The {kind.plural} of {short_path(original)} are too large to send. Put them "
                    "and the table on the cluster's storage, and give its path there."
                )
            self._bytes_left -= size
            for written, file in to_send.items():
                copies.mkdir(exist_ok=True)
                shutil.copyfile(file, copies / references.copy_name(written))


def _files_named_in(table: Source, kind: Media, columns: list[str]) -> dict[str, Path]:
    """Find the local files of one kind that a table's cells and messages name.

    The result maps each path as the table spells it to the file. `columns` are known to hold such
    paths, and further ones are recognised by their content.
    """
    files: dict[str, Path] = {}
    with suppress(Refused):  # The run on the cluster will report what is wrong with the table.
        rows = Rows(table, "train")
        first = next(rows.first_chunks([]))
        has_some = columns or kind.find_columns(first, first.columns)
        if not has_some and not _may_mention(kind, Path(table.path[0])):
            return {}
        for chunk in rows.chunks([], every_column=True):
            found = [part for name in chunk.columns for part in kind.parts_in(chunk.cells(name))]
            for name in {*columns, *kind.find_columns(chunk, chunk.columns)}:
                found += references.listed_in(chunk.cells(name))
            for reference in found:
                with suppress(BadRow, OSError):
                    path = kind.locate(reference, chunk.folder)
                    if isinstance(path, str) and Path(path).is_file():
                        files[kind.content_of(reference)] = Path(path)
    return files


def _may_mention(kind: Media, file: Path) -> bool:
    """Search a file's bytes for a JSON key of this kind, which is far quicker than reading rows.

    A compressed file can't be searched, so it counts as mentioning the kind.
    """
    if file.suffix.lower() in (".gz", ".parquet"):
        return True
    # A pattern that begins with a literal is searched fastest.
    endings = "|".join(
        word.partition(kind.role)[2] for word in (*kind.usual_columns, *kind.part_types)
    )
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as content:
        return re.search(rf'{kind.role}({endings})\\?"'.encode(), content) is not None


def _expand(pattern: str) -> list[str]:
    """Expand a glob to local files. Keep one without a match, as it may match on the cluster."""
    if not Path(pattern).is_absolute() or Path(pattern).exists():
        return [pattern]
    return [str(file) for file in matching(pattern)] or [pattern]


def parcels(folder: RunFolder) -> Iterator[bytes]:
    """Yields a new run's folder as a zip file, in pieces that Ray's server takes."""
    with tempfile.TemporaryFile() as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path in folder.path.rglob("*"):
                name = path.relative_to(folder.path)
                if path.is_file() and str(name) not in NOT_SENT:
                    archive.write(path, name)
        file.seek(0)
        while piece := file.read(PARCEL_BYTES):
            yield piece
