"""What a run measures on the untuned model: DPO's reference, and an embedder's first scores."""

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tunewell import loop
from tunewell.data.examples import Examples
from tunewell.data.steps import StepPlan
from tunewell.engines import Engine
from tunewell.prepare.examples import Prepared
from tunewell.progress import figures, say
from tunewell.runs.folder import RunFolder
from tunewell.storage import whole_file
from tunewell.tasks.dpo import Dpo
from tunewell.tasks.embed import Embed

REFERENCE_ROWS = 4096  # between saves, so that an interrupted run loses little


def establish(engine: Engine, prepared: Prepared, plan: StepPlan, folder: RunFolder) -> None:
    """The engine holds the initial weights. What an earlier attempt measured is not repeated."""
    if isinstance(prepared.task, Dpo):
        for split, examples in prepared.splits.items():
            used = plan.used() if split == "train" else np.arange(len(examples))
            examples.labels = _reference(engine, prepared.task, examples, used, folder, split)
    elif isinstance(prepared.task, Embed) and not engine.team.from_leader(lambda: before(folder)):
        scores = {
            f"{split}/{name}": value
            for split, examples in prepared.splits.items()
            if split != "train"
            for name, value in loop.evaluate(engine, prepared.task, examples).scores.items()
        }
        if scores and engine.team.leads:
            folder.add_metrics({"step": 0} | scores)
            say(f"Before tuning: {figures(scores)}")


def before(folder: RunFolder) -> dict[str, float]:
    """The untuned model's scores, if the task has them."""
    line = next((line for line in folder.metrics() if line["step"] == 0), {})
    return {key: value for key, value in line.items() if key != "step"}


def reference(engine: Engine, task: Dpo, examples: Examples, chosen: np.ndarray) -> np.ndarray:
    return loop.sweep(
        engine, task.log_probabilities, examples.take(chosen), "Scoring the reference"
    )


def _reference(
    engine: Engine, task: Dpo, examples: Examples, used: np.ndarray, folder: RunFolder, split: str
) -> np.ndarray:
    file, precision = folder.path / f"reference-{split}.safetensors", engine.choices.precision

    def stored() -> np.ndarray:
        try:
            return load_file(file)[precision].reshape(len(examples), 2)
        except (OSError, KeyError, ValueError, SafetensorError):
            return np.full((len(examples), 2), np.nan, np.float32)

    scores = engine.team.from_leader(stored).copy()
    missing = used[np.isnan(scores[used, 0])]
    for start in range(0, len(missing), REFERENCE_ROWS):
        chosen = missing[start : start + REFERENCE_ROWS]
        scores[chosen] = reference(engine, task, examples, chosen)
        if engine.team.leads:
            with whole_file(file) as draft:
                save_file({precision: scores}, draft)
    return scores
