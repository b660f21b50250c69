"""Writes texts, paths, times and metrics the way that messages show them."""

import os
import re
import shlex
from pathlib import Path

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that text from a data file can't steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def short_path(path: str | Path) -> str:
    """Drop the working folder from the start of a path."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")


def shell_word(path: str | Path) -> str:
    """Shorten and quote a path, for a command that the user may paste."""
    return shlex.quote(short_path(path))


def clock(seconds: float) -> str:
    """Write a duration, as in 2:05 or 1:02:05."""
    minutes, second = divmod(round(seconds), 60)
    hour, minute = divmod(minutes, 60)
    if hour:
        return f"{hour}:{minute:02}:{second:02}"
    return f"{minute}:{second:02}"


def format_metrics(values: dict[str, float]) -> str:
    """Write metrics, as in "loss 0.3100, accuracy 0.9000"."""
    return ", ".join(f"{name} {value:.4f}" for name, value in values.items())
