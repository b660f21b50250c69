"""With many classes, evaluating and auditing hold no copies of the table of logits."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
from sklearn.metrics import log_loss

import tiny
import tunewell
from tunewell.data.labels.targets import Targets
from tunewell.metrics import standard
from tunewell.tasks.classify import calibration, class_scores
from tunewell.workflows import audit


def test_an_evaluation_needs_less_memory_than_its_logits(monkeypatch):
    monkeypatch.setattr(calibration, "LOGITS_AT_ONCE", 2**14)
    rng = np.random.default_rng(0)
    logits, true = rng.normal(size=(1000, 2000)).astype(np.float32), rng.integers(2000, size=1000)
    targets = Targets("single", list(map(str, range(2000))))
    tracemalloc.start()
    evaluation = class_scores.evaluate(logits, true, targets, None)
    class_scores.constant_answers(true, true, targets)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes / 2

    probs = np.exp(logits.astype(np.float64))
    expected = log_loss(true, probs / probs.sum(1, keepdims=True), labels=range(2000))
    assert evaluation.scores["loss"] == pytest.approx(expected)


def test_the_commonest_confusions_among_several_labels_are_those_of_a_full_count():
    true, predicted = np.random.default_rng(0).random((2, 50, 30)) < 0.4
    table = (true & ~predicted).T.astype(int) @ (predicted & ~true).astype(int)
    expected = Counter(dict(np.ndenumerate(table))).most_common(standard.CONFUSIONS)
    found = standard.multi_label(true, predicted, list(range(30))).details["confusions"]
    assert [((each["label"], each["predicted"]), each["rows"]) for each in found] == expected


@pytest.mark.parametrize("kind", ["single", "multiple", "number"])
@pytest.mark.integration
def test_an_audit_in_blocks_finds_the_same_rows(model, monkeypatch, kind):
    rows = tiny.tagged(30) if kind == "multiple" else tiny.labelled(30)
    if kind == "number":
        rows = [{"text": row["text"], "score": 1.5**n} for n, row in enumerate(rows)]
    run = tiny.train(model("bert"), rows, "train.steps=2")

    def disagreements():
        result = tunewell.audit(run)
        return sorted(result["suspects"] + result["disputed"], key=lambda row: row["line"])

    whole = disagreements()
    monkeypatch.setattr(audit, "ROWS_AT_ONCE", 3)
    expected = [row | {"confidence": pytest.approx(row["confidence"], abs=1e-5)} for row in whole]
    found = disagreements()
    for row in found + expected:
        del row["suggested" if kind == "number" else "file"]
    assert whole and found == expected
