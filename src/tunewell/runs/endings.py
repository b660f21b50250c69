"""Records how a training process has ended, and builds the messages that tell the user."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunewell.console import log, say, shell_word, short_path
from tunewell.errors import (
    BadReward,
    Diverged,
    Failed,
    Interrupted,
    OutOfMemory,
    Refused,
    first_line,
)
from tunewell.runs.folder import RunFolder, saved_steps


@contextmanager
def recorded(folder: RunFolder) -> Iterator[None]:
    """Write into the run's status whether the block succeeded, failed or was stopped.

    The caller must hold the run's lock. Any error is raised again as `Interrupted`, `Refused` or
    `Failed`.
    """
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
            if isinstance(error, Failed):
                log(message)
            else:
                log(f"{traceback.format_exc()}{message}")
        raise Failed(message) from error
    folder.set_status(state="succeeded")


def explained(error: Exception, folder: RunFolder, who: str = "The run") -> str:
    """Returns the message for an error that ended training: its cause, what is saved, the fix."""
    saved = _saved_steps_sentence(folder)
    if isinstance(error, BadReward):
        return (
            f"{error}. {saved} Go on with: {_resume_command(folder)}, and for a corrected function "
            "add 'grpo.rewards=[...]'."
        )
    if isinstance(error, Failed | Refused):
        return str(error)
    if isinstance(error, OutOfMemory):
        return f"{error}. {saved} If nothing starts it again: {_resume_command(folder)}"
    if isinstance(error, Diverged):
        return f"{error}; no such weights were saved. {saved} {_after_divergence(folder)}"
    if _is_disk_full(error):
        return (
            f"The disk that holds {short_path(folder.path)} is full. {saved} "
            f"Free some space, then go on with: {_resume_command(folder)}"
        )
    return failure(folder, f"{who} failed: {type(error).__name__}: {first_line(error)}")


def _after_divergence(folder: RunFolder) -> str:
    """Returns the advice for a run that diverged. It names only precisions that could help."""
    advice = "Train again with a lower train.learning_rate"
    precision = (folder.read_setup().hardware or {}).get("precision")
    if precision == "fp16":
        return f"{advice}, or resume with compute.precision=fp32 or bf16."
    if precision == "bf16":
        return f"{advice}, or resume with compute.precision=fp32."
    return f"{advice}."


def _is_disk_full(error: Exception) -> bool:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return True
    return "No space left" in str(error) or "quota exceeded" in str(error)


def diagnosis(folder: RunFolder, start: int) -> str:
    """Return lines that explain any known errors in the log from byte `start` on, or ""."""
    from tunewell.diagnosis import logs

    with suppress(Refused):
        causes = logs.causes([folder.log], start)
        if causes:
            return logs.worded(causes) + "\n"
    return ""


@contextmanager
def diagnosed(folder: RunFolder) -> Iterator[None]:
    """If the block raises `Failed`, first print any known causes found in the attempt's log."""
    try:
        yield
    except Failed:
        with suppress(OSError, Refused):  # the disk may be what failed
            causes = diagnosis(folder, folder.read_status().log_start)
            if causes:
                say(causes.rstrip())
        raise


def stopped(folder: RunFolder) -> str:
    """Returns the message for a run that was told to stop."""
    return f"Stopped. {_saved_steps_sentence(folder)} Go on with: {_resume_command(folder)}"


def failure(folder: RunFolder, cause: str) -> str:
    """Returns the message for a run that failed. `cause` is a sentence without its full stop."""
    return (
        f"{cause}. The details are in {short_path(folder.log)}. {_saved_steps_sentence(folder)} "
        f"Once the cause is gone, go on with: {_resume_command(folder)}"
    )


def _saved_steps_sentence(folder: RunFolder) -> str:
    step = max(saved_steps(folder.checkpoints), default=None)
    if step:
        return f"The steps up to {step:,} are saved."
    if any(folder.folds.glob("fold-*")):
        return "The progress of the folds is saved."
    return "No step is saved yet."


def _resume_command(folder: RunFolder) -> str:
    return f"tunewell resume {shell_word(folder.path)}"
