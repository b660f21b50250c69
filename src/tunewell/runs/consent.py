"""Whether a run's code may be executed. What its own files say is never enough for that."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tunewell.errors import Refused
from tunewell.files import cache_folder
from tunewell.job import code, loading
from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder

KEY = "trust_remote_code"


def is_given(overrides: Sequence[str]) -> bool:
    """Whether this very command says `trust_remote_code=true`."""
    own = [override for override in overrides if override.startswith(f"{KEY}=")]
    return loading.load(None, {"model": "m", "data": {"train": "d"}}, *own).trust_remote_code


def require(folder: RunFolder, pieces: Sequence[str], overrides: Sequence[str]) -> None:
    """Refuses to go on without consent, if any of the `pieces` of code would be executed."""
    if pieces and not is_given(overrides):
        raise Refused(
            f"The run {folder.path.name} brings code that this would execute: {', '.join(pieces)}. "
            f"Read it, and if you trust it, add {KEY}=true."
        )


def files_of(job: Job, keys: Sequence[str] = code.KEYS) -> list[str]:
    """The files that the job names under these keys."""
    references = [reference for key, reference in code.references_in(job) if key in keys]
    return [reference for reference in references if code.names_file(reference)]


def remember_started(folder: RunFolder) -> None:
    """Notes, outside the run, that this user has started it with this code."""
    job = loading.load(folder.job)
    if _all_code(job):
        with suppress(OSError):  # then resuming asks
            note = _note(folder, job)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def is_own(folder: RunFolder, stored: Job) -> bool:
    """Whether this user started the run, with the code that it names now."""
    return _note(folder, stored).exists()


def trusts_model_code(folder: RunFolder, stored: Job, overrides: Sequence[str]) -> bool:
    """A run's `trust_remote_code` is handed on only to the user who set it."""
    if any(override.startswith(f"{KEY}=") for override in overrides):
        return is_given(overrides)
    return stored.trust_remote_code and is_own(folder, stored)


def require_to_resume(folder: RunFolder, stored: Job, job: Job, overrides: Sequence[str]) -> None:
    """A user's own run goes on unasked. `job` is the `stored` one under the `overrides`."""
    if not is_own(folder, stored):
        kept = [piece for piece in _all_code(stored) if piece in _all_code(job)]
        require(folder, kept, overrides)


def _all_code(job: Job) -> list[str]:
    model_code = [f"that of the model {job.model}"] if job.trust_remote_code else []
    return files_of(job) + model_code


def _note(folder: RunFolder, job: Job) -> Path:
    """The paths of the copied files hold their fingerprints."""
    content = json.dumps([str(folder.path.resolve()), _all_code(job)])
    return cache_folder() / "started" / hashlib.sha256(content.encode()).hexdigest()
