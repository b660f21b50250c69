"""Checkpoints, in one format for all engines: safetensors by parameter name, and JSON."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError
from torch import Tensor

from tunewell.console import warn
from tunewell.errors import Refused, first_line
from tunewell.files import atomic_folder, read_json, remove_folder, sync, write_json
from tunewell.models.weights import shards
from tunewell.models.weights.pieces import Joined
from tunewell.runs.folder import saved_steps

FORMAT = 3  # 2 had one writer and whole tensors; 1 also one file for each part, and no checksums
PARTS = ("weights", "optimizer")
OVERLAPPED_FROM = 2**25  # A checkpoint of this many bytes or more is completed in the background.
Named = Iterable[tuple[str, Tensor]]


@dataclass
class State:
    """What a run needs in order to resume, besides its weights and its optimizer state."""

    step: int = 0
    best_step: int | None = None
    best_scores: dict[str, float] | None = None
    evaluations_without_gain: int = 0
    loss_scale: float = 2.0**14  # under fp16
    owes_evaluation: bool = False  # A reward cut this step's evaluation short, so it is still due.


def _gather_alone(value: Any) -> list[Any]:
    return [value]


class Checkpoints:
    """Saves, rotates and loads a run's checkpoints. Each is either complete or absent.

    With several workers, each writes its shard, and the main one makes them a checkpoint.

    Args:
        folder: The run's `checkpoints/`.
        keep: How many checkpoints to keep, counting the newest and the best.
        rank: This worker's rank.
        gather: An all-gather of Python objects. A thread may call it while training goes on.
    """

    def __init__(
        self,
        folder: Path,
        keep: int,
        rank: int = 0,
        gather: Callable[[Any], list[Any]] = _gather_alone,
    ) -> None:
        self._folder = folder
        self._keep = keep
        self._rank = rank
        self._gather = gather
        self._pending: Future[None] | None = None

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def save(self, state: State, weights: Named, optimizer_state: Named) -> None:
        """Write a checkpoint of the trainable weights, the optimizer state and `state`.

        The tensors go straight to the system's file cache, which spares a copy in memory. A large
        checkpoint is then checksummed and synced while training goes on: see `finish`. No older
        checkpoint is removed until this one is complete.
        """
        self.finish()
        # Closing this stack renames the temporary folder, or removes it after an error.
        with ExitStack() as commit:
            temporary_name = None
            with self._all_or_none():
                if self._rank == 0:
                    temporary_name = commit.enter_context(atomic_folder(self.path(state.step))).name
            names = self._gather(temporary_name)
            temporary = self._folder / names[0]
            suffix = f"-worker-{self._rank}" if len(names) > 1 else ""
            files: list[Path] = []
            with self._all_or_none():
                for part, tensors in zip(PARTS, (weights, optimizer_state), strict=True):
                    files += shards.write(temporary, part + suffix, tensors)
            size = sum(file.stat().st_size for file in files)
            complete = partial(self._complete, commit.pop_all(), files, replace(state))
        if size >= OVERLAPPED_FROM:
            background = ThreadPoolExecutor(1)
            self._pending = background.submit(complete)
            background.shutdown(wait=False)
        else:
            complete()

    def _complete(self, commit: ExitStack, files: list[Path], state: State) -> None:
        """Checksum and sync this worker's files. Rank 0 then commits the checkpoint."""
        with commit:
            with self._all_or_none():
                local_checksums = {file.name: _checksum(file) for file in files}
                for file in files:
                    sync(file)
            checksums: dict[str, str] = {}
            for worker_checksums in self._gather(local_checksums):
                checksums |= worker_checksums
            if self._rank != 0:
                return
            record = {"format": FORMAT, **asdict(state), "checksums": checksums}
            write_json(files[0].with_name("state.json"), record)
        self.rotate(state)

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """Raise on every worker if the block fails to write on one, as on a full disk."""
        try:
            yield
        except (OSError, SafetensorError) as error:
            self._gather(first_line(error))
            raise
        failures = [failure for failure in self._gather(None) if failure]
        if failures:
            raise OSError(failures[0])

    def finish(self, *, wait: bool = True) -> None:
        """Wait for any background save to complete, and raise its error if it failed.

        With `wait=False`, return at once if it is not done yet.
        """
        pending = self._pending
        if pending and (wait or pending.done()):
            self._pending = None
            pending.result()

    def rotate(self, state: State) -> None:
        """Removes the oldest checkpoints beyond `keep`, but never the newest or the best."""
        needed = {state.step, state.best_step} - {None}
        older = [
            step for step in saved_steps(self._folder) if step not in needed and step < state.step
        ]
        room = max(0, self._keep - len(needed))
        for step in older[room:]:
            remove_folder(self.path(step))

    def load(self, step: int, part: str) -> Joined:
        """Open a checkpoint's "weights" or "optimizer" tensors lazily, across all its shards."""
        return Joined(sorted(self.path(step).glob(f"{part}*.safetensors")))

    def newest(self) -> State:
        """Return the state of the newest intact checkpoint, or step 0's if there is none.

        This also deletes unfinished and surplus checkpoints, so the caller must hold the run's
        lock.
        """
        for leftover in self._folder.glob(".step-*"):
            remove_folder(leftover)
        for step in saved_steps(self._folder):
            state = self.state(step)
            if state is None:
                warn(f"The checkpoint of step {step} is damaged.")
                continue
            if not self._has_best(state):
                warn(
                    f"The best checkpoint, of step {state.best_step}, is damaged. "
                    f"The model will be the best from step {step} on."
                )
                state.best_step = state.best_scores = None
            self.rotate(state)  # A crash may have cut the last rotation short.
            return state
        return State()

    def _has_best(self, state: State) -> bool:
        if state.best_step is None or state.best_step == state.step:
            return True
        return self.state(state.best_step, ("weights",)) is not None

    def state(self, step: int, parts: tuple[str, ...] = PARTS) -> State | None:
        """Returns a checkpoint's state, or None if a file of these parts is missing or damaged."""
        folder = self.path(step)
        try:
            stored = read_json(folder / "state.json")
            if stored.pop("format") > FORMAT:
                raise Refused(f"{folder} was written by a newer tunewell. Upgrade it.")
            checksums = stored.pop("checksums", {}).items()
            if not checksums:  # opening a file checks its header against its size, at least
                shards.Tensors(folder / f"{part}.safetensors" for part in parts)
            needed = [(name, expected) for name, expected in checksums if name.startswith(parts)]
            intact = all(_checksum(folder / name) == expected for name, expected in needed)
            if intact and stored["step"] == step:
                return State(**stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError):
            pass
        return None


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()
