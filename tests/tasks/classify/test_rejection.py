"""The scores and the threshold for out-of-scope rows, beside scikit-learn's."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from tunewell.data.labels import out_of_scope
from tunewell.data.labels.label_cells import LabelCell
from tunewell.data.labels.targets import OUT_OF_SCOPE, Targets
from tunewell.tasks.classify import rejection

TARGETS = Targets("single", ["a", "b", "c"], out_of_scope="oos")


@pytest.mark.parametrize("seed", range(10))
def test_the_scores_and_the_threshold_are_those_of_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    true = np.r_[OUT_OF_SCOPE, 0, rng.integers(-1, 3, 40)]
    # Whole numbers give many ties.
    logits = rng.integers(0, 3, (42, 3)) + 1.0 * (true[:, None] == np.arange(3))
    inside = true != OUT_OF_SCOPE
    assert rejection.calibration.confidences(logits) == pytest.approx(softmax(logits, 1).max(1))
    highest = logits.max(1)

    threshold = rejection.fit_threshold(highest, ~inside)
    evaluation = rejection.evaluate(logits, true, TARGETS, None, threshold)
    scores = evaluation.scores
    is_kept = highest >= threshold
    assert scores["out_of_scope_auroc"] == pytest.approx(metrics.roc_auc_score(inside, highest))
    assert scores["in_scope_kept"] == pytest.approx(metrics.recall_score(inside, is_kept))
    assert scores["out_of_scope_rejected"] == pytest.approx(metrics.recall_score(~inside, ~is_kept))
    false_rates, true_rates, _ = metrics.roc_curve(inside, highest)
    youden = scores["in_scope_kept"] + scores["out_of_scope_rejected"] - 1
    assert youden == pytest.approx((true_rates - false_rates).max())

    pair = true[inside], logits[inside].argmax(1)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(*pair, average="macro"))
    assert evaluation.row_scores["accuracy"].positions.tolist() == np.flatnonzero(inside).tolist()
    is_mistake = np.where(inside, (logits.argmax(1) != true) | ~is_kept, is_kept)
    assert scores["accuracy_with_rejection"] == pytest.approx(1 - is_mistake.mean())
    assert ((evaluation.cases.badness > 0) == is_mistake).all()


def test_a_score_that_tells_nothing_apart_rejects_nothing():
    is_out = np.array([True, True, False, False])
    assert rejection.fit_threshold(np.array([0.9, 0.8, 0.6, 0.5]), is_out) is None
    assert rejection.fit_threshold(np.full(4, 0.5), is_out) is None


@pytest.mark.parametrize(
    ("label", "cells", "naming", "expected"),
    [
        ("oos", ["a", "OOS", "b"], ["a", "oos", "b"], ("oos", ["a", "b"])),
        ("oos", ["a", "['oos']", "b"], ["a", "b"], ("oos", ["a", "b"])),
        ("oos", ["0", "1", "2"], ["a", "oos", "b"], ("1", {"a": 0, "b": 2})),
        ("1", ["0", "1.0", "2"], ["a", "oos", "b"], ("1", {"a": 0, "b": 2})),
        ("-1", ["0", "-1", "1"], ["a", "b"], ("-1", {"a": 0, "b": 1})),
        ("oos", ["a", "oos", "b"], {"a": 0, "oos": 1, "b": 2}, ("oos", {"a": 0, "b": 2})),
    ],
)
def test_the_label_is_no_class_however_it_is_written(label, cells, naming, expected):
    label, others, naming = out_of_scope.take_out(label, cells, naming)
    assert (label, naming) == expected and others == cells[::2]
    # A worker reads the stored job, and must come to the same classes.
    assert out_of_scope.take_out(label, cells, naming) == (label, others, naming)
    targets = Targets("single", naming, out_of_scope=label)
    meanings, faults = targets.meanings([LabelCell(cell) for cell in cells])
    assert meanings.tolist() == [0, OUT_OF_SCOPE, 1] and not faults
