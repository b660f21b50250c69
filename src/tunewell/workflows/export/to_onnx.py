"""Exports to ONNX, and compares onnxruntime's outputs with the trained model's."""

from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from tunewell.console import muted, say
from tunewell.data.examples import Example, Examples, segments_of
from tunewell.errors import Failed, Refused, plural
from tunewell.exporters import onnx
from tunewell.inference.predictor import SAMPLE_TEXTS, Predictor
from tunewell.judging import intervals
from tunewell.judging.verdict import figure
from tunewell.metrics.evaluation import Evaluation
from tunewell.models.network import Network
from tunewell.tasks.base import Task
from tunewell.training import microbatches
from tunewell.workflows.export.rows import NO_ROWS, own_rows

MAX_ROWS = 2000
TOLERANCE = 1e-4  # for outputs up to 10; beyond, it grows with the largest
WORST_LOSS = 0.05  # of the score, that int8 may cost


def export(folder: Path, predictor: Predictor, quantize: str) -> dict[str, Any]:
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

    examples = segments_of(own[1].all()) if own else predictor.sample()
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
    rows = len(own[1]) if own else len(examples)
    say(
        f"On {plural(rows, f'{own[2]} row' if own else 'input')}, "
        f"its outputs are within {difference:.2g} of the trained model's."
    )
    check = {"verified": True, "rows": rows, "max_difference": difference, "tolerance": tolerance}
    if quantize == "fp32":
        return check

    before = _evaluate(own[0], own[1], predictor, run) if own else None
    onnx.quantize(folder)
    check["max_difference_quantized"] = float(np.abs(run(examples) - expected).max())
    if own is None or before is None:
        unchecked = "what int8 does to the task's metric, for which there are no rows"
        say(f"Not checked: {unchecked}.")
        return check | {"verified": False, "not_checked": unchecked}
    after = _evaluate(own[0], own[1], predictor, run)
    assert after is not None
    return check | _cost_of_int8(own[0], before, after)


def _check_tokenizer(folder: Path, predictor: Predictor, max_length: int) -> None:
    alone, spec = Tokenizer.from_file(str(folder / "tokenizer.json")), predictor.spec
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


def _evaluate(task: Task, examples: Examples, predictor: Predictor, run: Any) -> Evaluation | None:
    """None for a task whose evaluation needs more than the model's outputs."""
    if type(task).evaluate is Task.evaluate or type(task).outputs is not Task.outputs:
        return None
    if task.head.output == "pooled":
        task.targets.thresholds = predictor.spec.head.saved_targets(
            predictor.spec.config
        ).thresholds
    return task.evaluate(lambda _, chosen: run(chosen), examples)


def _cost_of_int8(task: Task, before: Evaluation, after: Evaluation) -> dict[str, Any]:
    metric = task.metric
    scores = before.scores[metric.name], after.scores[metric.name]
    change = f"int8 takes {metric.name} from {figure(scores[0])} to {figure(scores[1])}"
    low, high = intervals.of_difference(
        before.row_scores[metric.name], after.row_scores[metric.name]
    ) or (0, 0)
    if metric.gain(scores[0], scores[1]) > WORST_LOSS * abs(scores[0]) and not low <= 0 <= high:
        raise Failed(f"{change}. Export it without --quantize.")
    say(f"{change}.")
    return {"metric": metric.name, "before": scores[0], "after": scores[1]}
