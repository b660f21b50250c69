"""Data whose loss has no gradient, or whose score can't be wrong, is repaired or refused."""

import pytest

import tiny
import tunewell
from tunewell import Refused

WORDS = ["hot", "cold", "sun", "snow", "rain", "day", "was", "the"]


def pairs(**more):
    return [{"sentence1": f"the {word}", "sentence2": f"{word} day", **more} for word in WORDS]


@pytest.mark.parametrize("one", [1, "1.0", True])
def test_pairs_that_all_score_one_train_as_positive_pairs(model, one):
    ready = tiny.prepared(model("bert"), pairs(score=one), "task=embed")
    assert ready.job.data.columns.roles() == {"anchor": ["sentence1"], "positive": ["sentence2"]}
    assert ready.task.metric.name == "ndcg@10"
    assert not any("score" in warning for warning in ready.facts["warnings"])


def test_one_other_score_anywhere_keeps_the_scores(model):
    rows = pairs(score=1) * 300 + pairs(score=0)[:1]
    assert tiny.prepared(model("bert"), rows, "task=embed", "data.holdout=0").job.data.columns.score


@pytest.mark.parametrize(
    ("kind", "rows", "keys", "message"),
    [
        ("bert", pairs(score=0), ["task=embed"], "Every training pair has the score 0"),
        ("bert", pairs(score=5), ["task=embed"], "as positive pairs: .*score: null"),
        ("bert", pairs(score=1), ["task=classify"], "has the score '1'.*train a reranker"),
        ("bert", pairs(label="a"), ["data.labels=[a, b]"], "has the label 'a'"),
        ("bert", pairs(label=["a", "b"]), [], "has the label 'a, b'"),
        ("bert", pairs(label=[0.3, 0.7]), [], "nothing to tell apart"),
        ("bert", [{"query": "day", "positive": w} for w in WORDS], [], "No query has a negative"),
        ("bert", [{"query": w, "positive": "a day"} for w in WORDS], [], "No query has a negative"),
        ("bert", [{"query": w, "positive": "a day"} for w in WORDS], ["data.mine_negatives=1"], "No query has a negative"),
        ("bert", [{"query": "day", "positive": w, "negative": w} for w in WORDS], ["task=classify"], "needs negatives"),
        ("llama", [{"prompt": w, "completion": " day", "label": True} for w in WORDS], [], "task=sft"),
        ("llama", [{"prompt": w, "completion": " day", "label": False} for w in WORDS], [], "rated bad"),
    ],
)  # fmt: skip
def test_rows_without_contrast_are_refused_before_training(model, kind, rows, keys, message):
    with pytest.raises(Refused, match=message):
        tiny.prepared(model(kind), rows, *keys)


@pytest.mark.parametrize("keys", [["task=embed"], ["task=classify", "data.mine_negatives=1"]])
def test_a_holdout_of_one_passage_is_ranked_among_the_training_passages(model, keys):
    rows = [{"query": f"{a} {b} was", "passage": f"{c} day"}
            for a, c in zip(WORDS, reversed(WORDS), strict=True) for b in WORDS]  # fmt: skip
    data = {"train": rows, "holdout": 8}
    run = tunewell.train(f"model={model('bert')}", "train.steps=1", *keys, data=data)
    assert run.summary["rows/eval"] == 8
    assert run.summary["eval/ndcg@10"] < 1 and run.summary["verdict/baseline"] < 1
    with pytest.raises(Refused, match="any model would get a perfect score"):
        tunewell.eval(run, rows[:8])
