"""Checkpoints: safetensors and JSON, keyed by parameter name, whole or absent. No engine's own."""

import hashlib
from collections import ChainMap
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
OVERLAPPED_FROM = 2**25  # bytes
Named = Iterable[tuple[str, Tensor]]


@dataclass
class State:
    """With the weights and the optimizer's slots, all that a run needs to go on."""

    step: int = 0
    best_step: int | None = None
    best_scores: dict[str, float] | None = None
    evaluations_without_gain: int = 0
    loss_scale: float = 2.0**14  # under fp16


class Checkpoints:
    """With several workers, each writes its share, and the first makes them a checkpoint."""

    def __init__(
        self,
        folder: Path,
        keep: int,
        rank: int = 0,
        gather: Callable[[Any], list[Any]] = lambda value: [value],
    ) -> None:
        """`gather` gives every worker's value, and must bear being called beside training."""
        self._folder, self._keep, self._rank, self._gather = folder, keep, rank, gather
        self._unfinished: Future[None] | None = None

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def save(self, state: State, weights: Named, slots: Named) -> None:
        """Hands the tensors to the system's file cache, which spares a copy of our own.

        A large checkpoint is then summed and synced while training goes on: see `finish`.
        Nothing is rotated out until it is whole.
        """
        self.finish()
        with ExitStack() as drafting:
            name = None
            with self._all_or_none():
                if self._rank == 0:
                    name = drafting.enter_context(atomic_folder(self.path(state.step))).name
            name, *others = self._gather(name)
            suffix = f"-worker-{self._rank}" if others else ""
            with self._all_or_none():
                files = [
                    file
                    for part, tensors in zip(PARTS, (weights, slots), strict=True)
                    for file in shards.write(self._folder / name, part + suffix, tensors)
                ]
            large = sum(file.stat().st_size for file in files) >= OVERLAPPED_FROM
            rest = partial(self._complete, drafting.pop_all(), files, replace(state))
        if large:
            helper = ThreadPoolExecutor(1)
            self._unfinished = helper.submit(rest)
            helper.shutdown(wait=False)
        else:
            rest()

    def _complete(self, drafting: ExitStack, files: list[Path], state: State) -> None:
        with drafting:
            with self._all_or_none():
                own = {file.name: _checksum(file) for file in files}
                for file in files:
                    sync(file)
            checksums = dict(ChainMap(*self._gather(own)))
            if self._rank != 0:
                return
            record = {"format": FORMAT} | asdict(state) | {"checksums": checksums}
            write_json(files[0].with_name("state.json"), record)
        self.rotate(state)

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """If the block fails on one worker, as on a full disk, it fails on all."""
        try:
            yield
        except (OSError, SafetensorError) as error:
            self._gather(first_line(error))
            raise
        failures = [failure for failure in self._gather(None) if failure]
        if failures:
            raise OSError(failures[0])

    def finish(self, *, wait: bool = True) -> None:
        """Waits until the last checkpoint is whole, and raises whatever kept it from that."""
        if self._unfinished and (wait or self._unfinished.done()):
            unfinished, self._unfinished = self._unfinished, None
            unfinished.result()

    def rotate(self, state: State) -> None:
        needed = {state.step, state.best_step} - {None}
        others = [
            step for step in saved_steps(self._folder) if step not in needed and step < state.step
        ]
        for step in others[max(0, self._keep - len(needed)) :]:
            remove_folder(self.path(step))

    def load(self, step: int, part: str) -> Joined:
        return Joined(sorted(self.path(step).glob(f"{part}*.safetensors")))

    def newest(self) -> State:
        """The newest whole checkpoint's state, or a run's start. The caller owns the run."""
        for leftover in self._folder.glob(".step-*"):
            remove_folder(leftover)
        for step in saved_steps(self._folder):
            state = self.state(step)
            if state and (state.best_step in (None, step) or self.state(state.best_step or 0)):
                self.rotate(state)  # which a crash may have cut short
                return state
            warn(f"The checkpoint of step {step}, or the best one that it needs, is damaged.")
        return State()

    def state(self, step: int) -> State | None:
        """None unless the checkpoint is whole."""
        folder = self.path(step)
        try:
            stored = read_json(folder / "state.json")
            if stored.pop("format") > FORMAT:
                raise Refused(f"{folder} was written by a newer tunewell. Upgrade it.")
            checksums = stored.pop("checksums", {}).items()
            if not checksums:  # opening a file checks its header against its size, at least
                shards.Tensors(folder / f"{part}.safetensors" for part in PARTS)
            whole = all(_checksum(folder / name) == expected for name, expected in checksums)
            return State(**stored) if whole and stored["step"] == step else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError):
            return None


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()
