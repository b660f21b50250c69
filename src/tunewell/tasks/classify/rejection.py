"""Measures how well a single-label classifier rejects out-of-scope rows.

A text's highest logit tells that better than its confidence does. The confidence is also low for a
text that fits two classes, and high for one that fits none, but one of them less badly (Hendrycks
and others, 2022: "Scaling out-of-distribution detection for real-world settings").
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tunewell.data.labels.targets import OUT_OF_SCOPE, Targets
from tunewell.errors import plural
from tunewell.job.schema import Job
from tunewell.metrics.evaluation import Cases, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.metrics.standard import WITH_REJECTION
from tunewell.tasks.classify import calibration, class_scores

AUROC = "out_of_scope_auroc"
REJECTED = "out_of_scope_rejected"
KEPT = "in_scope_kept"
AUTO_REJECTS_NOTHING = (
    "eval.threshold=auto rejects nothing, since no threshold did better on the evaluation rows. "
    "To reject texts that belong to no class, add some to the data under a label of their own, and "
    "name it in data.out_of_scope. Or set eval.threshold to a number from the report."
)


def auroc(scores: np.ndarray, is_out: np.ndarray) -> float:
    """Return the chance that an in-scope row has a higher score than an out-of-scope one.

    That is the area under the ROC curve. A tie counts as half.
    """
    outside = np.sort(scores[is_out])
    below = np.searchsorted(outside, scores[~is_out], "left")
    below_or_tied = np.searchsorted(outside, scores[~is_out], "right")
    return float((below + below_or_tied).mean() / (2 * len(outside)))


def fit_threshold(scores: np.ndarray, is_out: np.ndarray) -> float | None:
    """Find the threshold with the best sum of the shares rejected and kept (Youden's J).

    Both kinds of row weigh the same in total, since a file's share of out-of-scope rows says little
    about their share in use. The result is None if no threshold is better than rejecting nothing.
    """
    scores = scores.astype(np.float64)
    outside = np.sort(scores[is_out])
    inside = np.sort(scores[~is_out])
    values = np.unique(scores)
    # Midpoints have the widest margin. That of two neighbouring floats may round to the lower one.
    midpoints = (values[:-1] + values[1:]) / 2
    candidates = np.r_[-np.inf, np.where(midpoints > values[:-1], midpoints, values[1:])]
    # These are the shares below each candidate, on a common denominator so that ties are exact.
    rejected = np.searchsorted(outside, candidates) * len(inside)
    lost = np.searchsorted(inside, candidates) * len(outside)
    best = np.argmax(rejected - lost)
    return float(candidates[best]) if best else None


def inherited_logit(config: Any, job: Job, targets: Targets) -> float | None:
    """Return the least logit that a base model has saved, if the run keeps that model's head."""
    least_logit = getattr(config, "least_logit", None)
    if not isinstance(least_logit, float) or targets.kind != "single" or job.train.fit_head:
        return None
    return least_logit if set(targets.names) == set(config.id2label.values()) else None


def about_base_model(config: Any, job: Job, targets: Targets) -> str | None:
    """Say what becomes of a base model's rejection, if the run sets no threshold of its own."""
    if getattr(config, "least_logit", None) is None or job.eval.threshold is not None:
        return None
    outcome = "The new model keeps that threshold, which may reject less after more training."
    if targets.least_logit is None:
        outcome = "The new model has another head, and will reject nothing."
    return (
        f"The base model rejects out-of-scope texts. {outcome} To fit a new threshold, set "
        "data.out_of_scope, and give new rows of both kinds in data.eval."
    )


def evaluate(
    logits: np.ndarray,
    true: np.ndarray,
    targets: Targets,
    thresholds: np.ndarray | None,
    least_logit: float | None,
) -> Evaluation:
    """Score [rows, classes] logits, where some of the `true` labels are `OUT_OF_SCOPE`.

    The usual metrics and the predictions cover only the in-scope rows. An out-of-scope row is a
    mistake if it is not rejected, and any other if it is.
    """
    is_out = true == OUT_OF_SCOPE
    inside = np.flatnonzero(~is_out)
    outside = np.flatnonzero(is_out)
    predicted = logits.argmax(1)
    confidence = calibration.confidences(logits)
    is_rejected = ~calibration.is_answered(logits, thresholds, least_logit)

    answers = np.where(is_rejected, OUT_OF_SCOPE, predicted)

    evaluation = Evaluation({})
    shares = {REJECTED: RowScores.of("share", outside, values=is_rejected[outside])}
    if len(inside):
        evaluation = class_scores.evaluate(
            logits[inside], true[inside], targets, thresholds, least_logit
        )
        for name, rows in evaluation.row_scores.items():
            evaluation.row_scores[name] = replace(rows, positions=inside)
        evaluation.scores[AUROC] = auroc(logits.max(1), is_out)
        shares[KEPT] = RowScores.of("share", inside, values=~is_rejected[inside])
        shares[WITH_REJECTION] = RowScores.of("share", values=answers == true)
    evaluation.row_scores |= shares
    evaluation.scores |= {name: rows.score() for name, rows in shares.items()}

    badness = confidence * (answers != true)

    def describe(row: int) -> dict[str, Any]:
        return {
            "label": targets.text_of(true[row]),
            "predicted": targets.text_of(answers[row]),
            "confidence": float(badness[row]),
        }

    evaluation.cases = Cases(np.arange(len(true)), badness, describe, "confident_errors")
    evaluation.outputs = logits
    return evaluation


def findings(evaluation: Evaluation, is_out: np.ndarray, has_threshold: bool) -> list[str]:
    """Put a result of `evaluate` into words, with advice if the model can reject nothing."""
    scores = evaluation.scores
    outside = plural(int(is_out.sum()), "out-of-scope row")
    summary = f"It rejects {scores[REJECTED]:.1%} of {outside}"
    if is_out.all():
        return [f"{summary}. The other scores need rows of the classes too."]
    inside = plural(int((~is_out).sum()), "in-scope row")
    sentences = [
        f"{summary}, and keeps {scores[KEPT]:.1%} of {inside} (AUROC {scores[AUROC]:.4f}). "
        f"Counting its rejections, it is right on {scores[WITH_REJECTION]:.1%} of all rows. "
        "All other scores count only the in-scope rows, whether they are rejected or not."
    ]
    if not has_threshold:
        assert evaluation.outputs is not None
        best = fit_threshold(calibration.confidences(evaluation.outputs), is_out)
        fix = "Its confidence doesn't tell them apart, so try more rows or another model."
        if best:
            fix = (
                f"On these rows, eval.threshold={best:.6g} would do best. A run fits its own if "
                "it evaluates rows of both kinds that it has not trained on, as in data.eval."
            )
        sentences.append(f"It has no threshold, and so rejects nothing. {fix}")
    return sentences
