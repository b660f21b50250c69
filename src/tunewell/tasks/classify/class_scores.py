"""Judges a classifier's logits against the true labels."""

from typing import Any

import numpy as np

from tunewell.data.labels.targets import Targets, label_counts
from tunewell.errors import quoted
from tunewell.metrics import standard
from tunewell.metrics.evaluation import Cases, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.tasks.classify import calibration


def evaluate(
    logits: np.ndarray, true: np.ndarray, targets: Targets, thresholds: np.ndarray | None
) -> Evaluation:
    """`thresholds` has one for each class. With one label a row, the model abstains below it."""
    kind, names = targets.kind, targets.names
    if kind == "number":
        predicted = logits[:, 0]
        evaluation, badness = standard.numbers(true, predicted), np.abs(predicted - true)
    elif kind == "single":
        predicted = calibration.in_blocks(lambda block: block.argmax(1), logits)
        confidence = calibration.confidences(logits)
        evaluation, badness = (
            standard.single_label(true, predicted, names),
            confidence * (predicted != true),
        )
        evaluation.details["coverage_curve"] = calibration.coverage_curve(
            confidence, predicted == true
        )
        if thresholds is not None:
            answered = confidence >= thresholds[predicted]
            right = int((predicted == true)[answered].sum())
            evaluation.scores["coverage"] = float(answered.mean())
            evaluation.scores["accuracy_when_answering"] = right / max(1, int(answered.sum()))
    else:
        bar = calibration.DEFAULT_THRESHOLD if thresholds is None else thresholds
        predicted = calibration.in_blocks(
            lambda z: calibration.probabilities(z, kind) >= bar, logits
        )
        evaluation = standard.multi_label(true, predicted, names)
        badness = calibration.in_blocks(_worst_error, logits, true, predicted)

    def describe(row: int) -> dict[str, Any]:
        return {
            "label": targets.text_of(true[row]),
            "predicted": targets.text_of(predicted[row]),
            "error" if kind == "number" else "confidence": float(badness[row]),
        }

    evaluation.row_scores["loss"] = RowScores.of(
        "mean", values=calibration.losses(logits, true, kind)
    )
    evaluation.scores["loss"] = evaluation.row_scores["loss"].score()
    evaluation.cases = Cases(np.arange(len(true)), badness, describe, "confident_errors")
    evaluation.predictions = [targets.value_of(label) for label in predicted]
    evaluation.references = [targets.value_of(label) for label in true]
    evaluation.findings = _findings(true, predicted, targets)
    evaluation.outputs = logits
    return evaluation


def _worst_error(logits: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """[rows]: the confidence in a row's most confident wrong decision, among several labels."""
    errors = np.abs(calibration.probabilities(logits, "multiple") - true)
    return np.where(predicted != true, errors, 0).max(1)


def _findings(true: np.ndarray, predicted: np.ndarray, targets: Targets) -> list[str]:
    if targets.kind == "multiple" and true.any() and not predicted.any():
        return ["It predicts no label at all. Try eval.threshold=auto, or more train.epochs."]
    if targets.kind != "number" and (predicted == predicted[0]).all() and (true != true[0]).any():
        return [
            f"It answers {quoted(targets.text_of(predicted[0]))} for every row. "
            "Try more train.epochs, or train.class_weights=balanced."
        ]
    return []


def constant_answers(
    train_labels: np.ndarray, true: np.ndarray, targets: Targets
) -> dict[str, Evaluation]:
    """Scores the answers that ignore the text, each under the words for it."""
    kind, rows = targets.kind, len(true)
    if kind == "number":
        logits = np.full((rows, 1), train_labels.mean(dtype=np.float64))
        return {"Always answering the training rows' mean": evaluate(logits, true, targets, None)}
    counts = label_counts(train_labels, len(targets.names))
    shares = (counts + 0.5) / (len(train_labels) + 1)
    commonest = f"Always answering {quoted(targets.names[counts.argmax()])}"
    if kind == "single":
        logits = np.broadcast_to(np.log(shares), (rows, len(shares)))
        return {commonest: evaluate(logits, true, targets, None)}
    logits = np.broadcast_to(np.log(shares / (1 - shares)), (rows, len(shares)))
    given = {
        commonest: np.arange(len(counts)) == counts.argmax(),
        "Giving every label": counts >= 0,
    }
    given["Giving no label"] = counts < 0
    return {
        method: evaluate(logits, true, targets, np.where(flags, 0.0, 2.0))
        for method, flags in given.items()
    }


def suspects(logits: np.ndarray, true: np.ndarray, targets: Targets) -> list[dict[str, Any]]:
    """The rows whose label the model doesn't believe, the least believed first.

    `confidence` is the probability that the model gives to the label being wrong.
    """
    probs = calibration.probabilities(logits, targets.kind)
    if targets.kind == "number":  # by the error, in robust standard deviations
        suggested, errors = logits[:, 0], np.abs(logits[:, 0] - true)
        deviations = errors / max(1.4826 * float(np.median(errors)), 1e-9)
        doubt, differs = 1 - np.exp(-(deviations**2) / 8), deviations > 3
    elif targets.kind == "single":
        suggested, doubt = logits.argmax(1), 1 - probs[np.arange(len(true)), true]
        differs = suggested != true
    else:
        suggested, doubt = probs >= 0.5, np.abs(probs - true).max(1)
        differs = (suggested != true).any(1)
    return [
        {
            "position": row,
            "label": targets.value_of(true[row]),
            "suggested": targets.value_of(suggested[row]),
            "confidence": float(doubt[row]),
        }
        for row in np.argsort(-doubt, kind="stable").tolist()
        if differs[row]
    ]
