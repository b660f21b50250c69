"""The rule for runs that somebody else may have sent: a run is only data until the user trusts it.

Every command reads a stored job through `job_of`. The job that this returns has an effect (see
`effects`) only if the user has typed it, has started the run with it, or has agreed to it. What
a run's own files say is never enough, so the user's part is kept in notes outside the run.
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
_ROW_KEYS = ("data.train", "data.eval", "data.test", "data.columns")  # which choose the rows
Change = str | Tree  # a `key=value` override, or a dict of keys


def job_of(
    folder: RunFolder,
    *changes: Change,
    needs: Sequence[str] | None = None,
    wants: Sequence[str] = (),
) -> Job:
    """Loads a run's job for a command, with no effect that the user has not agreed to.

    Args:
        folder: The run's.
        changes: The user's overrides, and the command's own.
        needs: The keys and sections that the command acts on; by default, all. An untrusted effect
            under these is refused. Any other is removed, or for code made impossible to load.
        wants: Those that the command can do without. The user is told of what is removed there.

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
    """Loads a job file that the user has named. A run's or a sweep's goes through `job_of`."""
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
    """Load a stored job for a new run. With another `model`, what suited the old one is removed."""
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
    job = job_of(folder, *removals, *changes)
    if again:
        say(f"These keys are chosen again for the new model: {', '.join(sorted(again))}.")
    defaulted = folder.read_setup().defaulted
    if defaulted is not None:
        job.mark_given(job.filled_keys() - (set(defaulted) - typed))
    return job


def unchecked_job_of(folder: RunFolder, *changes: Change) -> Job:
    """Loads a run's job with all its effects. Only for the workers that a command has started.

    That command has called `job_of` with the same changes. Its workers may run on machines or in
    containers that don't have the user's notes.
    """
    stored.require_no_links(folder.path)
    job = _as_stored(folder, moves.corrections(_as_stored(folder), folder), *changes)
    changed = {key for change in changes for key in _keys_set_by(change)}
    if folder.read_setup().is_checked and not any(key.startswith(_ROW_KEYS) for key in changed):
        job.mark_data_resolved()
    return job


def answers_in(overrides: Sequence[str]) -> list[str]:
    """Returns those of a command's overrides that give or refuse consent."""
    return [word for word in overrides if word.startswith(f"{KEY}=")]


def is_given(changes: Iterable[Change]) -> bool:
    """Whether this very command says `trust_remote_code=true`."""
    own = [{KEY: layer[KEY]} for layer in map(_as_keys, changes) if KEY in layer]
    return loading.load(None, {"model": "m"} | NO_DATA, *own).trust_remote_code


def remember(folder: RunFolder, job: Job | None = None, only: Sequence[str] | None = None) -> bool:
    """Notes that the user agrees to a job's effects in this run. Returns False if that fails.

    Args:
        folder: A run's or a sweep's.
        job: One that the user has given. By default the stored one, which must be just that.
        only: The keys and sections that the user has given, if not all.
    """
    agreed = effects.of(job or unchecked_job_of(folder), folder)
    agreed = [effect for effect in agreed if only is None or effect.is_under(*only)]
    return all(agree(effect, folder) for effect in agreed if not code.is_withheld(effect.value))


def agree(effect: Effect, folder: RunFolder) -> bool:
    """Notes that the user agrees to one effect of this run. Returns False if that fails."""
    subjects = _subjects(effect, folder)
    if effect.key in code.KEYS:  # The run has, or may get, a copy of the file.
        with suppress(Refused):
            copy = f"/code/{code.fingerprint(effect.value, effect.key)}/{Path(effect.value).name}"
            subjects += _subjects(replace(effect, value=copy), folder)
    return all(notes.add(*subject) for subject in subjects)


def is_agreed(effect: Effect, folder: RunFolder) -> bool:
    if effect.key == "ray.cluster":
        return knows_cluster(effect.value)
    return any(notes.read(*subject) is not None for subject in _subjects(effect, folder))


def untrusted(folder: RunFolder, *changes: Change) -> list[Effect]:
    """Lists all that a run asks for, and that the user has yet to agree to."""
    job = unchecked_job_of(folder, *changes)
    found = _without_consent(job, folder, changes)
    return [effect for effect in found if not effects.is_harmless(effect, job, folder)]


def remember_cluster(cluster: str) -> bool:
    """Notes a Ray cluster's address as one to which the user sends their token."""
    return notes.add("cluster", cluster.rstrip("/"))


def knows_cluster(cluster: str) -> bool:
    """Whether a Ray cluster is the user's: one that they have submitted to, named or registered.

    A name is looked up among the user's own clusters, each of which has a token of its own.
    """
    address = cluster.rstrip("/")
    named = [os.environ.get(name, "") for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")]
    if "://" not in cluster or address in [each.rstrip("/") for each in named]:
        return True
    return notes.read("cluster", address) is not None


def trust_command(folder: RunFolder) -> str:
    """Returns the command that shows all that a run asks for, and how to agree to it."""
    return f"`tunewell trust {shell_word(folder.path)}`"


def _question(folder: RunFolder, opening: str, asked: list[Effect]) -> str:
    actions = "; ".join(map(str, asked))
    return (
        f"There is no record that you started the run {folder.path.name} as it is now, {opening} "
        f"{actions}. Read that, and if you trust it, add {KEY}=true. To agree for good, see "
        f"{trust_command(folder)}."
    )


def _as_stored(folder: RunFolder, *changes: Change) -> Job:
    """A merge of another tool's adapter has no data, and gets a placeholder for it."""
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
        keys.discard("slurm")  # which is only the wish to submit
    # Those of the stored job, since a typed model must not pass the stored trust_remote_code.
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
    """Returns what the notes about an effect are filed under. They outlast renames, but no copy."""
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
    """Whether an earlier release has noted that the user started this run, as it did for code."""
    started = cache_folder() / "started"
    if not started.is_dir() or folder.kind == "merge":  # whose job may be from anybody's run
        return False
    job = _as_stored(folder)
    pieces = [reference for _, reference in code.references_in(job) if code.names_file(reference)]
    if job.trust_remote_code:
        pieces.append(f"that of the model {job.model}")
    content = json.dumps([str(folder.path.resolve()), pieces])
    return (started / hashlib.sha256(content.encode()).hexdigest()).exists()


def _remove(effect: Effect, job: Job, folder: RunFolder) -> None:
    """Takes an effect out of a job, in place."""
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
