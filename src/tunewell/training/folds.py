"""Cross-validation: trains a model without each fold, and pools the outputs on the folds' rows.

A task evaluates through a function that runs the model. For each fold, that function's results are
stored. The task then evaluates all rows at once through a function that only looks them up.
"""

import gc
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tunewell import engines
from tunewell.console import format_metrics, muted, say
from tunewell.data.examples import Example, Examples
from tunewell.engines import Engine
from tunewell.engines.world import World
from tunewell.errors import Failed, Interrupted, plural
from tunewell.files import atomic_write, remove_folder
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.metrics.evaluation import Evaluation
from tunewell.models.network import Objective
from tunewell.prepare.examples import Prepared
from tunewell.runs import endings
from tunewell.runs.checkpoints import Checkpoints
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import UntunedScores
from tunewell.tasks.base import Task, count_rows, with_data
from tunewell.tasks.protocols import Calibrates
from tunewell.training import microbatches, runner, setup
from tunewell.training.callbacks import MetricsLog
from tunewell.training.frozen import fitted_start
from tunewell.training.trainer import Trainer

# A fold's outputs are stored for its model before the first step, and after the last.
START = "start"
TRAINED = "trained"
MOST_SEGMENTS = 2**16  # of one example
Tensors = dict[str, np.ndarray]  # by STAGE/OBJECTIVE/keys and STAGE/OBJECTIVE/outputs


class FoldTrainer(Trainer):
    """Trains the model of one fold. It logs no metrics, and saves only in order to resume."""

    @classmethod
    def start(
        cls, fold: Prepared, plan: ComputePlan, folder: RunFolder, world: World, saves_in: Path
    ) -> "FoldTrainer":
        """Load a new model for `fold`, which is a job from `Prepared.for_fold`.

        `folder` is the run's, and `saves_in` is where the fold's checkpoints go. The engine holds
        the initial weights until `restore` is called.
        """
        gc.collect()  # This frees the model of the fold before.
        with muted():
            ready = setup.load_starting_point(fold, None, plan, world)
        engine = engines.start(ready.network, ready.compute_plan, fold.job, world)
        checkpoints = Checkpoints(saves_in, 1, world.rank, world.gather_while_saving)
        log = MetricsLog(folder, fold.job, is_main=False)
        return cls(fold, engine, folder, checkpoints, log, world.from_main(checkpoints.newest))

    def save(self) -> None:
        self.step_log.flush()
        if self.state.step < self.plan.steps:
            super().save()


@dataclass
class Pooled:
    """Stands in for a model: it answers for each example with the stored outputs of its fold."""

    folds: list[Tensors] = field(repr=False)
    stage: str = TRAINED

    def __call__(self, objective: Objective, examples: list[Example]) -> np.ndarray:
        name = f"{self.stage}/{objective.__name__}"
        parts = [fold[f"{name}/outputs"] for fold in self.folds]
        stored = {
            key: row
            for fold, part in zip(self.folds, parts, strict=True)
            for key, row in zip(fold[f"{name}/keys"].tolist(), part, strict=True)
        }
        # Outputs with a row for each token are padded to the longest of any fold.
        row_shape = np.max([part.shape[1:] for part in parts], axis=0).astype(int)
        outputs = np.zeros((len(examples), *row_shape), parts[0].dtype)
        for position, key in enumerate(_keys(examples).tolist()):
            corner = tuple(slice(size) for size in stored[key].shape)
            outputs[position, ...][corner] = stored[key]
        return outputs


def _keys(examples: list[Example]) -> np.ndarray:
    return np.array([each.id * MOST_SEGMENTS + each.segment for each in examples], np.int64)


def _path(folder: RunFolder, number: int) -> Path:
    """Return the folder of a fold's checkpoints. Its outputs go into a file of the same stem."""
    return folder.folds / f"fold-{number}"


def _read(folder: RunFolder, number: int) -> Tensors | None:
    """Return a finished fold's outputs, or None if they are missing or damaged."""
    try:
        return load_file(_path(folder, number).with_suffix(".safetensors"))
    except (OSError, SafetensorError):
        return None


def stored_outputs(folder: RunFolder, count: int) -> Pooled | None:
    """Return the outputs of a run's `count` folds, or None unless all of them are there."""
    folds = list(filter(None, (_read(folder, number) for number in range(1, count + 1))))
    return Pooled(folds) if len(folds) == count else None


