"""Shows in a launcher the messages and bars that its worker relays."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tunewell.console import messages
from tunewell.console.progress import Bar
from tunewell.files.follow import Tail


class Replay:
    """Shows a worker's messages and progress bars in this process, as if they were its own.

    It follows the file to which the worker writes them under `relayed`.
    """

    def __init__(self, file: Path) -> None:
        file.touch()
        self._cleanup = ExitStack()
        self._tail = Tail(file)
        self._bars: dict[str, Bar] = {}

    def __enter__(self) -> "Replay":
        self._cleanup.enter_context(messages.without_transcript())  # the worker writes the log
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.catch_up()
            for bar in reversed(self._bars.values()):
                bar.stop()

    def catch_up(self) -> None:
        """Show what the worker has written since the last call."""
        for line in self._tail.new_lines():
            event = json.loads(line)
            if event["kind"] == "message":
                messages.emit(event["level"], event["text"])
            elif event["kind"] == "progress":
                self._bar(event).show(event["done"], event["text"])
            elif event["title"] in self._bars:
                self._bars.pop(event["title"]).stop()

    def _bar(self, event: dict[str, Any]) -> Bar:
        title = event["title"]
        if title not in self._bars:
            self._bars[title] = Bar(title, event["total"], first_line=event["first_line"])
            self._bars[title].start()
        return self._bars[title]
