"""Keeps a run that somebody else may have sent from doing anything that the user hasn't approved.

An "effect" is anything that a stored job would do beyond training, such as executing code or
uploading a model (see `effects`). Every command reads a stored job through `job_of`, which keeps an
effect only if the user has typed it, has started the run with it, or has agreed to it. A run's own
files can't prove that, so consent is recorded in "notes": small files in the user's cache.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tunewell.console import say, shell_word
from tunewell.errors import Refused
from tunewell.files import cache_folder, notes
from tunewell.job import code, loading, migrate, stored, text
from tunewell.job.paths import Tree
from tunewell.job.schema import Job
from tunewell.runs import effects, moves, templates
from tunewell.runs.effects import Effect
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import Status, SweepRecord

KEY = "trust_remote_code"
NO_DATA = {"data": {"train": "unused"}}
_ROW_KEYS = ("data.train", "data.eval", "data.test", "data.columns")  # These choose the rows.
Change = str | Tree  # a `key=value` override, or a dict of keys


def job_of(
    folder: RunFolder,
    *changes: Change,
    needs: Sequence[str] | None = None,
    wants: Sequence[str] = (),
) -> Job:
    """Load a run's job for a command, without any side effect that the user hasn't approved.

    Such an effect is, for example, executing code, setting a variable or uploading the model.

    Args:
        folder: The run's folder.
        changes: The user's overrides, and the command's own.
        needs: The keys and sections that the command acts on; by default, all. An untrusted effect
            under these is refused. Any other is removed, or for code made impossible to load.
        wants: Keys that the command can do without. The user is told if these are removed.

    Example:
        job_of(folder, "compute.device=cpu", needs=["task"])
    """
    job = unchecked_job_of(folder, *changes)
    # A path can't be removed from a job, and checking it takes time. So it is checked if needed.
    found = [
        effect
        for effect in _without_consent(job, folder, changes)
        if not effect.is_under("data") or needs is None or effect.is_under(*needs)
    ]
    untrusted = [effect for effect in found if not effects.is_harmless(effect, job, folder)]
    needed = [effect for effect in untrusted if needs is None or effect.is_under(*needs)]
    if needed:
        raise Refused(_question(folder, "and this would", needed))
    missed = [effect for effect in untrusted if effect.is_under(*wants)]
    if missed:
        say(_question(folder, "so this is left out:", missed))
    for effect in untrusted:
        _remove(effect, job, folder)
    if needs is not None and "data" not in needs:
        migrate.stop_ignoring_media(job)
    return job


def load(file: Path | None, *changes: Change) -> Job:
    """Load a job file that the user has named, and apply `changes` to it.

    A file inside a run's or a sweep's folder may be somebody else's, so it goes through the trust
    check of `job_of`.
    """
    path = stored.folder_around(file) if file else None
    if file is None or path is None:
        job = loading.load(file, *changes)
        job.mark_given(job.filled_keys())
    else:
        folder = RunFolder(path)
        folder.job = file.absolute()
        job = _from_template(folder, changes)
    migrate.drop_ignored_sheets(job)
    return job


def _from_template(folder: RunFolder, changes: Sequence[Change]) -> Job:
    """Load a stored job for a new run. If `model` is set, drop the old model's defaults."""
    typed = {key for change in changes for key in _keys_set_by(change)}
    typed |= {".".join(key.split(".")[:2]) for key in typed}
    removals: list[Change] = []
    again: set[str] = set()
    if "model" in typed:
        old = unchecked_job_of(folder)
        model = unchecked_job_of(folder, *changes).model
        again = templates.keys_to_choose_again(folder, old, model, "data.train" in typed) - typed
        removals = [f"{key}=null" for key in ("name", *sorted(again))]
        if model != old.model:
            removals.append("revision=null")
    removals += [f"{key}=null" for key in sorted(templates.default_folds(folder) - typed)]
    job = job_of(folder, *removals, *changes)
    if again:
        say(f"These keys are chosen again for the new model: {', '.join(sorted(again))}.")
    defaulted = folder.read_setup().defaulted
    if defaulted is not None:
        job.mark_given(job.filled_keys() - (set(defaulted) - typed))
    return job


