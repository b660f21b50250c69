"""Workers watch each other through the run folder, so that a lost one is named and ends the run.

A thread in each worker writes a heartbeat, reads those of the neighbouring ranks, and looks for
a "fault": a file in which any worker has reported an error.
"""

import faulthandler
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import NamedTuple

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
    """Why a worker can't go on. It is written to a file, so that all end with the same message."""

    message: str
    refused: bool = False
    time: float = 0.0
    lost: bool = False  # a worker went missing, rather than failing by itself
    out_of_memory: bool = False  # memory ran out, and the next attempt will take less

    @property
    def headline(self) -> str:
        """The message's first sentence."""
        return f"{self.message.partition('. ')[0]}."


def first_fault(folder: RunFolder) -> Fault | None:
    """Return the earliest error that a worker reported, which caused any others, or None."""
    faults = []
    for file in folder.workers.glob("*.fault"):
        with suppress(OSError, ValueError, TypeError):
            faults.append(Fault(**read_json(file)))
    return min(faults, key=lambda fault: fault.time, default=None)


class _Beat(NamedTuple):
    node: str
    time: float
    collectives: int  # how many collectives the worker has entered
    activity: int  # a count that rises while it computes


class Watch:
    """One worker's watchdog, which ends it if another worker fails, dies or hangs.

    Args:
        folder: The run, whose `.workers/` holds the heartbeats and the faults.
        rank: This worker's rank.
        size: The world size.
        timeout: Seconds of silence, or without progress, after which the run fails.
        progress: Returns how many collectives this worker has entered, and a count of its activity.
    """

    def __init__(
        self,
        folder: RunFolder,
        rank: int,
        size: int,
        timeout: float,
        progress: Callable[[], tuple[int, int]],
    ) -> None:
        self._folder = folder
        self._rank = rank
        self._world_size = size
        self._timeout = timeout
        self._progress = progress
        self._last_values: dict[object, object] = {}
        self._changed_at: dict[object, float] = {}
        self._ended = threading.Event()
        self._local_fault: Fault | None = None
        self.expects_progress = False  # loading and exporting may take any time

    @property
    def name(self) -> str:
        return f"Worker {self._rank} on {machine.node_name()}"

    def report(self, message: str, **flags: bool) -> None:
        """Write this worker's first error where the others see it. `flags` go to `Fault`."""
        if self._local_fault is None:
            self._local_fault = Fault(message, time=time.time(), **flags)
        with suppress(OSError):  # the disk may be what failed
            write_json(self._folder.workers / f"{self._rank}.fault", asdict(self._local_fault))

    def fault(self, wait: float = 0.0) -> Fault | None:
        """Return the first error of any worker, waiting up to `wait` seconds, or None."""
        deadline = time.monotonic() + wait
        while True:
            fault = first_fault(self._folder) or self._local_fault
            if fault or time.monotonic() >= deadline:
                return fault
            time.sleep(0.1)

    @contextmanager
    def running(self, give_up: Callable[[Fault], None]) -> Iterator[None]:
        """Run the watchdog thread during the block.

        If any worker fails and this one is too stuck to leave the block, the thread calls `give_up`
        to record the error, and then ends the process.
        """
        thread = threading.Thread(target=self._watch, args=(give_up,), daemon=True)
        path = self._folder.workers / f"{self._rank}.beat"
        with FileLock(path.with_suffix(".lock")), path.open("wb", buffering=0) as beat_file:
            self._beat_file = beat_file
            self._write_beat()
            thread.start()
            try:
                yield
            finally:
                self._ended.set()
                thread.join()
                with suppress(OSError):
                    path.unlink()

    def _watch(self, give_up: Callable[[Fault], None]) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            self._write_beat()
            if not self.fault():
                cause = self._find_lost_neighbour() or self._find_hang()
                if cause:
                    self.report(failure(self._folder, cause), lost=True)
            fault = self.fault()
            if fault and not self._ended.wait(GRACE_SECONDS):
                with suppress(OSError), self._folder.log.open("a") as log:
                    print(f"{self.name} was ended here:", file=log, flush=True)
                    faulthandler.dump_traceback(log)
                give_up(fault)
                os._exit(1)

    def _write_beat(self) -> None:
        """Overwrite the heartbeat in place at a fixed length, which works on a full disk."""
        content = json.dumps(_Beat(machine.node_name(), time.time(), *self._progress()))
        with suppress(OSError):
            os.pwrite(self._beat_file.fileno(), content.ljust(256).encode(), 0)

    def _read_beat(self, rank: int) -> _Beat | None:
        try:
            return _Beat(*read_json(self._folder.workers / f"{rank}.beat"))
        except (OSError, ValueError, TypeError):
            return None

    def _seconds_unchanged(self, key: object, value: object) -> float:
        """Return how long `key` has had `value`, by the local clock, as nodes' clocks differ."""
        if key not in self._last_values or self._last_values[key] != value:
            self._last_values[key] = value
            self._changed_at[key] = time.monotonic()
        return time.monotonic() - self._changed_at[key]

    def _find_lost_neighbour(self) -> str | None:
        neighbours = {(self._rank + side) % self._world_size for side in (1, -1)} - {self._rank}
        for rank in neighbours:
            beat = self._read_beat(rank)
            if beat is None:
                continue
            name = f"Worker {rank} on {beat.node}"
            if beat.node == machine.node_name() and self._has_died(rank):
                return f"{name} died without a word, as when it is killed for lack of memory"
            if self._seconds_unchanged(rank, beat.time) > self._timeout:
                return f"{name} has been silent for {clock(self._timeout)} (compute.timeout)"
        return None

    def _has_died(self, rank: int) -> bool:
        """Return whether a worker on this node has died without cleaning up.

        A worker that ends by itself removes its heartbeat before it releases its lock.
        """
        is_released = is_locked(self._folder.workers / f"{rank}.lock") is False
        return is_released and self._read_beat(rank) is not None

    def _find_hang(self) -> str | None:
        idle = self._seconds_unchanged("this worker", (self._progress(), self.expects_progress))
        if not self.expects_progress or idle < self._timeout / 10:
            return None  # Returning early spares reading every worker's file.

        beats = {}
        for rank in range(self._world_size):
            beat = self._read_beat(rank)
            if beat:
                beats[rank] = beat
        progress = [(beat.collectives, beat.activity) for beat in beats.values()]
        if self._seconds_unchanged("all workers", progress) <= self._timeout:
            return None

        duration = f"for {clock(self._timeout)} (compute.timeout)"
        furthest = max(beat.collectives for beat in beats.values())
        for rank, beat in beats.items():
            if beat.collectives < furthest:
                return f"Worker {rank} on {beat.node} has kept the others waiting {duration}"
        return f"No worker has made progress {duration}"
