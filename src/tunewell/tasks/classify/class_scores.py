"""Scores a classifier's logits against the true labels."""

from typing import Any

import numpy as np

from tunewell.data.labels.targets import Targets, label_counts
from tunewell.errors import plural, quoted
from tunewell.metrics import standard
from tunewell.metrics.evaluation import Cases, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.tasks.classify import calibration, label_noise

FEWEST_MISSED_ROWS = 2  # A class with one row that is missed is only one mistake.
MOST_NAMED = 5


def evaluate(
    logits: np.ndarray,
    true: np.ndarray,
    targets: Targets,
    thresholds: np.ndarray | None,
    least_logit: float | None = None,
) -> Evaluation:
    """Compute a classifier's metrics from its [rows, classes] logits.

    `thresholds` has one confidence for each class. A multi-label model gives the labels that reach
    theirs, and a single-label model abstains if its best class doesn't, or is below `least_logit`.
    """
    kind = targets.kind
    # `badness` is [rows]. It orders the mistakes in the report, and is 0 for a right answer.
    if kind == "number":
        predicted = logits[:, 0]
        evaluation = standard.numbers(true, predicted)
        badness = np.abs(predicted - true)
    elif kind == "single":
        predicted = calibration.in_blocks(lambda block: block.argmax(1), logits)
        confidence = calibration.confidences(logits)
        is_right = predicted == true
        evaluation = standard.single_label(true, predicted, targets.names)
        badness = confidence * ~is_right
        evaluation.details["coverage_curve"] = calibration.coverage_curve(confidence, is_right)
        if thresholds is not None or least_logit is not None:
            answered = calibration.is_answered(logits, thresholds, least_logit)
            right = int(is_right[answered].sum())
            evaluation.scores["coverage"] = float(answered.mean())
            evaluation.scores["accuracy_when_answering"] = right / max(1, int(answered.sum()))
    else:
        cutoff = calibration.DEFAULT_THRESHOLD if thresholds is None else thresholds
        predicted = calibration.in_blocks(
            lambda block: calibration.probabilities(block, kind) >= cutoff, logits
        )
        evaluation = standard.multi_label(true, predicted, targets.names)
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
    """Return the confidence of each multi-label row's most confident wrong decision, as [rows]."""
    errors = np.abs(calibration.probabilities(logits, "multiple") - true)
    return np.where(predicted != true, errors, 0).max(1)


def _findings(true: np.ndarray, predicted: np.ndarray, targets: Targets) -> list[str]:
    """Return advice for a model that gives the same answer to every row, or never gives some."""
    if targets.kind == "multiple" and true.any() and not predicted.any():
        return ["It predicts no label at all. Try eval.threshold=auto, or more train.epochs."]
    if targets.kind != "number" and (predicted == predicted[0]).all() and (true != true[0]).any():
        return [
            f"It answers {quoted(targets.text_of(predicted[0]))} for every row. "
            "Try more train.epochs, or train.class_weights=balanced."
        ]
    return [] if targets.kind == "number" else _about_missed_classes(true, predicted, targets.names)


def _about_missed_classes(true: np.ndarray, predicted: np.ndarray, names: list[str]) -> list[str]:
    """Name the classes that the rows have and the model never predicts, the commonest first."""
    counts = label_counts(true, len(names))
    is_missed = (counts >= FEWEST_MISSED_ROWS) & (label_counts(predicted, len(names)) == 0)
    missed = sorted(np.flatnonzero(is_missed), key=lambda index: -counts[index])
    if not missed:
        return []
    named = ", ".join(
        f"{quoted(names[index])} ({plural(int(counts[index]), 'row')})"
        for index in missed[:MOST_NAMED]
    )
    if len(missed) > MOST_NAMED:
        named += f" and {len(missed) - MOST_NAMED:,} more"
    return [f"It never predicts {named}. Add such rows, or try train.class_weights=balanced."]


def constant_answers(
    train_labels: np.ndarray, true: np.ndarray, targets: Targets
) -> dict[str, Evaluation]:
    """Evaluate the baselines that ignore the input. The keys describe them for the report."""
    kind = targets.kind
    rows = len(true)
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
        "Giving every label": np.ones(len(counts), bool),
        "Giving no label": np.zeros(len(counts), bool),
    }
    # Every probability reaches a threshold of 0, and none reaches a threshold of 2.
    return {
        method: evaluate(logits, true, targets, np.where(flags, 0.0, 2.0))
        for method, flags in given.items()
    }


def suspects(logits: np.ndarray, true: np.ndarray, targets: Targets) -> list[dict[str, Any]]:
    """List the rows on which out-of-sample logits contradict the label, the most doubtful first.

    Each row's `confidence` estimates the probability that its label is wrong.
    """
    if targets.kind == "number":
        suggested = logits[:, 0]
        errors = np.abs(suggested - true)
        # The median error times 1.4826 estimates the standard deviation, whatever the outliers.
        deviations = errors / max(1.4826 * float(np.median(errors)), 1e-9)
        doubt = 1 - np.exp(-(deviations**2) / 8)
        differs = deviations > 3
    elif targets.kind == "single":
        suggested = calibration.in_blocks(lambda block: block.argmax(1), logits)
        doubt = label_noise.doubts(logits, true, targets.kind)
        differs = suggested != true
    else:
        suggested = logits >= 0
        doubt = label_noise.doubts(logits, true, targets.kind)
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
