"""Runs one attempt: a start or a resumption of a run, until its model is saved or it is stopped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

from tunewell import engines, tracking
from tunewell.console import say, short_path
from tunewell.engines.world import World
from tunewell.errors import Interrupted, StepAbandoned, plural
from tunewell.metrics.evaluation import Evaluation
from tunewell.models.weights.pieces import Joined
from tunewell.runs import endings
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import RunFolder
from tunewell.runs.old_checkpoints import FittedCheckpoints
from tunewell.runs.records import EvaluationDetails
from tunewell.runs.watch import Watch
from tunewell.tasks.base import count_rows
from tunewell.tasks.grpo import timeout
from tunewell.tasks.protocols import Calibrates
from tunewell.tracking import uploaders
from tunewell.tracking.report import live
from tunewell.training import distilling, folds, precompute, results, runner
from tunewell.training.callbacks import MetricsLog
from tunewell.training.frozen import fitted_start
from tunewell.training.setup import Ready
from tunewell.training.trainer import Trainer


def run(folder: RunFolder, ready: Ready, world: World, stop: Event, watch: Watch | None) -> None:
    """Train from the newest checkpoint, or from the start, and save the final model.

    Every worker calls this. The main worker owns the run's folder, and alone reports to the
    experiment trackers. Raise `Interrupted` if the run is asked to stop.
    """
    prepared, job = ready.prepared, ready.prepared.job
    checkpoints = FittedCheckpoints(
        ready.network, folder.checkpoints, job.save.keep, world.rank, world.gather_while_saving
    )
    state = world.from_main(lambda: _begin(folder, ready, checkpoints))
    if state.step:
        say(f"Resuming from the checkpoint of step {state.step}.")
        first_facts = folder.read_setup().data or {}
        checkpoints.warn_of_differences(state.step, job, first_facts, prepared.facts)
    counts = ", ".join(
        plural(count_rows(prepared.task, rows), f"{split} row")
        for split, rows in prepared.splits.items()
    )
    size = f"{counts}, {plural(prepared.plan.steps, 'step')}"
    say(f"Run {short_path(folder.path)}: {size}; {ready.compute_plan}.")

    def stop_is_asked() -> bool:
        return stop.is_set() or (world.is_main and folder.stop_request() is not None)

    trackers = tracking.chosen(job) if world.is_main else ()
    with uploaders.tracked(trackers, folder, job, state.step) as end:
        with (
            live.kept_current(folder) if world.is_main else nullcontext(),
            _abandoning_slow_rewards(folder, stop_is_asked),
        ):
            if prepared.teacher and not distilling.attach_teachers_outputs(
                prepared, ready.compute_plan, folder, world, stop_is_asked
            ):
                raise Interrupted(endings.stopped(folder))
            pooled = None
            if prepared.division.folds:
                watched = partial(_expecting_progress, world, watch)
                pooled = folds.cross_validate(ready, folder, world, stop_is_asked, watched)
            engine = engines.start(ready.network, ready.compute_plan, job, world)
            log = MetricsLog(folder, job, world.is_main)
            if not precompute.measure(engine, prepared, folder, log, stop_is_asked):
                raise Interrupted(endings.stopped(folder))
            trainer = Trainer(prepared, engine, folder, checkpoints, log, state)
            trainer.restore()
            fitted_start.begin(trainer)
            if pooled:
                folds.score_start(trainer, pooled)
            with _expecting_progress(world, watch):
                finished = trainer.run(stop_is_asked)
            if not finished:
                raise Interrupted(endings.stopped(folder))
            _finish(trainer, pooled)
        end("succeeded")
    world.from_main(lambda: folder.set_status(state="succeeded"))


def _begin(folder: RunFolder, ready: Ready, checkpoints: Checkpoints) -> State:
    """Find the newest checkpoint, and rewind the run's records to its step."""
    state = checkpoints.newest()
    folder.update_setup(hardware=ready.compute_plan.recorded())
    folder.rewind_metrics(state.step)
    if state.best_step is None:  # nothing was evaluated, or the best checkpoint is lost
        _restart_best(folder, state)
    folder.start_attempt(ready.prepared.plan.steps)
    return state


