"""What the user sees on standard error: remarks, warnings and progress. A run's log gets a copy."""

import html
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tunewell.console import notebook

SECONDS_BETWEEN_LINES = 10
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Transcript:
    """Holds what was said until the run has a folder, then writes through to its log."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._path: Path | None = None

    def attach(self, path: Path) -> None:
        self._path = path
        self.add(*self._lines)

    def add(self, *lines: str) -> None:
        if self._path is None:
            self._lines.extend(lines)
            return
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in lines)


_transcript: ContextVar[Transcript | None] = ContextVar("transcript", default=None)
_muted: ContextVar[bool] = ContextVar("muted", default=False)
_relay: ContextVar[Callable[..., None] | None] = ContextVar("relay", default=None)


@contextmanager
def transcribed() -> Iterator[Transcript]:
    transcript = Transcript()
    token = _transcript.set(transcript)
    try:
        yield transcript
    finally:
        _transcript.reset(token)


@contextmanager
def muted() -> Iterator[None]:
    """For all workers but the first, which would say the same."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


@contextmanager
def relayed(file: Path | None) -> Iterator[None]:
    """For a worker, which has no terminal: what it would show goes to a file, for `Replay`."""
    with Path(file or os.devnull).open("a", buffering=1) as stream:
        token = _relay.set(lambda *event: print(json.dumps(event), file=stream))
        try:
            yield
        finally:
            _relay.reset(token)


def printable(text: str) -> str:
    """Text from a data file must not steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def log(text: str) -> None:
    """Adds a line to the run's log only."""
    if (transcript := _transcript.get()) and not _muted.get():
        transcript.add(printable(text))


def say(text: str) -> None:
    log(text)
    if not _muted.get():
        (_relay.get() or _print)(text)


def _print(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"Warning: {text}")


def short_path(path: str | Path) -> str:
    """A path as short as the working folder allows."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")


def shell_word(path: str | Path) -> str:
    """A path for a command that the user may paste."""
    return shlex.quote(short_path(path))


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hour, minute = divmod(minutes, 60)
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def figures(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in values.items())


class Bar:
    """A live bar on a terminal or in a notebook; elsewhere a plain line every few seconds."""

    def __init__(
        self, title: str, total: float, *, first_line: bool = False, drawn: bool = True
    ) -> None:
        console = Console(stderr=True, force_jupyter=False)
        self._title, self._total = title, total
        self._relay = None if _muted.get() else _relay.get()
        drawn = drawn and not _muted.get()
        self._cell = notebook.Output() if drawn and notebook.is_here() else None
        self._live = (
            drawn and not self._cell and console.is_terminal and not console.is_dumb_terminal
        )
        self._about, self._next_relay, self._next_drawing = (title, total, first_line), 0.0, 0.0
        self._next_line = time.monotonic() + (0 if first_line else SECONDS_BETWEEN_LINES)
        self._bar = Progress(
            TextColumn(title),
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> "Bar":
        if self._live:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._live:
            self._bar.stop()
        if self._cell:
            self._cell.show("", "")
        if self._relay and self._next_relay:
            self._relay(self._about, None, None)

    def show(self, done: float, text: str) -> None:
        self._bar.update(self._task, completed=done, description=text)
        now, line = time.monotonic(), f"{self._title}: {text}"
        if now >= self._next_line:
            self._next_line = now + SECONDS_BETWEEN_LINES
            (log if self._live or self._cell or self._relay else say)(line)
        if self._cell and now >= self._next_drawing:
            self._next_drawing = now + 0.5
            bar = f'<progress value="{done}" max="{self._total}"></progress>'
            self._cell.show(f"{bar} {html.escape(line)}", line)
        if self._relay and now >= self._next_relay:
            self._next_relay = now + 0.5
            self._relay(self._about, done, text)


class Replay:
    """Shows what a worker relays, as if this process had said it."""

    def __init__(self, file: Path) -> None:
        file.touch()
        self._stream, self._rest = file.open(encoding="utf-8"), ""
        self._bars: dict[str, Bar] = {}

    def __enter__(self) -> "Replay":
        self._token = _transcript.set(None)  # the worker writes the log
        return self

    def __exit__(self, *_: object) -> None:
        self.catch_up()
        for bar in reversed(self._bars.values()):
            bar.__exit__(None, None, None)
        self._stream.close()
        _transcript.reset(self._token)

    def catch_up(self) -> None:
        *lines, self._rest = (self._rest + self._stream.read()).split("\n")
        for event in map(json.loads, lines):
            if len(event) == 1:
                say(event[0])
                continue
            (title, total, first_line), done, text = event
            if title not in self._bars:
                self._bars[title] = Bar(title, total, first_line=first_line).__enter__()
            if done is None:
                self._bars.pop(title).__exit__(None, None, None)
            else:
                self._bars[title].show(done, text)
