"""Reads a chat's messages from the terminal, and prints the replies as they stream."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tunewell.cli import results
from tunewell.console import printable
from tunewell.errors import Refused


def talk(answer: Callable[..., Iterator[str]]) -> None:
    """Pass each line of standard input to `answer`, and print its pieces, until the input ends.

    A line `/image FILE` adds that image to the next message.
    """
    images: list[Path] = []
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing)
    while True:
        try:
            message = input("> " if at_terminal else "")
        except (EOFError, KeyboardInterrupt):
            return
        if not message.strip():
            continue
        if message.startswith("/image "):
            images.append(Path(message.removeprefix("/image ").strip(" '\"")).expanduser())
            continue
        shown = images
        images = []
        try:
            with suppress(KeyboardInterrupt):
                for piece in answer(message, shown):
                    results.show(printable(piece), end="")
        except Refused as error:
            if not at_terminal:
                raise
            print(error, file=sys.stderr)
        results.show()