def unchecked_job_of(folder: RunFolder, *changes: Change) -> Job:
    """Load a run's job without checking that the user trusts its code and other side effects.

    Outside this module, only the workers that a command has started may use this. That command has
    called `job_of` with the same changes, and its workers may run on machines or in containers that
    lack the user's records of consent.
    """
    stored.require_no_links(folder.path)
    job = _as_stored(folder, moves.corrections(_as_stored(folder), folder), *changes)
    changed = {key for change in changes for key in _keys_set_by(change)}
    if folder.read_setup().is_checked and not any(key.startswith(_ROW_KEYS) for key in changed):
        job.mark_data_resolved()
    return job


def answers_in(overrides: Sequence[str]) -> list[str]:
    """Return the overrides that set `trust_remote_code`, whether to true or to false."""
    return [word for word in overrides if word.startswith(f"{KEY}=")]


def is_given(changes: Iterable[Change]) -> bool:
    """Return whether the command's own overrides set `trust_remote_code=true`."""
    own = [{KEY: layer[KEY]} for layer in map(_as_keys, changes) if KEY in layer]
    return loading.load(None, {"model": "m"} | NO_DATA, *own).trust_remote_code


def remember(folder: RunFolder, job: Job | None = None, only: Sequence[str] | None = None) -> bool:
    """Record in the user's cache that they approve of a job's side effects in this run.

    Return False if the record can't be written.

    Args:
        folder: The folder of a run or a sweep.
        job: A job that the user has given. The default is the stored job, which the caller must
            know to be the user's own.
        only: The keys and sections that the user has given, if not all.
    """
    agreed = effects.of(job or unchecked_job_of(folder), folder)
    agreed = [effect for effect in agreed if only is None or effect.is_under(*only)]
    return all(agree(effect, folder) for effect in agreed if not code.is_withheld(effect.value))


def agree(effect: Effect, folder: RunFolder) -> bool:
    """Record that the user approves of one side effect of a run. Return False on failure."""
    subjects = _subjects(effect, folder)
    if effect.key in code.KEYS:  # The run has, or may get, a copy of the file.
        with suppress(Refused):
            copy = f"/code/{code.fingerprint(effect.value, effect.key)}/{Path(effect.value).name}"
            subjects += _subjects(replace(effect, value=copy), folder)
    return all(notes.add(*subject) for subject in subjects)


def is_agreed(effect: Effect, folder: RunFolder) -> bool:
    """Return whether the user's cache records their approval of this side effect of a run."""
    if effect.key == "ray.cluster":
        return knows_cluster(effect.value)
    return any(notes.read(*subject) is not None for subject in _subjects(effect, folder))


def untrusted(folder: RunFolder, *changes: Change) -> list[Effect]:
    """Return the side effects of a run's job that the user has not yet approved."""
    job = unchecked_job_of(folder, *changes)
    found = _without_consent(job, folder, changes)
    return [effect for effect in found if not effects.is_harmless(effect, job, folder)]


def remember_cluster(cluster: str) -> bool:
    """Record that the user's Ray token may be sent to this address. Return False on failure."""
    return notes.add("cluster", cluster.rstrip("/"))


