"""The frozen baseline of runs that don't start from the mean of the tokens."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression

import tiny

WIDE = {"hidden_size": 128, "num_hidden_layers": 1, "initializer_range": 0.05}
STILL = "train={steps: 1, learning_rate: 0}"


def embeddings(folder, texts):
    body = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        means = [body(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in texts]
    return torch.nn.functional.normalize(torch.stack(means)).double().numpy()


def test_a_run_without_the_fitted_start_is_set_beside_scikit_learn(model, monkeypatch):
    monkeypatch.setattr("tunewell.training.frozen.regression.choose_penalty", lambda *_, **__: 0.1)
    base, rows = model("bert", config=WIDE), tiny.labelled(90)
    test = tiny.write("test.jsonl", rows[60:])
    keys = f"data.test={test}", "eval.repeats=keep", "eval.metric=loss", "train.fit_head=false"
    run = tiny.train(base, rows[:60], STILL, *keys)

    features = embeddings(base, [row["text"] for row in rows])
    features -= features[:60].mean(0)
    features /= np.sqrt((features[:60] ** 2).sum(1).mean())
    features = np.pad(features, [(0, 0), (0, 1)], constant_values=1)
    labels = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    oracle = LogisticRegression(C=10, fit_intercept=False, tol=1e-8).fit(features[:60], labels[:60])
    expected = -oracle.predict_log_proba(features[60:])[np.arange(30), labels[60:]].mean()
    assert run.summary["baseline/frozen"] == pytest.approx(expected, abs=1e-3)


def test_similarities_that_the_frozen_model_knows_get_the_advice_to_embed(model):
    base = model("bert", config=WIDE)
    texts = [row["text"] for row in tiny.labelled(160)]
    vectors = embeddings(base, texts)
    rows = [
        {"sentence1": texts[i], "sentence2": texts[80 + i], "score": vectors[i] @ vectors[80 + i]}
        for i in range(80)
    ]
    run = tiny.train(base, rows, STILL, "task=classify", "data.holdout=20", "eval.metric=pearson")
    assert run.summary["baseline/frozen"] > 0.99
    assert any("task=embed" in finding for finding in run.summary["verdict/findings"])


def test_it_learns_from_a_sample_if_all_rows_would_take_too_long(model, monkeypatch):
    monkeypatch.setattr("tunewell.training.frozen.baseline.FEWEST_TOKENS", 300)
    keys = STILL, "train.fit_head=false", "data.holdout=10"
    run = tiny.train(model("bert", config=WIDE), tiny.labelled(100), *keys)
    assert 0 < run.summary["verdict/frozen_sample"] < run.summary["rows/train"]
