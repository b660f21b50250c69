"""A user's own code: a task, a metric, a callback or a reward.

A job refers to it as `FILE.py:NAME`. A function or class given from Python gets a reference such
as `python-1:NAME`, which holds in this process only. A run keeps a copy of each file under
`code/FINGERPRINT/`, so that workers elsewhere, and a resumed run, execute the same code.
"""

import hashlib
import os
import re
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunewell.errors import Refused, first_line, nearest
from tunewell.job.schema import Job
from tunewell.job.values import FILE_REFERENCE, OBJECT_REFERENCE

KEYS = ("task", "eval.metric", "train.callbacks", "grpo.rewards")
WITHHELD = ".withheld.py"  # This suffix marks the file name of untrusted code, which is never run.

_objects: dict[str, Any] = {}  # given from Python, by reference
_modules: dict[Path, types.ModuleType] = {}  # the files that have been executed


def is_reference(value: object) -> bool:
    """Return whether a job value refers to a user's code, in a file or in this process."""
    return names_file(value) or names_object(value)


def names_file(value: object) -> bool:
    """Return whether a job value has the form `FILE.py:NAME`."""
    return isinstance(value, str) and bool(FILE_REFERENCE.fullmatch(value))


def names_object(value: object) -> bool:
    """Return whether a job value has the form `python-1:NAME`, which `register` gives out."""
    return isinstance(value, str) and bool(OBJECT_REFERENCE.fullmatch(value))


def name_of(reference: str) -> str:
    """Return the NAME part of a reference such as `FILE.py:NAME`, or other text unchanged."""
    return reference.rpartition(":")[2] if is_reference(reference) else reference


def register(given: Callable[..., Any]) -> str:
    """Store a function or class given from Python, and return a string that refers to it."""
    for reference, known in _objects.items():
        if known is given:
            return reference
    name = re.sub(r"\W", "", getattr(given, "__name__", type(given).__name__))
    # References are numbered in order, so all processes of one torchrun script get the same one.
    reference = f"python-{len(_objects) + 1}:{name}"
    _objects[reference] = given
    return reference


def references_in(job: Job) -> list[tuple[str, str]]:
    """Return (job key, reference) for each user function or class that the job names."""
    values = [("task", job.task), ("eval.metric", job.eval.metric)]
    values += [("train.callbacks", callback) for callback in job.train.callbacks or ()]
    if job.grpo:
        values += [("grpo.rewards", reward) for reward in job.grpo.rewards]
    return [(key, value) for key, value in values if value and is_reference(value)]


def load(reference: str, key: str) -> Any:
    """Return the function or class that a reference names, executing its file if necessary.

    `key` is the job key that holds the reference, for error messages.
    """
    if names_object(reference):
        if reference not in _objects:
            raise Refused(
                f"{key}: {name_of(reference)} was given from Python, in a process that has ended. "
                f"Put it in a file, and add {key}=FILE.py:{name_of(reference)}."
            )
        return _objects[reference]
    file, _, name = reference.rpartition(":")
    if is_withheld(reference):
        raise Refused(
            f"{key}: {file.removesuffix(WITHHELD)} is a run's code. "
            "Read it, and if you trust it, add trust_remote_code=true."
        )
    module = _execute(Path(file), key)
    if not callable(getattr(module, name, None)):
        hint = nearest(name, vars(module))
        raise Refused(f"{key}: {file} has no function or class {name}.{hint} Correct the key.")
    return getattr(module, name)


def fingerprint(reference: str, key: str) -> str | None:
    """Return a hash of the file that a code reference names.

    Return None for an object given from Python, since a change to it can't be detected.
    """
    if names_object(reference):
        return None
    return _hash(_read(Path(reference.rpartition(":")[0]), key))


def is_portable(job: Job) -> bool:
    """Return whether all user code in the job is in files that another process can load."""
    return all(_as_file(reference) for _, reference in references_in(job))


def require_portable(job: Job) -> None:
    """Raise `Refused` if the job uses a function or class that only this process has."""
    for key, reference in references_in(job):
        if not _as_file(reference):
            name = name_of(reference)
            raise Refused(
                f"{key}: {name} exists only in this Python process, and the job runs in others. "
                f"Put it in a file and give FILE.py:{name}, or train here with compute.workers=1."
            )


