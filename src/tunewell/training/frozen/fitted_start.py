"""Stores and scores a run's starting point when its head was fitted on frozen features.

That model is a baseline for the verdict, and a candidate for the best model, since a few noisy rows
can make training do more harm than good.
"""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tunewell.console import format_metrics, say
from tunewell.data.labels.targets import FittedHead
from tunewell.files import atomic_write
from tunewell.prepare.examples import Prepared
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import UntunedScores
from tunewell.tasks.base import with_data
from tunewell.tasks.protocols import Calibrates
from tunewell.training import runner
from tunewell.training.frozen import linear_probe
from tunewell.training.trainer import Trainer


def head(prepared: Prepared, folder: RunFolder | None, device: str) -> FittedHead:
    """Return the head's fitted weights: those stored in the run's folder, or else a new fit."""
    if folder:
        with suppress(OSError, KeyError, SafetensorError):
            stored = load_file(_file(folder))
            return FittedHead(stored["head"], stored.get("centre"), bool(stored.get("is_clear")))
    return linear_probe.fit_head(prepared, device)


def begin(trainer: Trainer) -> None:
    """Before the first step, store the fitted head, score it, and make it the best model so far."""
    state, engine, splits = trainer.state, trainer.engine, trainer.prepared.splits
    fitted = trainer.task.targets.fitted_head
    has_begun = state.step > 0 or state.best_step is not None
    if fitted is None or not trainer.job.train.fit_head or has_begun:
        return
    if engine.world.is_main:
        arrays = {
            name: np.array(value) for name, value in fitted._asdict().items() if value is not None
        }
        with atomic_write(_file(trainer.folder)) as temporary:
            save_file(arrays, temporary)

    # Calibrate a copy of the task, to leave the run's thresholds and temperature as they are.
    task = with_data(trainer.task)
    scores = None
    uncalibrated = None
    if "eval" in splits:
        evaluation = runner.evaluate(engine, task, splits["eval"])
        say(f"The fitted head, before training: {format_metrics(evaluation.scores)}")
        uncalibrated = dict(evaluation.scores)
        scores = evaluation.scores
        if isinstance(task, Calibrates):
            scores = scores | task.calibrate(evaluation, splits["eval"]).scores
    if "test" in trainer.prepared.scored_splits:
        scores = runner.evaluate(engine, task, splits["test"]).scores
    if scores and engine.world.is_main:
        trainer.folder.save(UntunedScores(frozen=scores[task.metric.name]))
    if uncalibrated and math.isfinite(uncalibrated["loss"]):
        keep(trainer, uncalibrated)


def keep(trainer: Trainer, scores: dict[str, float]) -> None:
    """Make the model before the first step, which has these scores, the run's best so far."""
    state, engine = trainer.state, trainer.engine
    state.best_step, state.best_scores = 0, scores
    # No optimizer has any state yet.
    trainer.checkpoints.save(state, engine.world.as_activity(engine.weights()), ())


def summary(folder: RunFolder) -> dict[str, float]:
    """Return the fitted head's score before training as an entry for the summary, if it has one."""
    record = folder.read_untuned_scores()
    if record is None or record.frozen is None:
        return {}
    return {"baseline/frozen": record.frozen}


def _file(folder: RunFolder) -> Path:
    return folder.path / "fitted-head.safetensors"
