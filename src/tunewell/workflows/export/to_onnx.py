"""Exports to ONNX, and compares onnxruntime's outputs with the trained model's."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from tunewell.console import muted, say
from tunewell.data.examples import Example, Examples, segments_of
from tunewell.engines.native import Native
from tunewell.errors import Failed, Refused, plural
from tunewell.exporters import onnx
from tunewell.inference.predictor import SAMPLE_TEXTS, Predictor
from tunewell.judging import intervals
from tunewell.judging.verdict import figure
from tunewell.metrics.evaluation import Evaluation
from tunewell.models.network import Network, Objective
from tunewell.models.spec import ModelSpec
from tunewell.tasks.base import Task
from tunewell.training import microbatches
from tunewell.workflows.export.rows import NO_ROWS, own_rows

MAX_ROWS = 2000
TOLERANCE = 1e-4  # This holds for outputs up to 10, and beyond that grows with the largest.
WORST_LOSS = 0.05  # Quantizing to int8 may cost this share of the score.
Run = Callable[[list[Example]], np.ndarray]  # gives the ONNX model's outputs


def export(folder: Path, predictor: Predictor, quantize: str) -> dict[str, Any]:
    """Write the ONNX model into `folder`, check it, and return what the check has measured."""
    spec = predictor.spec
    if not spec.head.onnx_outputs:
        fix = "Use --format gguf" if spec.head.is_generative else "Train a task on it first"
        raise Refused(
            f"ONNX is for classifiers, taggers and embedders, and this is {spec.head.title}. {fix}."
        )
    own = own_rows(predictor, MAX_ROWS)
    if own is None:
        say(NO_ROWS)
    usual = predictor.task_class.default_max_length(spec)
    max_length = predictor.request.job.data.max_length or min(usual, spec.length_limit or usual)
    onnx.write(folder, spec, max_length)
    if spec.tokenizer is not None:
        _check_tokenizer(folder, predictor, max_length)

    examples = segments_of(own.examples.all()) if own else predictor.sample()
    with muted():
        engine = predictor.engine(spec.head.probe, predictor.sample())
    expected = microbatches.predict_batches(engine, Network.outputs, examples, "Checking")

    def run(examples: list[Example]) -> np.ndarray:
        return onnx.run(folder, examples, spec)

    difference = float(np.abs(run(examples) - expected).max())
    tolerance = TOLERANCE * max(1.0, float(np.abs(expected).max()) / 10)
    if not difference <= tolerance:
        raise Failed(
            f"The ONNX model's outputs are off by {difference:.2g}, beyond {tolerance:.2g}. "
            "Use `tunewell serve`."
        )
    rows = len(own.examples) if own else len(examples)
    say(
        f"On {plural(rows, f'{own.split} row' if own else 'input')}, "
        f"its outputs are within {difference:.2g} of the trained model's."
    )
    check = {"verified": True, "rows": rows, "max_difference": difference, "tolerance": tolerance}
    if quantize == "fp32":
        return check

    task = _with_saved_thresholds(own.task, spec) if own else None
    before = _evaluate(task, own.examples, engine, run) if own and task else None
    onnx.quantize(folder)
    check["max_difference_quantized"] = float(np.abs(run(examples) - expected).max())
    if own is None or task is None or before is None:
        unchecked = "what int8 does to the task's metric, for which there are no rows"
        say(f"Not checked: {unchecked}.")
        return check | {"verified": False, "not_checked": unchecked}
    after = _evaluate(task, own.examples, engine, run)
    assert after is not None
    return check | _cost_of_int8(task, before, after)


def _check_tokenizer(folder: Path, predictor: Predictor, max_length: int) -> None:
    """Fail unless the exported `tokenizer.json` alone gives the same tokens as transformers."""
    alone = Tokenizer.from_file(str(folder / "tokenizer.json"))
    spec = predictor.spec
    is_lowered = spec.head.lowers_case(spec)
    for text in (*SAMPLE_TEXTS, " Ünïcode, 漢字\n" * max_length):
        ids = spec.tokenizer(
            text.lower() if is_lowered else text, truncation=True, max_length=max_length
        )["input_ids"]
        if alone.encode(text).ids != ids:
            raise Failed(
                "tokenizer.json alone gives other tokens than transformers does. "
                "Use `tunewell serve`."
            )


class _NeedsTheModel(Exception):
    """A task's evaluation asks for more than the outputs that the ONNX model gives."""


def _with_saved_thresholds(task: Task, spec: ModelSpec) -> Task:
    """Return the task with the decision thresholds that were saved with the model."""
    saved = spec.head.saved_targets(spec.config)
    if saved.thresholds == task.targets.thresholds and saved.least_logit is None:
        return task
    targets = replace(task.targets, thresholds=saved.thresholds, least_logit=saved.least_logit)
    data = replace(task.data, targets=targets)
    return type(task)(task.spec, task.job, task.roles, data)


def _evaluate(task: Task, examples: Examples, engine: Native, run: Run) -> Evaluation | None:
    """Evaluate the ONNX model, or return None if the task needs more than the head's outputs."""

    def predict_batches(objective: Objective, chosen: list[Example]) -> np.ndarray:
        # A task may ask for any function of the network, so one example shows which it is.
        asked = microbatches.predict_batches(engine, objective, chosen[:1], None)
        exported = microbatches.predict_batches(engine, Network.outputs, chosen[:1], None)
        if asked.shape != exported.shape or not np.allclose(asked, exported, atol=TOLERANCE):
            raise _NeedsTheModel
        return run(chosen)

    try:
        return task.evaluate(predict_batches, examples)
    except _NeedsTheModel:
        return None


def _cost_of_int8(task: Task, before: Evaluation, after: Evaluation) -> dict[str, Any]:
    """Report what int8 does to the task's metric, and fail if it costs too much."""
    metric = task.metric
    old = before.scores[metric.name]
    new = after.scores[metric.name]
    change = f"int8 takes {metric.name} from {figure(old)} to {figure(new)}"
    interval = intervals.of_difference(
        before.row_scores[metric.name], after.row_scores[metric.name]
    )
    is_beyond_noise = interval is not None and not interval[0] <= 0 <= interval[1]
    if metric.gain(old, new) > WORST_LOSS * abs(old) and is_beyond_noise:
        raise Failed(f"{change}. Export it without --quantize.")
    say(f"{change}.")
    return {"metric": metric.name, "before": old, "after": new}
