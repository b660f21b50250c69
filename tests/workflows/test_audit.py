import json
from pathlib import Path

import numpy as np
import pytest
from cleanlab.rank import get_label_quality_scores

import manual
import tiny
import tunewell
from tunewell.data.labels.targets import Targets
from tunewell.tasks.classify import calibration, class_scores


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


def test_the_ranking_is_cleanlabs():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(200, 5)), rng.integers(5, size=200)
    found = class_scores.suspects(logits, labels, Targets("single", list("abcde")))
    quality = get_label_quality_scores(labels, calibration.probabilities(logits, "single"))
    assert [row["position"] for row in found] == [
        n for n in quality.argsort() if logits[n].argmax() != labels[n]
    ]


def test_several_labels_are_audited_and_a_language_model_is_refused(model):
    run = tiny.train(model("bert"), tiny.tagged(12), "train.steps=2")
    assert "of 12 rows may have a wrong label" in manual.run("audit", run.path).stdout
    with pytest.raises(tunewell.Refused, match="checks a classifier's labels"):
        tunewell.audit(tiny.train(model("llama"), tiny.exchanges(4), "train.steps=1"))