def copy_into(run: Path, job: Job) -> None:
    """Copy the job's code files into a run's folder, and point the job at the copies."""

    def copy(reference: str, key: str) -> str:
        portable = _as_file(reference)
        if portable is None:
            return reference
        file, _, name = portable.rpartition(":")
        file = file.removesuffix(WITHHELD)
        source = _read(Path(file), key)
        relative = Path("code", _hash(source), Path(file).name)
        (run / relative).parent.mkdir(parents=True, exist_ok=True)
        (run / relative).write_bytes(source)
        return f"{relative}:{name}"

    replace_references(job, copy)


def replace_references(job: Job, replace: Callable[[str, str], str]) -> None:
    """Replace each code reference in the job, in place, by `replace(reference, job_key)`."""

    def replaced(value: str, key: str) -> str:
        return replace(value, key) if is_reference(value) else value

    job.task = job.task and replaced(job.task, "task")
    job.eval.metric = job.eval.metric and replaced(job.eval.metric, "eval.metric")
    if job.train.callbacks:
        job.train.callbacks = [replaced(each, "train.callbacks") for each in job.train.callbacks]
    if job.grpo:
        job.grpo.rewards = [replaced(each, "grpo.rewards") for each in job.grpo.rewards]


def withheld(reference: str, run: Path) -> str:
    """Mark a reference to a run's untrusted code, so that it can be copied but not loaded."""
    file, _, name = reference.rpartition(":")
    if not Path(file).is_relative_to(os.path.normpath(run.absolute())):
        file = str(run.absolute() / "code" / Path(file).name)  # so that no other file is copied
    return f"{file}{WITHHELD}:{name}"


def is_withheld(value: object) -> bool:
    """Return whether a value refers to untrusted code, which `load` refuses to execute."""
    return isinstance(value, str) and value.rpartition(":")[0].endswith(WITHHELD)


def fingerprint_of_copy(file: Path) -> str | None:
    """Return the hash that a run's copy of a code file must have, or None for other files.

    The hash is the name of the copy's folder, as in `code/HASH/rewards.py`.
    """
    return file.parent.name if re.search(r"/code/[0-9a-f]{32}$", file.parent.as_posix()) else None


def describe_error(error: BaseException) -> str:
    """Describe an exception in one line, with its place in the user's code if it has one."""
    cause = f"{type(error).__name__}: {first_line(error)}"
    files = {
        module.__file__ for name, module in [*sys.modules.items()] if name.startswith("_job_code_")
    }
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
    if not frames:
        return cause
    return f"{cause}, at {Path(frames[-1].filename).name}, line {frames[-1].lineno}"


def _as_file(reference: str) -> str | None:
    """Return a reference in the form `FILE.py:NAME`, or None if no file can supply the code."""
    if names_file(reference):
        return reference
    given, name = _objects.get(reference), name_of(reference)
    module_name = getattr(given, "__module__", None)
    # Executing the user's script once more would start the training once more.
    if module_name in (None, "__main__"):
        return None
    module = sys.modules.get(str(module_name))
    file = getattr(module, "__file__", None) or ""
    if getattr(module, name, None) is given and file.endswith(".py"):
        return f"{file}:{name}"
    return None


def _execute(file: Path, key: str) -> types.ModuleType:
    if file in _modules and not file.exists():  # a loaded model outlives its run's folder
        return _modules[file]
    source = _read(file, key)
    name = f"_job_code_{_hash(bytes(file) + source)}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(file)
    try:
        # From the bytes that were checked: an import might take a compiled file in their place.
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        cause = describe_error(error)
        del sys.modules[name]
        fix = "Correct the file"
        if isinstance(error, ImportError):
            fix = "The file is copied alone, so install what it imports, or move that into it"
        raise Refused(f"{key}: {file} can't be executed ({cause}). {fix}.") from None
    _modules[file] = module
    return module


def _read(file: Path, key: str) -> bytes:
    try:
        source = file.read_bytes()
    except OSError as error:
        raise Refused(f"{key}: {file} can't be read: {error.strerror}. Check the path.") from None
    if fingerprint_of_copy(file) not in (None, _hash(source)):
        raise Refused(
            f"{key}: {file} has changed since the run began. Restore it, or train a new run."
        )
    return source


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
