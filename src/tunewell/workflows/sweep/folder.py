"""A sweep's own folder, beside its trials' runs: its record, its page and the winning job."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunewell.errors import Refused
from tunewell.files import remove_folder
from tunewell.job import stored
from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder, opened, require_free
from tunewell.runs.records import SweepRecord
from tunewell.workflows.sweep import identity as identities


class SweepFolder:
    """A sweep's folder, and the record of its trials in sweep.json.

    A sweep without a name is named after a hash of its job, so that the same command resumes it.
    """

    def __init__(self, job: Job) -> None:
        identity = identities.of_job(job)
        self.path = _folder_of(job, identity)
        self._files = opened(self.path)
        record = self._files.read(SweepRecord.file_stem) if self.path.is_dir() else {}
        if not record and not (self.path.is_dir() and not any(self.path.glob("[!.]*"))):
            require_free(self.path.parent, self.path.name)
        elif record and record.get("identity") != identity and not _has_moved(self.path, job):
            raise Refused(
                f"The sweep {self.path.name} began with another job, space or data. "
                "Restore that to go on with it, or choose another name=NAME."
            )
        try:
            self.record = _checked(record or {"identity": identity, "trials": []})
        except ValueError:
            raise Refused(
                f"{self.path / 'sweep.json'} is damaged. Restore it from a copy."
            ) from None

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Create and lock the sweep's folder for the duration of the block.

        If the block raises `Refused` before any trial has run, the folder is removed again.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.path / ".lock", timeout=1):
                self.save()
                yield
        except Timeout:
            raise Refused(
                f"The sweep {self.path.name} is running in another process. Stop that first."
            ) from None
        except Refused:
            if not any(self.run(trial.run).path.exists() for trial in self.record.trials):
                remove_folder(self.path)
            raise

    def save(self) -> None:
        self._files.save(self.record)

    def run(self, name: str) -> RunFolder:
        """Return the folder of the trial with this name, which lies beside the sweep's folder."""
        return opened(self.path.with_name(name))

    def keep_rows_from_python(self, job: Job) -> None:
        """Copy any rows passed from Python into the sweep's folder, and point the job at them."""
        for source in job.data.all_sources():
            if source.title:
                source.path = [shutil.copy(source.path[0], str(self.path))]


def _checked(content: dict[str, Any]) -> SweepRecord:
    """Parse a sweep's record. Raise `ValueError` if it is damaged or has a bad trial name."""
    record = SweepRecord.from_dict(content)
    for trial in record.trials:
        if not re.fullmatch(r"[^/]+-trial-[0-9]+", trial.run):
            raise ValueError(f"{trial.run} is not the name of a trial")
    return record


def _folder_of(job: Job, identity: str) -> Path:
    """Returns the folder of a job's sweep, also of one that began before the project was moved."""
    path = Path(job.output, job.name or f"sweep-{identity[:6]}")
    if job.name or path.exists():
        return path
    unnamed = sorted(path.parent.glob("sweep-??????"))
    return next((each for each in unnamed if _has_moved(each, job)), path)


def _has_moved(sweep: Path, job: Job) -> bool:
    """Return whether this job began the sweep, before the project was moved to another path."""
    with suppress(Refused, ValueError):
        record = _checked(opened(sweep).read(SweepRecord.file_stem))
        description = identities.describe(job)
        for trial in record.trials:
            old_output = stored.original_output(opened(sweep.with_name(trial.run)).path)
            for old, new in _possible_moves(Path(old_output or sweep.parent), sweep.parent):
                # Spell both folders as they appear at the start of a JSON string.
                before, now = (json.dumps(f"{path}/")[:-1] for path in (old, new))
                if identities.of_description(description.replace(now, before)) == record.identity:
                    return True
    return False


def _possible_moves(old: Path, new: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each (old, new) pair of folders whose renaming would have moved `old` to `new`."""
    while old != new:
        yield old, new
        if old.name != new.name:
            return
        old = old.parent
        new = new.parent
