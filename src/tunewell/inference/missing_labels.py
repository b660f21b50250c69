"""Scores a classifier on rows whose label it lacks, for `compare`. Such a row counts as wrong."""

from dataclasses import replace
from typing import Any

import numpy as np

from tunewell.data.labels import label_names, soft_labels, targets
from tunewell.data.labels.label_cells import LabelCell
from tunewell.data.labels.targets import OUT_OF_SCOPE, Targets
from tunewell.data.rows import BadRow
from tunewell.metrics import standard
from tunewell.metrics.evaluation import Cases, Evaluation

# Under a name-to-number mapping, an added class gets a number that no cell holds.
_UNUSED_NUMBER = 10**18


def with_missing(own: Targets, cells: list[LabelCell]) -> Targets:
    """Return a model's classes, followed by any labels in the data's `cells` that it lacks.

    If the model knows none of the cells' labels, they are spelled in another way. Its classes are
    then returned as they are, so that the rows are refused.
    """
    texts = targets.spell(cells, own.naming)
    if own.kind not in ("single", "multiple") or soft_labels.are_soft(texts, own.naming):
        return own
    _, faults = own.meanings(cells)
    found = targets.infer(own.kind, [texts[index] for index in faults], None, own.separator).names
    classes = label_names.classes_of(found, own.naming)
    missing = [name for name, each in zip(found, classes, strict=True) if isinstance(each, BadRow)]
    if not missing or (len(faults) == len(cells) and missing == found):
        return own
    if isinstance(own.naming, dict):
        numbers = {name: _UNUSED_NUMBER + index for index, name in enumerate(missing)}
        return replace(own, naming=own.naming | numbers)
    return replace(own, naming=own.naming + missing)


def without_missing(true: np.ndarray, known: int) -> np.ndarray:
    """Return the true labels without the classes beyond a model's first `known` ones.

    A multi-label matrix loses their columns, and a single label among them becomes class 0.
    """
    return true[:, :known] if true.ndim == 2 else np.where(true < known, true, 0)


def rescored(evaluation: Evaluation, true: np.ndarray, classes: Targets, known: int) -> Evaluation:
    """Score an evaluation's predictions again, against labels of which the model lacks some.

    The result has no loss, since that is infinite.

    Args:
        evaluation: The evaluation on the labels of `without_missing`.
        true: Class indices as [rows], or flags as [rows, classes].
        classes: From `with_missing`.
        known: How many of those are the model's own.
    """
    assert evaluation.cases is not None
    index_of = {name: index for index, name in enumerate(classes.names)}
    in_scope = np.arange(len(true))
    if true.ndim == 1:
        in_scope = np.flatnonzero(true != OUT_OF_SCOPE)  # Only these rows have predictions.
        true = true[in_scope]
        predicted = np.array([index_of[name] for name in evaluation.predictions])
        result = standard.single_label(true, predicted, classes.names)
        is_missing = true >= known
    else:
        predicted = np.zeros_like(true)
        for row, names in enumerate(evaluation.predictions):
            predicted[row, [index_of[name] for name in names]] = True
        result = standard.multi_label(true, predicted, classes.names)
        is_missing = true[:, known:].sum(1) > 0

    def describe(row: int) -> dict[str, Any]:
        return {"label": classes.text_of(true[row]), "predicted": classes.text_of(predicted[row])}

    positions = evaluation.cases.positions[in_scope]
    for name, rows in result.row_scores.items():
        result.row_scores[name] = replace(rows, positions=positions)
    badness = np.where(is_missing, 1.0, evaluation.cases.badness[in_scope])
    result.cases = Cases(positions, badness, describe)
    result.predictions = evaluation.predictions
    result.details["missing_labels"] = {
        "labels": classes.names[known:],
        "positions": positions[is_missing].tolist(),
    }
    return result