def cross_validate(
    ready: setup.Ready,
    folder: RunFolder,
    world: World,
    stop_is_asked: Callable[[], bool],
    expecting_progress: Callable[[], AbstractContextManager[None]],
) -> Pooled:
    """Train and score the folds that are not yet done, and return the outputs of all.

    Meanwhile the final model's network makes room, and afterwards `ready` has a new one. The steps
    run within `expecting_progress`. Raise `Interrupted` if the run is asked to stop.
    """
    prepared = ready.prepared
    folds = prepared.division.folds
    assert folds is not None
    numbers = range(1, folds.count + 1)
    stored = world.from_main(lambda: [_read(folder, number) or {} for number in numbers])
    if all(stored):
        return Pooled(stored)

    def train_fold(number: int, train: Examples, held: Examples) -> Tensors:
        fold = prepared.for_fold(train, held)
        title = f"Fold {number} of {folds.count}"
        path = _path(folder, number)
        trainer = FoldTrainer.start(fold, ready.compute_plan, folder, world, path)
        size = f"{plural(count_rows(fold.task, train), 'row')}, {plural(fold.plan.steps, 'step')}"
        resuming = f", resuming from step {trainer.state.step}" if trainer.state.step else ""
        say(f"{title}: {size}{resuming}.")
        tensors: Tensors = {}
        if scores_start(prepared):
            _record(trainer, held, START, tensors)
        trainer.restore()
        with expecting_progress():
            trainer.run(stop_is_asked)
        if trainer.state.step < fold.plan.steps:
            raise Interrupted(endings.stopped(folder))
        scores = _record(trainer, held, TRAINED, tensors).scores
        world.from_main(lambda: _store(tensors, path))
        say(f"{title}: {format_metrics(scores)}")
        if any(world.gather(stop_is_asked())):
            raise Interrupted(endings.stopped(folder))
        return tensors

    del ready.network
    for index, (train, held) in enumerate(folds.splits(prepared.splits["train"])):
        stored[index] = stored[index] or train_fold(index + 1, train, held)
    gc.collect()
    say("The final model trains on all rows.")
    with muted():
        ready.network = setup.load_network(prepared, ready.compute_plan, world).network
    return Pooled(stored)


def scores_start(prepared: Prepared) -> bool:
    """Tell whether each fold's model is also scored before its first step, as a baseline."""
    return bool(prepared.job.train.fit_head) or prepared.task.scores_untuned_model


def _record(trainer: Trainer, examples: Examples, stage: str, tensors: Tensors) -> Evaluation:
    """Evaluate a fold's model, and add the outputs that the task asks for to `tensors`."""

    def recording(objective: Objective, asked: list[Example]) -> np.ndarray:
        outputs = microbatches.predict_batches(trainer.engine, objective, asked)
        tensors[f"{stage}/{objective.__name__}/keys"] = _keys(asked)
        tensors[f"{stage}/{objective.__name__}/outputs"] = outputs.copy()
        return outputs

    return trainer.task.evaluate(recording, examples)


def _store(tensors: Tensors, path: Path) -> None:
    """Write a fold's outputs beside its folder of checkpoints, and then remove that folder."""
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path.with_suffix(".safetensors")) as temporary:
        save_file(tensors, temporary)
    if path.exists():
        remove_folder(path)


def evaluate(
    engine: Engine, task: Task, pooled: Pooled, examples: Examples, *, calibrates: bool = True
) -> Evaluation:
    """Score the pooled outputs. This also fits the task's temperature and thresholds on them."""
    evaluation = task.evaluate(pooled, examples)
    if calibrates and isinstance(task, Calibrates):
        evaluation = task.calibrate(evaluation, examples)
    if len(examples.cache.sources) > 1:
        for name, part in examples.in_scope().by_source().items():
            evaluation.scores[f"loss/{name}"] = task.evaluate(pooled, part).scores["loss"]
    runner.add_users_score(engine, task, evaluation)
    return evaluation


def spread(prepared: Prepared, pooled: Pooled) -> dict[str, Any]:
    """Return each fold's score, and their standard deviation, as entries for the summary."""
    task = prepared.task
    assert prepared.division.folds is not None
    with suppress(Failed):  # One fold may lack a class that a user's metric needs.
        scores = [
            task.metric.score_of(task.evaluate(pooled, held))
            for _, held in prepared.division.folds.splits(prepared.splits["train"])
        ]
        if np.isfinite(scores).all():
            return {"folds/scores": scores, "folds/std": statistics.stdev(scores)}
    return {}


def score_start(trainer: Trainer, pooled: Pooled) -> None:
    """Before the final model's first step, store the score of the folds' starting points.

    If the folds did better with their fitted heads than after training, the final model's fitted
    start becomes its best step.
    """
    prepared, engine, folder = trainer.prepared, trainer.engine, trainer.folder
    if trainer.state.step > 0 or not scores_start(prepared):
        return
    # Calibrate copies of the task, to leave the run's thresholds and temperature as they are.
    task, other = (with_data(trainer.task, targets=replace(trainer.task.targets)) for _ in range(2))
    rows = prepared.cross_validated().splits["eval"]
    is_fitted = bool(prepared.job.train.fit_head)
    scores = evaluate(engine, task, replace(pooled, stage=START), rows, calibrates=is_fitted).scores
    entries = {f"eval/{name}": value for name, value in scores.items()}
    if is_fitted:
        name = task.metric.name
        trained = evaluate(engine, other, pooled, rows).scores
        if trainer.state.best_step is None and task.metric.gain(scores[name], trained[name]) > 0:
            fitted_start.keep(trainer, scores)
        if "test" in prepared.scored_splits:
            scores = runner.evaluate(engine, task, prepared.splits["test"]).scores
        entries = {"frozen": scores[name]}
    if engine.world.is_main:
        earlier = (folder.read_untuned_scores() or UntunedScores()).to_dict()
        folder.save(UntunedScores.from_dict(earlier | entries))
