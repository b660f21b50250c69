"""Sends remarks and warnings to the logger "tunewell", and a copy to the run's log.

A worker that a launcher started has no terminal. It relays its messages through a file, and the
launcher logs them (see `replay.py`).
"""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

from tunewell.console.formatting import printable


class _StandardError(logging.Handler):
    """Prints to the `sys.stderr` of the moment, which a notebook or a live bar replaces."""

    def emit(self, record: logging.LogRecord) -> None:
        print(_with_prefix(record.levelno, self.format(record)), file=sys.stderr, flush=True)


# This module is imported on first use, so a host program may have configured the logger by now.
logger = logging.getLogger("tunewell")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
if not logger.handlers:
    logger.addHandler(_StandardError())
    logger.propagate = False  # Otherwise logging.basicConfig would repeat each message.


class Transcript:
    """Holds the messages until the run has a folder, then writes through to its log."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._path: Path | None = None

    def attach(self, path: Path) -> None:
        """Append the lines so far, and all later ones, to a file."""
        self._path = path
        self.add(*self._lines)

    def add(self, *lines: str) -> None:
        """Append lines to the run's log, or buffer them until `attach` names its file."""
        if self._path is None:
            self._lines.extend(lines)
            return
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in lines)


class Relay:
    """Writes what a worker would show as JSON lines, for its launcher."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def send(self, kind: str, **fields: Any) -> None:
        """Write one event, such as a message or a progress update, as a line of JSON."""
        print(json.dumps({"kind": kind, **fields}), file=self._stream)


_transcript: ContextVar[Transcript | None] = ContextVar("transcript", default=None)
_muted: ContextVar[bool] = ContextVar("muted", default=False)
_relay: ContextVar[Relay | None] = ContextVar("relay", default=None)


def say(text: str) -> None:
    """Log a remark at the level INFO, and add it to the run's log.

    Example:
        say("Resuming from step 40.")
    """
    emit(logging.INFO, text)


def warn(text: str) -> None:
    """Log a warning, and add it to the run's log. Both show "Warning: " in front of it."""
    emit(logging.WARNING, text)


def log(text: str) -> None:
    """Add a line to the run's log only."""
    transcript = _transcript.get()
    if transcript and not is_muted():
        transcript.add(printable(text))


def emit(level: int, text: str) -> None:
    """Log or relay a message. The run's log gets it however the logger is configured."""
    if is_muted():
        return
    log(_with_prefix(level, text))
    relay = current_relay()
    if relay:
        relay.send("message", level=level, text=text)
    else:
        logger.log(level, printable(text))


def is_muted() -> bool:
    return _muted.get()


def current_relay() -> Relay | None:
    """Return the channel to this worker's launcher, or None outside a `relayed` block."""
    return _relay.get()


@contextmanager
def transcribed() -> Iterator[Transcript]:
    """Collect the block's messages for a run's log."""
    transcript = Transcript()
    with _set(_transcript, transcript):
        yield transcript


@contextmanager
def without_transcript() -> Iterator[None]:
    """Keep the block's messages out of the run's log."""
    with _set(_transcript, None):
        yield


@contextmanager
def muted() -> Iterator[None]:
    """Suppress messages and progress bars within the block.

    All workers but the first use this, since they would print the same messages.
    """
    with _set(_muted, True):
        yield


@contextmanager
def relayed(file: Path | None) -> Iterator[None]:
    """Redirect the block's messages and progress bars to a file that `Replay` shows.

    If `file` is None, they are discarded.
    """
    with Path(file or os.devnull).open("a", buffering=1) as stream, _set(_relay, Relay(stream)):
        yield


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _with_prefix(level: int, text: str) -> str:
    return f"Warning: {text}" if level == logging.WARNING else text
