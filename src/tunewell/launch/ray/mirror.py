"""A run's small files travel as its driver's output, to a machine that doesn't mount its folder.

A line of the log is "| TEXT". An event is "@ " and a JSON list, which starts with its kind.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from tunewell.files import atomic_write
from tunewell.runs.folder import RunFolder

# The status comes last, so that it never runs ahead of the others.
FILES = ("job.yaml", "setup.json", "evaluation.json", "before.json", "summary.json",
         "mlflow.json", "wandb.json", "tensorboard.json", "hub.json", "status.json")  # fmt: skip


def event(*parts: Any) -> None:
    print("@", json.dumps(parts), flush=True)


class MirrorWriter:
    """On the cluster."""

    def __init__(self, folder: RunFolder, with_files: bool) -> None:
        self._folder, self._with_files = folder, with_files
        self._log_size = 0 if with_files else folder.log_size()
        self._metrics: BinaryIO | None = None  # held open, so that no new file gets its inode
        self._metrics_size = 0
        self._told: dict[str, Any] = {}

    def tell(self) -> None:
        changed = {}
        for name in FILES if self._with_files else ():
            with suppress(OSError):
                content = (self._folder.path / name).read_text(encoding="utf-8")
                gist = [line for line in content.splitlines() if '"heartbeat"' not in line]
                if self._told.get(name) != gist:
                    self._told[name], changed[name] = gist, content
        new = _whole_lines(self._folder.log, self._log_size)
        self._log_size += len(new)
        for line in new.decode(errors="replace").replace("\r", " ").split("\n")[:-1]:
            print("|", line)
        if self._with_files and (file := self._folder.path / "metrics.jsonl").exists():
            held = self._metrics
            if rewound := not held or os.fstat(held.fileno()).st_ino != file.stat().st_ino:
                if held:
                    held.close()
                self._metrics, self._metrics_size = file.open("rb"), 0
            if (new := _whole_lines(file, self._metrics_size)) or rewound:
                event("metrics", self._metrics_size, new.decode())
            self._metrics_size += len(new)
        for name, content in changed.items():
            event("file", name, content)
        print(end="", flush=True)


def _whole_lines(file: Path, start: int) -> bytes:
    with suppress(OSError), file.open("rb") as stream:
        stream.seek(start)
        content = stream.read()
        return content[: content.rfind(b"\n") + 1]
    return b""


def events(output: str) -> list[list[Any]]:
    return [json.loads(line[2:]) for line in output.split("\n")[:-1] if line.startswith("@ [")]


def reflect(output: str, folder: RunFolder) -> None:
    """On the user's machine. The same output always gives the same files."""
    files, metrics = {}, ""
    for kind, *parts in events(output):
        if kind == "metrics":
            metrics = metrics[: parts[0]] + parts[1]
        elif kind == "file" and parts[0] in FILES:
            files[parts[0]] = parts[1]
    if "status.json" in files:
        log = "".join(f"{line[2:]}\n" for line in output.split("\n")[:-1] if line.startswith("| "))
        files |= {"log.txt": log, "metrics.jsonl": metrics}
        for name in filter(files.__contains__, ("log.txt", "metrics.jsonl", *FILES)):
            file, content = folder.path / name, files[name].encode()
            if not file.exists() or file.read_bytes() != content:
                with atomic_write(file) as temporary:
                    temporary.write_bytes(content)
