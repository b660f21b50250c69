"""Records how an attempt ends, and words it for the user."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunewell.console import log, say, shell_word, short_path
from tunewell.errors import Diverged, Failed, Interrupted, OutOfMemory, Refused, first_line
from tunewell.runs.folder import RunFolder, saved_steps


@contextmanager
def recorded(folder: RunFolder) -> Iterator[None]:
    """The caller owns the folder."""
    try:
        yield
    except KeyboardInterrupt:
        state = "cancelled" if folder.stop_request() == "cancel" else "interrupted"
        with suppress(OSError):
            folder.set_status(state=state)
            log(stopped(folder))
        raise Interrupted(stopped(folder)) from None
    except Refused as error:
        folder.set_status(state="failed", reason=str(error))
        raise
    except Exception as error:
        message = explained(error, folder)
        with suppress(OSError):  # the disk may be what failed
            folder.set_status(state="failed", reason=message)
            log(message if isinstance(error, Failed) else f"{traceback.format_exc()}{message}")
        raise Failed(message) from error
    folder.set_status(state="succeeded")


def explained(error: Exception, folder: RunFolder, who: str = "The run") -> str:
    if isinstance(error, Failed | Refused):
        return str(error)
    if isinstance(error, OutOfMemory):
        return f"{error}. {_saved(folder)} If nothing starts it again: {_again(folder)}"
    if isinstance(error, Diverged):
        return (
            f"{error}; no such weights were saved. {_saved(folder)} Train again with a lower "
            "train.learning_rate, or resume with compute.precision=fp32 (after fp16: or bf16)."
        )
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(
        words in str(error) for words in ("No space left", "quota exceeded")
    ):
        return (
            f"The disk that holds {short_path(folder.path)} is full. {_saved(folder)} "
            f"Free some space, then go on with: {_again(folder)}"
        )
    return failure(folder, f"{who} failed: {type(error).__name__}: {first_line(error)}")


def diagnosis(folder: RunFolder, start: int) -> str:
    """What the log shows of a failure, as lines to stand before its message."""
    from tunewell.diagnosis import logs

    with suppress(Refused):
        if found := logs.causes([folder.log], start):
            return logs.worded(found) + "\n"
    return ""


@contextmanager
def diagnosed(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Failed:
        with suppress(OSError):  # the disk may be what failed
            if found := diagnosis(folder, folder.read("status").get("log_start", 0)):
                say(found.rstrip())
        raise


def stopped(folder: RunFolder) -> str:
    return f"Stopped. {_saved(folder)} Go on with: {_again(folder)}"


def failure(folder: RunFolder, cause: str) -> str:
    return (
        f"{cause}. The details are in {short_path(folder.log)}. {_saved(folder)} "
        f"Once the cause is gone, go on with: {_again(folder)}"
    )


def _saved(folder: RunFolder) -> str:
    step = max(saved_steps(folder.checkpoints), default=None)
    return f"The steps up to {step:,} are saved." if step else "No step is saved yet."


def _again(folder: RunFolder) -> str:
    return f"tunewell resume {shell_word(folder.path)}"
