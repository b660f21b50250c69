"""The default classifier on a few rows of some of BANKING77's intents."""

import csv
import random

import pytest
from sklearn.metrics import roc_auc_score

import tiny
import tunewell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]


def by_intent(file):
    rows = {}
    with open(file, newline="", encoding="utf-8") as stream:
        for row in csv.DictReader(stream):
            example = {"text": row["text"], "label": row["category"]}
            rows.setdefault(row["category"], []).append(example)
    return rows


def draw(data, intents, each, seed=0):
    """Returns a few training rows of some intents, their test rows, and the other intents' test rows."""
    train, test = (by_intent(data / "banking77" / name) for name in ("train.csv", "test.csv"))
    rng = random.Random(seed)
    chosen = rng.sample(sorted(train), intents)
    return (
        [row for name in chosen for row in rng.sample(train[name], each)],
        [row for name in chosen for row in test[name]],
        [row for name in test if name not in chosen for row in test[name]],
    )


@pytest.mark.parametrize("seed", range(3))
def test_other_intents_are_rejected_nearly_as_well_as_by_the_nearest_row(data, seed):
    from sentence_transformers import SentenceTransformer

    train, test, others = draw(data, 15, 8, seed)
    outside = [row | {"label": "other"} for row in random.Random(0).sample(others, 620)]
    run = tunewell.train(
        data={
            "train": tiny.write("train.jsonl", train + outside[:20]),
            "test": tiny.write("test.jsonl", test + outside[20:]),
            "out_of_scope": "other",
        }
    )
    print({key: value for key, value in run.summary.items() if key.startswith(("test/", "base"))})
    encode = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode
    known, asked = (encode([row["text"] for row in rows]) for rows in (train, test + outside[20:]))
    nearest = roc_auc_score([1] * len(test) + [0] * 600, (asked @ known.T).max(1))
    print({"nearest row": nearest})
    assert run.summary["test/out_of_scope_auroc"] >= max(0.85, nearest - 0.05)


def test_adding_a_class_is_as_good_as_training_anew(data):
    train, test, _ = draw(data, 16, 8)
    new_class = train[-1]["label"]

    def trained(rows, **keys):
        return tunewell.train(data={"train": tiny.write("train.jsonl", rows), "holdout": 0}, **keys)

    def accuracies(run):
        answers = tunewell.predict(run, [row["text"] for row in test])
        right = [
            row for row, got in zip(test, answers, strict=True) if got["label"] == row["label"]
        ]
        return len(right) / len(test), sum(row["label"] == new_class for row in right) / 40

    earlier = trained([row for row in train if row["label"] != new_class])
    added = accuracies(trained(train, model=earlier.path))
    anew = accuracies(trained(train))
    print({"added": added, "anew": anew})
    assert added[0] >= anew[0] - 0.015 and added[1] >= max(0.5, anew[1] - 0.1)


def test_audit_is_precise_on_200_rows(data):
    rows, _, _ = draw(data, 20, 10)
    rng = random.Random(0)
    names = sorted({row["label"] for row in rows})
    flipped = set(rng.sample(range(len(rows)), 6))
    for index in flipped:
        rows[index]["label"] = rng.choice([name for name in names if name != rows[index]["label"]])
    run = tunewell.train(data={"train": tiny.write("flipped.jsonl", rows)})
    suspects = {row["line"] - 1 for row in tunewell.audit(run)["suspects"]}
    print({"suspects": len(suspects), "flipped among them": len(suspects & flipped)})
    assert len(suspects & flipped) >= max(4, len(suspects) / 2)