def knows_cluster(cluster: str) -> bool:
    """Return whether the user has submitted to, configured or registered a Ray cluster.

    A name, unlike an address, is always accepted. It is looked up among the user's own clusters,
    each of which has a token of its own.
    """
    address = cluster.rstrip("/")
    named = [os.environ.get(name, "") for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")]
    if "://" not in cluster or address in [each.rstrip("/") for each in named]:
        return True
    return notes.read("cluster", address) is not None


def trust_command(folder: RunFolder) -> str:
    """Return the `tunewell trust` command for a run, in backticks, for use in a message."""
    return f"`tunewell trust {shell_word(folder.path)}`"


def _question(folder: RunFolder, opening: str, asked: list[Effect]) -> str:
    """Build the message that lists a run's unapproved side effects, and how to approve them."""
    actions = "; ".join(map(str, asked))
    return (
        f"There is no record that you started the run {folder.path.name} as it is now, {opening} "
        f"{actions}. Read that, and if you trust it, add {KEY}=true. To agree for good, see "
        f"{trust_command(folder)}."
    )


def _as_stored(folder: RunFolder, *changes: Change) -> Job:
    """Load a run's job.yaml with `changes`, without a trust check or following moved files.

    A run that merges another tool's adapter has no data, and gets a placeholder for it.
    """
    if folder.read_setup().is_foreign_merge:
        changes = (NO_DATA, *changes)
    return loading.load(folder.job, *changes)


def _without_consent(job: Job, folder: RunFolder, changes: Sequence[Change]) -> list[Effect]:
    """Lists the stored effects that remain in `job`, and that the user has not agreed to."""
    if is_given(changes) or _has_earlier_note(folder):
        return []
    typed = {key for change in changes for key in _keys_set_by(change)}
    keys = {effect.key for effect in effects.of(job, folder)} - typed
    if any(key.startswith("slurm.") for key in typed):
        keys.discard("slurm")  # That effect is only the wish to submit, which the user has shown.
    # Use the stored job's effects, so that typing a model doesn't approve its trust_remote_code.
    asked = effects.of(unchecked_job_of(folder) if changes else job, folder)
    asked += [effect for effect in effects.of_records(job, folder) if effect not in asked]
    return [effect for effect in asked if effect.key in keys and not is_agreed(effect, folder)]


def _as_keys(change: Change) -> Tree:
    return loading.parse_override(change) if isinstance(change, str) else change


def _keys_set_by(change: Change) -> set[str]:
    """Returns the dotted keys whose stored values a change replaces entirely."""
    keys = {key for key, _ in text.flat(_as_keys(change))}
    paths = {key.removesuffix(".path") for key in keys if key.startswith("data.")}
    return keys | paths


def _subjects(effect: Effect, folder: RunFolder) -> list[tuple[object, ...]]:
    """Return the keys under which approval of a run's side effect is stored in the cache.

    The keys still match after the run is renamed, but they don't match a copy of the run.
    """
    value = json.dumps(effect.value, ensure_ascii=False)
    if effect.key in code.KEYS and code.fingerprint_of_copy(Path(effect.value)):
        value = "/".join(Path(effect.value).parts[-2:])  # its fingerprint and its name
    elif effect.is_under(*code.KEYS, KEY, "data"):
        project = Path(os.path.normpath(folder.path.absolute())).parent.parent
        value = value.replace(f"{project}/", "./")
    # An inode number or a path may later be given to another run.
    birth = folder.read(Status.file_stem).get("created")
    birth = birth or folder.read(SweepRecord.file_stem).get("identity")
    return [("run", name, birth, effect.key, value) for name in notes.names_of(folder.path)]


def _has_earlier_note(folder: RunFolder) -> bool:
    """Return whether the cache has an older release's record that the user started this run.

    Those releases kept such a record only to approve a run's code.
    """
    started = cache_folder() / "started"
    if not started.is_dir() or folder.kind == "merge":  # A merge's job may be anybody's.
        return False
    job = _as_stored(folder)
    pieces = [reference for _, reference in code.references_in(job) if code.names_file(reference)]
    if job.trust_remote_code:
        pieces.append(f"that of the model {job.model}")
    content = json.dumps([str(folder.path.resolve()), pieces])
    return (started / hashlib.sha256(content.encode()).hexdigest()).exists()


def _remove(effect: Effect, job: Job, folder: RunFolder) -> None:
    """Remove a side effect from a job, in place. Code is marked so that it can't be loaded."""
    section, _, name = effect.key.partition(".")
    if effect.key in code.KEYS:
        withheld = code.withheld(effect.value, folder.path)
        code.replace_references(job, lambda each, _: withheld if each == effect.value else each)
    elif section == "env":
        del job.env[name]
    elif section == "track":
        setattr(job.track, name.partition(".")[0], None)
    elif section in Job.model_fields:
        setattr(job, section, Job.model_fields[section].get_default(call_default_factory=True))
