import json
from pathlib import Path

import numpy as np
import pytest

import manual
import tiny
import tunewell
from tunewell.data.labels.targets import Targets
from tunewell.tasks.classify import class_scores
from tunewell.workflows.audit import SUSPECT_FROM


@pytest.mark.integration
def test_flipped_labels_conflicts_and_shared_rows_are_found(model):
    rows, flipped = tiny.labelled(240), range(1, 240, 21)
    for index in flipped:
        rows[index]["label"] = "high"
    rows.append(rows[0] | {"label": "mid"})
    test = tiny.write("test.jsonl", [*tiny.labelled(3, 9), rows[5]])
    keys = (
        "train={epochs: 12, batch_size: 32, learning_rate: 0.003}",
        "data.holdout=30",
        f"data.test={test}",
    )
    run = tiny.train(model("bert"), rows, *keys, "eval.every=100")
    result = json.loads(manual.run("audit", run.path, "--json", "--to", "suspects.jsonl").stdout)
    suspects = result["suspects"]
    assert len({row["line"] - 1 for row in suspects[:13]} & set(flipped)) >= 10
    for row in suspects:
        assert (
            rows[row["line"] - 1] == {"text": row["text"], "label": row["label"]}
            and row["suggested"] != row["label"]
        )
    assert result["rows"] == 241 and suspects == sorted(
        suspects, key=lambda row: -row["confidence"]
    )
    assert list(map(json.loads, Path("suspects.jsonl").read_text().splitlines())) == suspects
    (conflict,) = result["conflicts"]
    assert [(row["line"], row["label"]) for row in conflict["rows"]] == [(1, "low"), (241, "mid")]
    assert [(row["line"], row["test_line"]) for row in result["shared_with_test"]] == [(6, 4)]


def noisy(kind, flips, scale, strength=2.5):
    """Logits for 600 rows, labels that follow them at temperature `scale`, and the flipped rows."""
    rng = np.random.default_rng(0)
    logits = strength * (rng.normal(size=(600, 8)) + 3 * np.eye(8)[rng.integers(8, size=600)])
    if kind == "multiple":
        logits -= 2 * strength
        logits *= 2
        labels = logits + rng.logistic(size=logits.shape) > 0
        labels[:flips, 0] ^= True
    else:
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        labels[:flips] = (labels[:flips] + rng.integers(1, 8, flips)) % 8
    found = class_scores.suspects(scale * logits, labels, Targets(kind, list("abcdefgh")))
    return {row["position"] for row in found if row["confidence"] >= SUSPECT_FROM}, len(found)


@pytest.mark.parametrize("kind", ["single", "multiple"])
@pytest.mark.parametrize("scale", [0.1, 5], ids=["timid", "overconfident"])
def test_flipped_labels_are_told_from_the_models_own_mistakes_at_any_temperature(kind, scale):
    suspects, _ = noisy(kind, 30, scale)
    hits = len(suspects & set(range(30)))
    assert hits >= 20 and hits >= 0.65 * len(suspects)
    suspects, disagreements = noisy(kind, 0, scale)
    assert len(suspects) <= 3 and disagreements > 30


def test_a_model_that_knows_nothing_accuses_no_row():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(200, 5)), rng.integers(5, size=200)
    found = class_scores.suspects(logits, labels, Targets("single", list("abcde")))
    assert found and max(row["confidence"] for row in found) < SUSPECT_FROM


def test_a_cross_validated_run_is_audited_without_training(model, monkeypatch):
    rows = [row | {"id": n} for n, row in enumerate(tiny.labelled(12))]
    run = tiny.train(model("bert"), rows, "train.steps=1", "eval.folds=2")
    monkeypatch.setattr("tunewell.workflows.audit.FoldTrainer", None)
    result = tunewell.audit(run)
    found = {(row["id"], row["suggested"]) for row in result["suspects"] + result["disputed"]}
    mistakes = map(json.loads, (run.path / "errors.jsonl").read_text().splitlines())
    assert found and found == {(row["id"], row["predicted"]) for row in mistakes}


def test_several_labels_are_audited_and_a_language_model_is_refused(model):
    run = tiny.train(model("bert"), tiny.tagged(12), "train.steps=2")
    assert "of 12 rows may have a wrong label" in manual.run("audit", run.path).stdout
    with pytest.raises(tunewell.Refused, match="checks a classifier's labels"):
        tunewell.audit(tiny.train(model("llama"), tiny.exchanges(4), "train.steps=1"))
