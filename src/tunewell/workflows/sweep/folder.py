"""A sweep's own folder, beside its trials' runs: its record, its page and the winning job."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunewell.errors import Refused
from tunewell.files import remove_folder
from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder, require_free
from tunewell.runs.records import SweepRecord

# These may change when a sweep is taken up again.
_HOW_IT_RUNS = {"name", "output", "save", "compute", "env", "slurm", "ray", "track", "hub", "sweep"}


class SweepFolder:
    """A job without a name gets one from its content, so that the same command goes on with it."""

    def __init__(self, job: Job) -> None:
        identity = _identity(job)
        self.path = Path(job.output, job.name or f"sweep-{identity[:6]}")
        self._files = RunFolder(self.path)
        stored = self._files.read(SweepRecord.file_stem) if self.path.is_dir() else {}
        if not stored and not (self.path.is_dir() and not any(self.path.glob("[!.]*"))):
            require_free(self.path.parent, self.path.name)
        elif stored and stored.get("identity") != identity:
            raise Refused(
                f"The sweep {self.path.name} began with another job, space or data. "
                "Restore that to go on with it, or choose another name=NAME."
            )
        self.record = SweepRecord.from_dict(stored or {"identity": identity, "trials": []})

    @contextmanager
    def owned(self) -> Iterator[None]:
        """A refusal removes the folder again, unless a trial has run."""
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
        return RunFolder(self.path.with_name(name))

    def keep_rows_from_python(self, job: Job) -> None:
        for source in job.data.all_sources():
            if source.title:
                source.path = [shutil.copy(source.path[0], str(self.path))]


def _identity(job: Job) -> str:
    assert job.sweep
    copy = job.model_copy(deep=True)
    for source in copy.data.all_sources():
        source.path = [_content(Path(path)) or path for path in source.path]
    keys: dict[str, Any] = copy.model_dump(exclude=_HOW_IT_RUNS, exclude_none=True)
    return hashlib.sha256(json.dumps([keys, job.sweep.space], sort_keys=True).encode()).hexdigest()


def _content(path: Path) -> str | None:
    if not path.is_absolute() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
