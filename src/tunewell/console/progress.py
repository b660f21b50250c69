"""Progress bars, for a terminal, a notebook, a log file or a worker's launcher."""

import html
import logging
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tunewell.console import messages, notebook

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_UPDATES = 0.5


class Bar:
    """A live bar on a terminal or in a notebook; elsewhere a plain line every few seconds.

    Args:
        title: What is being done.
        total: The amount at which the bar is full.
        first_line: Whether the first update gives a line at once.
        drawn: False for plain lines even on a terminal.

    Example:
        with Bar("Training", 100) as bar:
            bar.show(1, "step 1/100")
    """

    def __init__(
        self, title: str, total: float, *, first_line: bool = False, drawn: bool = True
    ) -> None:
        self._title = title
        self._total = total
        self._first_line = first_line
        self._relay = None if messages.is_muted() else messages.current_relay()
        self._was_updated = False
        self._next_update = 0.0
        self._next_line = time.monotonic()
        if not first_line:
            self._next_line += SECONDS_BETWEEN_LINES

        console = Console(stderr=True, force_jupyter=False)
        self._cell: notebook.Output | None = None
        self._on_terminal = False
        if drawn and not messages.is_muted() and messages.logger.isEnabledFor(logging.INFO):
            if notebook.is_here():
                self._cell = notebook.Output()
            else:
                self._on_terminal = console.is_terminal and not console.is_dumb_terminal
        self._progress = Progress(
            TextColumn(title),
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
        )
        self._task = self._progress.add_task("", total=total)

    def __enter__(self) -> "Bar":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._on_terminal:
            self._progress.start()

    def stop(self) -> None:
        """Remove the bar."""
        if self._on_terminal:
            self._progress.stop()
        if self._cell:
            self._cell.show("", "")
        if self._relay and self._was_updated:
            self._relay.send("progress ends", title=self._title)

    def show(self, done: float, text: str) -> None:
        """Move the bar to `done`, with a text beside it."""
        self._progress.update(self._task, completed=done, description=text)
        now = time.monotonic()
        line = f"{self._title}: {text}"
        if now >= self._next_line:
            self._next_line = now + SECONDS_BETWEEN_LINES
            if self._on_terminal or self._cell or self._relay:
                messages.log(line)
            else:
                messages.say(line)

        if now < self._next_update:
            return
        self._next_update = now + SECONDS_BETWEEN_UPDATES
        self._was_updated = True
        if self._cell:
            bar = f'<progress value="{done}" max="{self._total}"></progress>'
            self._cell.show(f"{bar} {html.escape(line)}", line)
        if self._relay:
            self._relay.send(
                "progress",
                title=self._title,
                total=self._total,
                first_line=self._first_line,
                done=done,
                text=text,
            )
