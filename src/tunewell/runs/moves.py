"""Finds a stored job's data and models after the project's folder was renamed or moved.

A stored job names them by absolute paths, and also names the folder in which its run was made.
Whatever has moved along with the run still lies at the same place relative to it.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tunewell.errors import Refused
from tunewell.job import code, stored
from tunewell.job.paths import Tree, names_model
from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder, opened
from tunewell.runs.records import SweepRecord


def corrections(job: Job, folder: RunFolder) -> Tree:
    """Return the overrides that point a stored job at its files after the project has moved."""
    before = job.model_dump(exclude_none=True)
    changed: Tree = {}
    for key, value in _followed(job, folder).model_dump(exclude_none=True).items():
        if value != before[key] and isinstance(value, dict):
            changed[key] = {name: each for name, each in value.items() if each != before[key][name]}
        elif value != before[key]:
            changed[key] = value
    return changed


def _followed(job: Job, folder: RunFolder) -> Job:
    """Return a copy of a stored job with the paths at which its files are now found."""
    output = Path(os.path.normpath(folder.path.absolute())).parent
    job, old_output = job.model_copy(update={"output": str(output)}), job.output
    old_folder: str | None = old_output
    new_folder = output
    if Path(old_output).resolve() == output.resolve():
        # The runs have stayed, but they may be kept apart from a project that has moved.
        old_folder, new_folder = _old_working_folder(job), Path.cwd()

    def new_place(path: str) -> str:
        return stored.moved(path, old_folder, new_folder)

    at_old_places = _with_paths(job, lambda path: path if stored.exists(path) else new_place(path))
    at_new_places = _with_paths(job, new_place)
    if at_old_places == at_new_places or _has_its_data(at_old_places, folder):
        return at_old_places
    # Other files now have the old paths, as when a new project has taken the old one's name.
    return at_new_places if _has_its_data(at_new_places, folder) else at_old_places


def is_vouched_for(job: Job, split: str, folder: RunFolder) -> bool:
    """Return whether a split's local files still have the hashes that the run recorded."""
    from tunewell.data.sources.stream import Rows

    expected = fingerprints_of(folder).get(f"data.{split}", "").split()
    sources = job.data.sources(split)
    if len(expected) != len(sources):
        return False
    with suppress(Refused, OSError):
        return all(
            Rows(source.model_copy(), split, job.train.seed).fingerprint == fingerprint
            for source, fingerprint in zip(sources, expected, strict=True)
            if any(Path(path).is_absolute() for path in source.path)  # and not on the Hub
        )
    return False


def fingerprints_of(folder: RunFolder) -> dict[str, str]:
    """Return the hashes of a run's inputs by job key. For a sweep, use its best trial's."""
    best = folder.read(SweepRecord.file_stem).get("best")
    if isinstance(best, str) and Path(best).name.startswith(f"{folder.path.name}-trial-"):
        folder = opened(folder.path.parent / Path(best).name)
    return folder.read_setup().fingerprints or {}


def _has_its_data(job: Job, folder: RunFolder) -> bool:
    return is_vouched_for(job, "train", folder)


def _old_working_folder(job: Job) -> str | None:
    """Guess the working folder in which a job was made, from its missing training file.

    Return the ancestor of the old path whose place the current folder has taken, or None.
    """
    path = job.data.sources("train")[0].path[0]
    if not Path(path).is_absolute() or stored.exists(path):
        return None
    for parent in map(str, reversed(Path(path).parents)):
        if stored.moved(path, parent, Path.cwd()) != path:
            return parent
    return None


def _with_paths(job: Job, change: Callable[[str], str]) -> Job:
    """Returns a copy of the job, with `change` applied to each absolute path that it reads."""

    def changed(value: str) -> str:
        if not Path(value).is_absolute():
            return value
        if code.names_file(value):
            file, _, name = value.rpartition(":")
            return f"{change(file)}:{name}"
        return change(value)

    job = job.model_copy(deep=True)
    job.model = changed(job.model)
    for source in job.data.all_sources():
        source.path = list(map(changed, source.path))
    if Path(job.data.template).is_absolute():
        job.data.template = changed(job.data.template)
    if isinstance(job.data.labels, str):
        job.data.labels = changed(job.data.labels)
    if job.distill:
        job.distill.teacher = changed(job.distill.teacher)
    if job.grpo:
        job.grpo.rewards = [changed(r) if names_model(r) else r for r in job.grpo.rewards]
    if job.compute.deepspeed and job.compute.deepspeed.file:
        job.compute.deepspeed.file = changed(job.compute.deepspeed.file)
    code.replace_references(job, lambda reference, _: changed(reference))
    return job