def _restart_best(folder: RunFolder, state: State) -> None:
    """Take the checkpoint's own weights as the best so far, if that step was evaluated."""
    folder.remove(EvaluationDetails)
    lines = [line for line in folder.metrics() if line["step"] == state.step > 0]
    scores = {
        k.removeprefix("eval/"): v
        for line in lines
        for k, v in line.items()
        if k.startswith("eval/")
    }
    if scores:
        state.best_step, state.best_scores = state.step, scores


@contextmanager
def _abandoning_slow_rewards(
    folder: RunFolder, stop_is_asked: Callable[[], bool]
) -> Iterator[None]:
    """Let a request to stop interrupt a reward function, which might run for minutes."""
    try:
        with timeout.watching_for_stop(stop_is_asked):
            yield
    except StepAbandoned:
        raise Interrupted(endings.stopped(folder)) from None


@contextmanager
def _expecting_progress(world: World, watch: Watch | None) -> Iterator[None]:
    """Have the watchdog treat a worker that makes no progress as hung, within this block."""
    world.gather(None)  # Wait for all workers. After this, none has a reason to lag.
    if watch:
        watch.expects_progress = True
    yield
    if watch:
        watch.expects_progress = False
    world.gather(None)  # Wait until the last checkpoint is complete.


def _finish(trainer: Trainer, pooled: folds.Pooled | None) -> None:
    """Restore the best weights, calibrate and test them, and save the model and the results.

    In a cross-validated run, the folds' `pooled` outputs take the place of an evaluation.
    """
    prepared, engine, state = trainer.prepared, trainer.engine, trainer.state
    if state.best_step is not None and state.best_step != state.step:
        engine.restore(trainer.checkpoints.load(state.best_step, "weights"), Joined())
    evaluations = {}
    if pooled:
        if state.best_step == 0:
            pooled = replace(pooled, stage=folds.START)
        prepared = prepared.cross_validated()
        evaluations["eval"] = folds.evaluate(engine, prepared.task, pooled, prepared.splits["eval"])
    elif "eval" in prepared.splits:
        evaluations["eval"] = _calibrate(trainer)
    if "test" in prepared.scored_splits:
        evaluations["test"] = runner.evaluate(engine, prepared.task, prepared.splits["test"])
    extras: dict[str, Any] = {"pruned": True} if trainer.is_hopeless() else {}
    for split, examples in prepared.scored_with_repeats.items():
        scores = runner.evaluate(engine, prepared.task, examples).scores
        extras |= {f"with_repeats/{split}/{name}": value for name, value in scores.items()}
    if engine.world.is_main:
        extras |= fitted_start.summary(trainer.folder)
        if pooled:
            extras |= folds.spread(prepared, pooled)
    if prepared.teacher:
        extras |= distilling.compare_with_teacher(engine, prepared, trainer.folder)
    if engine.world.is_main:
        results.finish(trainer.folder, prepared, engine, state, evaluations, extras)


def _calibrate(trainer: Trainer) -> Evaluation:
    """Fit the best model's temperature and thresholds, and return its evaluation with them."""
    engine, task, examples = trainer.engine, trainer.task, trainer.prepared.splits["eval"]
    best = trainer.best_evaluation
    if best is None:
        best = task.evaluate(runner.EngineRunner(engine, task, title="Evaluating"), examples)
        best.scores |= trainer.state.best_scores or {}
    if not isinstance(task, Calibrates):
        return best
    calibrated = task.calibrate(best, examples)
    if calibrated is not best:
        calibrated.scores = best.scores | calibrated.scores
        runner.add_users_score(engine, task, calibrated)
    return calibrated
