"""What a run measures on the untuned model: DPO's reference, first scores, first answers."""

from collections.abc import Callable, Iterator

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tunewell.console import Bar, figures, say
from tunewell.data.examples import Examples
from tunewell.data.steps import StepPlan
from tunewell.engines import Engine
from tunewell.files import atomic_write
from tunewell.prepare.examples import Prepared
from tunewell.runs.folder import RunFolder
from tunewell.tasks.dpo import Dpo
from tunewell.tasks.embed import Embed
from tunewell.training import microbatches
from tunewell.training.callbacks import MetricsLog

TITLE = "Scoring the reference"
PASSES_BETWEEN_SAVES = 16


def establish(
    engine: Engine,
    prepared: Prepared,
    plan: StepPlan,
    folder: RunFolder,
    log: MetricsLog,
    stop_is_asked: Callable[[], bool],
) -> bool:
    """The engine holds the initial weights. What an earlier attempt measured is not repeated.

    False if it stopped on request.
    """
    if isinstance(prepared.task, Dpo):
        for split, examples in prepared.splits.items():
            used = plan.used() if split == "train" else np.arange(len(examples))
            for _ in _score_reference(engine, prepared.task, examples, used, folder, split):
                if any(engine.world.gather(stop_is_asked())):
                    return False
    elif isinstance(prepared.task, Embed) and not engine.world.from_main(lambda: before(folder)):
        scores = {
            f"{split}/{name}": value
            for split, examples in prepared.splits.items()
            if split != "train"
            for name, value in microbatches.evaluate(engine, prepared.task, examples).scores.items()
        }
        if scores:
            log.add({"step": 0} | scores)
            say(f"Before tuning: {figures(scores)}")
    elif prepared.job.eval.samples and "eval" in prepared.splits:
        _answer_untuned(engine, prepared, folder)
    return True


def _answer_untuned(engine: Engine, prepared: Prepared, folder: RunFolder) -> None:
    if not engine.world.from_main(lambda: folder.read("before")):
        found = microbatches.evaluate(engine, prepared.task, prepared.splits["eval"])
        if engine.world.is_main:
            scores = {f"eval/{name}": value for name, value in found.scores.items()}
            folder.write("before", scores | found.details)
            say(f"Before tuning: {figures(found.scores)}")


def before(folder: RunFolder) -> dict[str, float]:
    """The untuned model's scores, if the task has them."""
    line = next((line for line in folder.metrics() if line["step"] == 0), folder.read("before"))
    return {key: value for key, value in line.items() if "/" in key and value is not None}


def reference(
    engine: Engine, task: Dpo, examples: Examples, chosen: np.ndarray, title: str | None = TITLE
) -> np.ndarray:
    return microbatches.predict_batches(
        engine, task.log_probabilities, examples.take(chosen), title
    )


def _score_reference(
    engine: Engine, task: Dpo, examples: Examples, used: np.ndarray, folder: RunFolder, split: str
) -> Iterator[None]:
    """Makes the scores the examples' labels. Yields after each part, once that is saved."""
    file, precision = folder.path / f"reference-{split}.safetensors", engine.compute_plan.precision

    def stored() -> np.ndarray:
        try:
            return load_file(file)[precision].reshape(len(examples), 2)
        except (OSError, KeyError, ValueError, SafetensorError):
            return np.full((len(examples), 2), np.nan, np.float32)

    examples.labels = scores = engine.world.from_main(stored).copy()
    missing = used[np.isnan(scores[used, 0])]
    tokens = PASSES_BETWEEN_SAVES * engine.compute_plan.micro_batch_tokens * engine.world.size
    rows = max(1, int(tokens / examples.lengths.mean()))
    with Bar(TITLE, len(missing)) as bar:
        for start in range(0, len(missing), rows):
            chosen = missing[start : start + rows]
            scores[chosen] = reference(engine, task, examples, chosen, None)
            if engine.world.is_main:
                with atomic_write(file) as temporary:
                    save_file({precision: scores}, temporary)
            bar.show(
                start + len(chosen), f"{start + len(chosen):,} of {len(missing):,} {split} rows"
            )
            yield
