"""Runs the untuned model once before the first step, and keeps the results in the run folder.

The results are the reference log-probabilities, the mined negatives and the first metrics.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tunewell.console import Bar, format_metrics, say
from tunewell.data.examples import Examples
from tunewell.engines import Engine
from tunewell.files import atomic_write
from tunewell.prepare.examples import Prepared
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import UntunedScores
from tunewell.tasks.base import ReferenceTask, has_reference
from tunewell.tasks.protocols import MinesNegatives
from tunewell.training import microbatches, runner
from tunewell.training.callbacks import MetricsLog

TITLE = "Scoring the reference"
MICRO_BATCHES_BETWEEN_SAVES = 16


def measure(
    engine: Engine,
    prepared: Prepared,
    folder: RunFolder,
    log: MetricsLog,
    stop_is_asked: Callable[[], bool],
) -> bool:
    """Compute the reference scores, hard negatives and first metrics that the task needs.

    Results that were stored before the run was resumed are reused. The engine must hold the initial
    weights. Return False if the run was asked to stop.
    """
    task = prepared.task
    if has_reference(task):
        whole = {f"all-{split}": rows for split, rows in prepared.scored_with_repeats.items()}
        for split, examples in (prepared.splits | whole).items():
            used = np.arange(len(examples))
            if split == "train":
                used = np.flatnonzero(prepared.plan.uses())
            for _ in _score_reference(engine, task, examples, used, folder, split):
                if any(engine.world.gather(stop_is_asked())):
                    return False
    if prepared.job.data.mine_negatives and isinstance(task, MinesNegatives):
        prepared.splits["train"].mined_negatives = _mine_negatives(engine, task, folder)
    if task.scores_untuned_model and task.targets.fitted_head is None:
        _score_untuned(engine, prepared, folder, log)
    return True


def _mine_negatives(engine: Engine, task: MinesNegatives, folder: RunFolder) -> np.ndarray:
    """Mine hard negatives, or read those that an earlier attempt mined.

    They are stored because other hardware might rank near-ties differently.
    """
    file = folder.path / "negatives.safetensors"

    def read() -> np.ndarray | None:
        try:
            return load_file(file)["negatives"]
        except (OSError, KeyError, SafetensorError):
            return None

    negatives = engine.world.from_main(read)
    if negatives is None:
        negatives = task.mine_negatives(
            partial(microbatches.predict_batches, engine, title="Mining")
        )
        if engine.world.is_main:
            with atomic_write(file) as temporary:
                save_file({"negatives": negatives}, temporary)
    return negatives


def untuned_scores(folder: RunFolder) -> dict[str, float]:
    """Read the untuned model's stored metrics, under keys such as `eval/loss`."""
    at_step_0 = [UntunedScores.from_dict(line) for line in folder.metrics() if line["step"] == 0]
    records = filter(None, [*at_step_0, folder.read_untuned_scores()])
    return {key: value for record in records for key, value in record.scores.items()}


def _score_untuned(engine: Engine, prepared: Prepared, folder: RunFolder, log: MetricsLog) -> None:
    """Evaluate the untuned model on each split that has no stored metrics yet."""
    task = prepared.task
    samples = {}
    scores: dict[str, float] = {}
    known = engine.world.from_main(lambda: untuned_scores(folder))
    for split in prepared.scored_splits:
        if not any(key.startswith(f"{split}/") for key in known):
            evaluation = runner.evaluate(engine, task, prepared.splits[split])
            scores |= {f"{split}/{name}": value for name, value in evaluation.scores.items()}
            if "samples" in evaluation.details:
                key = "samples" if split == "eval" else "test_samples"
                samples[key] = evaluation.details["samples"]
    if not scores or not engine.world.is_main:
        return
    say(f"Before tuning: {format_metrics(scores)}")
    if task.plots_untuned_model and not folder.metrics():
        log.add({"step": 0} | scores)
    else:
        earlier = (folder.read_untuned_scores() or UntunedScores()).to_dict()
        folder.save(UntunedScores.from_dict(earlier | scores | samples))


def reference(
    engine: Engine,
    task: ReferenceTask,
    examples: Examples,
    positions: np.ndarray,
    title: str | None = TITLE,
) -> np.ndarray:
    """Compute the reference model's scores for the examples at these positions."""
    chosen = examples.take(positions)
    return microbatches.predict_batches(engine, task.reference_scores, chosen, title)


def _score_reference(
    engine: Engine,
    task: ReferenceTask,
    examples: Examples,
    used: np.ndarray,
    folder: RunFolder,
    split: str,
) -> Iterator[None]:
    """Compute the reference model's scores for the `used` examples, and make them their labels.

    This yields each time that a part has been saved, so that the caller can stop in between.
    """
    file = folder.path / f"reference-{split}.safetensors"
    plan = engine.compute_plan
    shape = (len(examples), task.reference_width)
    scores = engine.world.from_main(lambda: _saved_scores(file, plan.precision, shape)).copy()
    examples.labels = scores
    missing = used[np.isnan(scores[used, 0])]
    tokens_per_part = MICRO_BATCHES_BETWEEN_SAVES * plan.micro_batch_tokens * engine.world.size
    rows_per_part = max(1, int(tokens_per_part / examples.lengths.mean()))
    with Bar(TITLE, len(missing)) as bar:
        for start in range(0, len(missing), rows_per_part):
            part = missing[start : start + rows_per_part]
            scores[part] = reference(engine, task, examples, part, None)
            if engine.world.is_main:
                with atomic_write(file) as temporary:
                    save_file({plan.precision: scores}, temporary)
            done = start + len(part)
            bar.show(done, f"{done:,} of {len(missing):,} {split} rows")
            yield


def _saved_scores(file: Path, precision: str, shape: tuple[int, int]) -> np.ndarray:
    """Read stored reference scores. Rows not yet scored in this precision are NaN."""
    try:
        return load_file(file)[precision].reshape(shape)
    except (OSError, KeyError, ValueError, SafetensorError):
        return np.full(shape, np.nan, np.float32)
