"""Workers watch each other through the run folder, so that a lost one is named and ends the run.

A thread in each worker writes a beat, reads its neighbours', and looks for anyone's fault.
"""

import faulthandler
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from filelock import FileLock

from tunewell.console import clock
from tunewell.files import read_json, write_json
from tunewell.hardware import machine
from tunewell.runs.endings import failure
from tunewell.runs.folder import RunFolder, is_locked

BEAT_SECONDS = 0.5
GRACE_SECONDS = 3  # for a worker to end by itself, before its watcher ends it


@dataclass
class Fault:
    message: str
    refused: bool = False
    time: float = 0.0
    lost: bool = False  # a worker went missing, rather than failing by itself
    out_of_memory: bool = False  # memory ran out, and the next attempt will take less

    @property
    def headline(self) -> str:
        return f"{self.message.partition('. ')[0]}."


def first_fault(folder: RunFolder) -> Fault | None:
    faults = []
    for file in folder.workers.glob("*.fault"):
        with suppress(OSError, ValueError, TypeError):
            faults.append(Fault(**read_json(file)))
    return min(faults, key=lambda fault: fault.time, default=None)


class Watch:
    def __init__(
        self,
        folder: RunFolder,
        rank: int,
        size: int,
        timeout: float,
        progress: Callable[[], tuple[int, int]],
    ) -> None:
        """`progress` gives the meetings that this worker has begun, and a count of its activity."""
        self._folder, self._rank, self._size = folder, rank, size
        self._timeout, self._progress = timeout, progress
        self._seen: dict[object, tuple[object, float]] = {}
        self._ended = threading.Event()
        self._own: Fault | None = None
        self.expects_progress = False  # loading and exporting may take any time

    @property
    def name(self) -> str:
        return f"Worker {self._rank} on {machine.node_name()}"

    def report(self, message: str, **kind: bool) -> None:
        self._own = self._own or Fault(message, time=time.time(), **kind)
        with suppress(OSError):  # the disk may be what failed
            write_json(self._folder.workers / f"{self._rank}.fault", asdict(self._own))

    def fault(self, wait: float = 0.0) -> Fault | None:
        deadline = time.monotonic() + wait
        while not (found := first_fault(self._folder) or self._own) and time.monotonic() < deadline:
            time.sleep(0.1)
        return found

    @contextmanager
    def running(self, give_up: Callable[[Fault], None]) -> Iterator[None]:
        """`give_up` records a fault that the worker itself is too stuck to notice."""
        thread = threading.Thread(target=self._watch, args=(give_up,), daemon=True)
        beat = self._folder.workers / f"{self._rank}.beat"
        with FileLock(beat.with_suffix(".lock")), beat.open("wb", buffering=0) as self._file:
            self._beat()
            thread.start()
            try:
                yield
            finally:
                self._ended.set()
                thread.join()
                with suppress(OSError):
                    beat.unlink()

    def _watch(self, give_up: Callable[[Fault], None]) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            self._beat()
            if not self.fault() and (cause := self._lost() or self._stuck()):
                self.report(failure(self._folder, cause), lost=True)
            if (fault := self.fault()) and not self._ended.wait(GRACE_SECONDS):
                with suppress(OSError), self._folder.log.open("a") as log:
                    print(f"{self.name} was ended here:", file=log, flush=True)
                    faulthandler.dump_traceback(log)
                give_up(fault)
                os._exit(1)

    def _beat(self) -> None:
        """In place and at one length, so that it needs no room on a full disk."""
        content = json.dumps([machine.node_name(), time.time(), *self._progress()])
        with suppress(OSError):
            os.pwrite(self._file.fileno(), content.ljust(256).encode(), 0)

    def _read(self, rank: int) -> list[Any] | None:
        try:
            return list(read_json(self._folder.workers / f"{rank}.beat"))
        except (OSError, ValueError):
            return None

    def _unchanged_for(self, key: object, value: object) -> float:
        """By this worker's clock alone, since those of two nodes may differ."""
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = value, time.monotonic()
        return time.monotonic() - self._seen[key][1]

    def _lost(self) -> str | None:
        for rank in {(self._rank + side) % self._size for side in (1, -1)} - {self._rank}:
            if beat := self._read(rank):
                lock, name = self._folder.workers / f"{rank}.lock", f"Worker {rank} on {beat[0]}"
                # One that ends by itself removes its beat before it lets go of its lock.
                if beat[0] == machine.node_name() and is_locked(lock) is False and self._read(rank):
                    return f"{name} died without a word, as when it is killed for lack of memory"
                if self._unchanged_for(rank, beat[1]) > self._timeout:
                    return f"{name} has been silent for {clock(self._timeout)} (compute.timeout)"
        return None

    def _stuck(self) -> str | None:
        idle = self._unchanged_for("own", (self._progress(), self.expects_progress))
        if not self.expects_progress or idle < self._timeout / 10:
            return None
        beats = {rank: beat for rank in range(self._size) if (beat := self._read(rank))}
        if self._unchanged_for("all", [beat[2:] for beat in beats.values()]) <= self._timeout:
            return None
        furthest = max(beat[2] for beat in beats.values())
        behind = [f"Worker {r} on {beat[0]}" for r, beat in beats.items() if beat[2] < furthest]
        who = f"{behind[0]} has kept the others waiting" if behind else "No worker has got on"
        return f"{who} for {clock(self._timeout)} (compute.timeout)"
