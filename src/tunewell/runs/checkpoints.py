"""Checkpoints: safetensors and JSON, keyed by parameter name, whole or absent."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from tunewell.errors import Refused
from tunewell.progress import warn
from tunewell.storage import read_json, remove_folder, whole_folder, write_json

FORMAT = 1
PARTS = ("weights", "optimizer")


@dataclass
class State:
    """With the weights and the optimizer's slots, all that a run needs to go on."""

    step: int = 0
    best_step: int | None = None
    best_scores: dict[str, float] | None = None
    evaluations_without_gain: int = 0


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def save(self, state: State, weights: dict[str, Tensor], slots: dict[str, Tensor]) -> None:
        """Nothing is rotated out until the new checkpoint is whole."""
        with whole_folder(self.path(state.step)) as draft:
            for part, tensors in zip(PARTS, (weights, slots), strict=True):
                plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
                save_file(plain, draft / f"{part}.safetensors")
            write_json(draft / "state.json", {"format": FORMAT} | asdict(state))
        needed = {state.step, state.best_step} - {None}
        others = [step for step in self._steps() if step not in needed and step < state.step]
        for step in others[max(0, self._keep - len(needed)) :]:
            remove_folder(self.path(step))

    def load(self, step: int, part: str) -> dict[str, Tensor]:
        return load_file(self.path(step) / f"{part}.safetensors")

    def newest(self) -> State:
        """The newest whole checkpoint's state, or a run's start."""
        for leftover in self._folder.glob(".step-*"):
            remove_folder(leftover)
        for step in self._steps():
            state = self._state(step)
            if state and (state.best_step in (None, step) or self._state(state.best_step or 0)):
                return state
            warn(f"The checkpoint of step {step}, or the best one that it needs, is damaged.")
        return State()

    def _state(self, step: int) -> State | None:
        try:
            stored = read_json(self.path(step) / "state.json")
            if stored.pop("format") > FORMAT:
                raise Refused(f"{self.path(step)} was written by a newer tunewell. Upgrade it.")
            for part in PARTS:  # opening checks the header against the file's size
                safe_open(self.path(step) / f"{part}.safetensors", "pt")
            return State(**stored)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError):
            return None

    def _steps(self) -> list[int]:
        """Newest first."""
        found = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("step-*"))
        return sorted((int(name[1]) for name in found if name), reverse=True)
