"""Keeps a "mirror": a local copy of a Ray run's small files, where its folder isn't mounted.

The Ray job's driver prints the files' changes, and the user's machine reads them from its output.

A line of the log is "| TEXT". An event is "@ " and a JSON list, which starts with its kind:

    ["arrived", MOUNTED]        the run is on the cluster's storage
    ["accepted", LOG_SIZE]      its job has passed the checks
    ["refused", MESSAGE]        it has not
    ["metrics", OFFSET, TEXT]   metrics.jsonl holds TEXT from OFFSET on
    ["file", NAME, TEXT]        one of `FILES` has changed
"""

import json
import os
from contextlib import suppress
from typing import Any, BinaryIO

from tunewell.files import atomic_write
from tunewell.files.follow import Tail
from tunewell.job.trackers import TRACKERS
from tunewell.runs.folder import RunFolder

FILES = (
    "job.yaml",
    "setup.json",
    "evaluation.json",
    "before.json",
    "outcomes.json",
    "errors.jsonl",
    "summary.json",
    *(f"{name}.json" for name in TRACKERS),
    "status.json",  # last, so that it never runs ahead of the others
)


def send_event(*parts: Any) -> None:
    """Print one event, a kind and its values, for the user's machine to read from Ray."""
    print("@", json.dumps(parts), flush=True)


class MirrorWriter:
    """Prints what changes in a run's folder. It runs on the cluster.

    Without `with_files`, for a folder that the user's machine mounts, it prints only the new log.
    """

    def __init__(self, folder: RunFolder, with_files: bool) -> None:
        self._folder = folder
        self._with_files = with_files
        self._log = Tail(folder.log, 0 if with_files else folder.log_size())
        self._metrics = Tail(folder.metrics_file)
        self._held_metrics: BinaryIO | None = None
        self._sent_lines: dict[str, list[str]] = {}

    def send_changes(self) -> None:
        """Print the log lines, metrics and files that have changed since the last call."""
        # These are read first and sent last, so that the status isn't ahead of the log.
        changed_files = self._changed_files() if self._with_files else {}
        with suppress(OSError):
            for line in self._log.new_lines():
                print("|", line.decode(errors="replace").removesuffix("\n").replace("\r", " "))
        if self._with_files and self._folder.metrics_file.exists():
            self._send_metrics()
        for name, content in changed_files.items():
            send_event("file", name, content)
        print(end="", flush=True)

    def _changed_files(self) -> dict[str, str]:
        changed = {}
        for name in FILES:
            with suppress(OSError):
                content = (self._folder.path / name).read_text(encoding="utf-8")
                # A new heartbeat alone is not worth sending.
                lines = [line for line in content.splitlines() if '"heartbeat"' not in line]
                if self._sent_lines.get(name) != lines:
                    self._sent_lines[name] = lines
                    changed[name] = content
        return changed

    def _send_metrics(self) -> None:
        """Send the new lines of the run's metrics file to the mirror.

        A resumed run replaces that file with a shorter one, which is then sent from its start.
        """
        path, held = self._folder.metrics_file, self._held_metrics
        is_new_file = held is None or os.fstat(held.fileno()).st_ino != path.stat().st_ino
        if is_new_file:
            if held:
                held.close()
            self._held_metrics = path.open("rb")  # so that no later file gets its inode
            self._metrics = Tail(path)
        offset = self._metrics.offset
        text = ""
        with suppress(OSError):
            for line in self._metrics.new_lines():
                text += line.decode()
        if text or is_new_file:
            send_event("metrics", offset, text)


def events(output: str) -> list[list[Any]]:
    """Returns the events in a driver's output, each as its kind followed by its values."""
    return [json.loads(line[2:]) for line in _complete_lines(output) if line.startswith("@ [")]


def reflect(output: str, folder: RunFolder) -> None:
    """Update the local copy of a run's files from the whole output of its Ray job.

    This runs on the user's machine.
    """
    files = {}
    metrics = ""
    for kind, *values in events(output):
        if kind == "metrics":
            offset, text = values
            metrics = metrics[:offset] + text
        elif kind == "file":
            name, text = values
            files[name] = text
    if "status.json" not in files:
        return  # the first report is still on its way

    log = "".join(f"{line[2:]}\n" for line in _complete_lines(output) if line.startswith("| "))
    contents = {"log.txt": log, "metrics.jsonl": metrics}
    # Only the names that we know, so that the cluster can't write anywhere else.
    contents |= {name: files[name] for name in FILES if name in files}
    for name, text in contents.items():
        file = folder.path / name
        content = text.encode()
        if not file.exists() or file.read_bytes() != content:
            with atomic_write(file) as temporary:
                temporary.write_bytes(content)


def _complete_lines(output: str) -> list[str]:
    return output.split("\n")[:-1]
