"""The ways in which a command ends without success, and the wording they share."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "resource_exhausted", "bad_alloc",
                  "alloc_failed", "could not create a primitive")  # fmt: skip


class Refused(Exception):
    """The job or its data was refused. The message gives the cause and the fix."""


class Failed(Exception):
    """The run started and then failed. Its folder holds the log and the checkpoints."""


class Diverged(Exception):
    """The loss is no longer finite. The run that catches it says what was saved, and fails."""


class OutOfMemory(Exception):
    """Memory ran out where a step can't be repeated. An attempt with smaller passes may follow."""


class Interrupted(KeyboardInterrupt):
    """The run was told to stop, and `resume` continues it."""


def is_out_of_memory(error: BaseException) -> bool:
    """On any device. Few libraries have an exception of their own for it."""
    if isinstance(error, MemoryError):
        return True
    text = str(error).lower()
    return isinstance(error, RuntimeError | ValueError) and any(w in text for w in _OUT_OF_MEMORY)


def require_extra(name: str, user: str, library: str | None = None) -> None:
    """Most extras are named after the library that they bring."""
    # A folder of that name, such as wandb/, counts as a package without an origin.
    if not getattr(find_spec(library or name), "origin", None):
        raise Refused(f"{user} needs an extra: pip install 'tunewell[{name}]'.")


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word closest to a mistyped one, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def quoted(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:56]}...{text[-1]}"


def listed(values: Iterable[object], most: int = 12) -> str:
    """The first few of a user's values, for a message."""
    shown = [quoted(value) for value in values]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def first_line(error: BaseException) -> str:
    """The gist of a library's error."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
