"""The record of the rows that a run and its ancestors trained on.

A run's ancestors are the runs that made its base model or its teacher, and theirs in turn. The
record lies in the run's folder and not in `model/`, so it is never published.
"""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tunewell.data.identities import among, distinct
from tunewell.errors import Refused
from tunewell.files import atomic_write
from tunewell.job import stored
from tunewell.models.loading.source import ModelSource, locate
from tunewell.runs.folder import RunFolder, is_run

FILE = "trained-rows.safetensors"


def _no_hashes() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class Lineage:
    """What a model has been trained on, as sorted hashes from `data.identities`."""

    trained: np.ndarray = field(default_factory=_no_hashes)
    held_out: np.ndarray = field(default_factory=_no_hashes)  # held out, and never trained on
    unknown: tuple[str, ...] = ()  # the runs whose training rows can't be found out

    def __or__(self, other: "Lineage") -> "Lineage":
        trained = distinct(self.trained, other.trained)
        held_out = distinct(self.held_out, other.held_out)
        unknown = tuple(dict.fromkeys(self.unknown + other.unknown))
        return Lineage(trained, held_out[~among(held_out, trained)], unknown)

    def save(self, folder: RunFolder) -> None:
        """Write these hashes into a run's folder."""
        hashes = {"trained": self.trained, "held_out": self.held_out}
        with atomic_write(folder.path / FILE) as temporary:
            temporary.write_bytes(save(hashes, {"unknown": json.dumps(self.unknown)}))

    @classmethod
    def read(cls, folder: RunFolder) -> "Lineage | None":
        """Load a run's lineage from its folder, or return None if it is missing or damaged."""
        try:
            with safe_open(folder.path / FILE, "numpy") as file:
                unknown = tuple(map(str, json.loads(file.metadata()["unknown"])))
                return cls(file.get_tensor("trained"), file.get_tensor("held_out"), unknown)
        except (OSError, SafetensorError, ValueError, KeyError, TypeError):
            return None


# Works out the lineage of a training run that has no record, or raises `Refused`.
Rebuild = Callable[[RunFolder], Lineage]


def of_models(
    models: Iterable[ModelSource | None], rebuild: Rebuild, before: float = math.inf
) -> Lineage:
    """Return hashes of the rows on which tunewell's runs trained these models and their bases.

    Args:
        models: The models. Any None among them is skipped.
        rebuild: Reconstructs the training rows of a run that has no record of them.
        before: When the models were used. A newer run has replaced the real one, so it is unknown.
    """
    folders = [part.folder for model in models if model for part in (model, model.root)]
    lineage = Lineage()
    for path in dict.fromkeys(filter(None, map(run_of, folders))):
        lineage |= _of_run(RunFolder(path), rebuild, before)
    return lineage


def run_of(model: Path) -> Path | None:
    """Return the run folder that holds this folder as its `model/`, or None."""
    for path in (model, model.resolve()):
        if path.name == "model" and is_run(path.parent):
            return path.parent
    return None


def _of_run(run: RunFolder, rebuild: Rebuild, before: float) -> Lineage:
    """Return the rows that a run and its ancestors trained on, or mark the run as unknown."""
    with suppress(Refused, OSError):
        created = run.read_status().created or 0.0
        if created < before:
            return Lineage.read(run) or _work_out(run, rebuild, created)
    return Lineage(unknown=(run.path.name,))


def _work_out(run: RunFolder, rebuild: Rebuild, created: float) -> Lineage:
    """Reconstruct the training rows of a run without a record. A merge has those of its source."""
    merge = run.read_setup().merge
    if merge is None:
        return rebuild(run)
    if merge.trained:
        source = Path(stored.current_place(merge.adapter, run.path))
        return _of_run(RunFolder(source), rebuild, created)
    if Path(merge.adapter).is_absolute() or merge.base:  # Its base may be a run's model.
        return of_models([locate(merge.adapter, merge.revision, merge.base)], rebuild, created)
    return Lineage()
