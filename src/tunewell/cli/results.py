"""Keeps standard output for a command's results, which another program may be parsing.

Whatever else is printed goes to standard error: by a user's reward, metric, callback or task, by
a library, by native code or by a subprocess.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

STANDARD_OUTPUT = 1
STANDARD_ERROR = 2
_stream: TextIO | None = None  # the original standard output, once it is reserved
_owns_process = False


def claim_process() -> None:
    """Declares that this process runs one command and exits, so its descriptors may be changed."""
    global _owns_process
    _owns_process = True


def _reserve_descriptor() -> None:
    """Keep a copy of standard output for results, and redirect descriptor 1 to standard error.

    This is never undone, since threads, exit handlers and C's buffers write after a command ends.
    """
    global _stream
    sys.stdout.flush()
    _stream = os.fdopen(
        os.dup(STANDARD_OUTPUT), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors
    )
    os.dup2(STANDARD_ERROR, STANDARD_OUTPUT)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


@contextmanager
def reserved() -> Iterator[None]:
    """Send all that the block prints to standard error, except for results passed to `show`."""
    global _stream
    if _owns_process and sys.stdout is sys.__stdout__ and sys.stdout and sys.stderr:
        if _stream is None:
            _reserve_descriptor()
        yield
        return
    # Another program has called the command, and will want its standard output back.
    earlier, _stream = _stream, sys.stdout
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _stream = earlier


def show(text: object = "", end: str = "\n") -> None:
    """Prints a result. It is flushed at once, while a failure can still be reported."""
    stream = _stream or sys.stdout
    try:
        print(text, end=end, file=stream, flush=True)
    except OSError:
        # Drop what is unwritten, or Python would try again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def go_to_terminal() -> bool:
    """Return whether results go to a terminal, rather than to a file or a pipe."""
    stream = _stream or sys.stdout
    return stream is not None and stream.isatty()
