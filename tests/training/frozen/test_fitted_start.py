"""A text classifier that starts from a head fitted on its pooled features."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import tiny
import tunewell
from interruptions import stop_after
from tunewell.exporters.checkpoint import export_step
from tunewell.runs.consent import job_of
from tunewell.runs.folder import RunFolder

FITTED = "train.fit_head=true"
STILL = "train={steps: 1, learning_rate: 0}"
WIDE = {"hidden_size": 128, "num_hidden_layers": 1, "initializer_range": 0.05}


def logits_of(run, texts):
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(run.path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    with torch.no_grad():
        return plain(**tokenizer(texts, padding=True, return_tensors="pt")).logits


def centred_means(folder, texts, names):
    """Returns the features of the texts and then of the names, centred on those of the texts."""
    body = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        hidden = [body(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts + names]
    means = torch.stack([each.mean(0) for each in hidden])
    means = F.layer_norm(means, means.shape[1:])
    return F.layer_norm(means - means[: len(texts)].mean(0), means.shape[1:]).double().numpy()


def layers_of(run):
    return transformers.AutoConfig.from_pretrained(run.path / "model").num_hidden_layers


@pytest.mark.parametrize(
    ("kind", "uses_names"),
    [("bert", True), ("distilbert", False), ("roberta", False), ("deberta-v2", False)],
)
def test_the_start_is_logistic_regression_on_the_mean_in_plain_transformers(
    model, kind, uses_names, monkeypatch
):
    monkeypatch.setattr("tunewell.training.frozen.class_names.agreement", lambda *_: uses_names)
    monkeypatch.setattr("tunewell.training.frozen.regression.choose_penalty", lambda rows: 0.1)
    rows = tiny.labelled(30)
    texts = [row["text"] for row in rows]
    labels = [row["label"] for row in rows]
    names = sorted(set(labels)) if uses_names else []
    features = centred_means(model(kind), texts, names)
    features -= features.mean(0)
    features /= np.sqrt((features**2).sum(1).mean())
    features = np.pad(features, [(0, 0), (0, 1)], constant_values=1)
    oracle = LogisticRegression(C=10, fit_intercept=False, tol=1e-8)
    expected = oracle.fit(features, labels + names).predict_proba(features[: len(rows)])

    run = tiny.train(model(kind), rows, FITTED, STILL)
    probabilities = logits_of(run, texts).softmax(1).numpy()
    # The first token keeps a small extra weight, and neither tanh nor GELU is quite linear.
    assert probabilities == pytest.approx(expected, abs=0.05)
    confidences = [result["confidence"] for result in tunewell.predict(run, texts)]
    assert confidences == pytest.approx(probabilities.max(1), abs=1e-4)


def test_the_start_is_the_baseline_and_is_kept_if_training_does_harm(model):
    test = tiny.write("test.jsonl", tiny.labelled(12, 1))
    job = model("bert"), tiny.labelled(30), FITTED, f"data.test={test}", "data.holdout=9"
    start = tiny.train(*job, STILL)
    ruined = tiny.train(*job, "train={steps: 3, learning_rate: 1.0, warmup: 0}")
    assert ruined.summary["best_step"] == 0
    assert ruined.summary["baseline/frozen"] == start.summary["test/accuracy"]
    assert tiny.relative_error(tiny.weights(ruined), tiny.weights(start)) == 0


def test_a_run_resumes_exactly_without_fitting_again(model, monkeypatch):
    # This penalty also turns token dropout on.
    monkeypatch.setattr("tunewell.training.frozen.regression.choose_penalty", lambda rows: 0.1)
    job = model("bert"), tiny.labelled(24), FITTED, "data.holdout=6", "train.steps=4"
    unbroken = tiny.train(*job)
    with pytest.raises(tunewell.Interrupted):
        tiny.train(*job, "name=stopped", train={"callbacks": [stop_after(2)]})
    monkeypatch.delattr("tunewell.training.frozen.linear_probe.fit_head")
    resumed = tunewell.resume("stopped")
    assert tiny.steps(resumed) == tiny.steps(unbroken)
    assert resumed.summary["baseline/frozen"] == unbroken.summary["baseline/frozen"]
    assert tiny.relative_error(tiny.weights(resumed), tiny.weights(unbroken)) == 0


def test_training_on_keeps_one_averaging_layer_and_another_head_drops_it(model):
    rows = tiny.labelled(12)
    first = tiny.train(model("bert"), rows, FITTED, "train.steps=2")
    further = tiny.train(first.path, rows, "train.steps=2")
    assert layers_of(first) == layers_of(further) == 3
    before, after = tiny.weights(first), tiny.weights(further)
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    pooling = {name for name in before if ".layer.2." in name or "pooler" in name}
    assert pooling - unchanged == {"bert.encoder.layer.2.attention.output.LayerNorm.bias"}
    assert "bert.encoder.layer.1.output.dense.weight" not in unchanged

    tagger = tiny.train(first.path, tiny.with_entities(6), "train.steps=1")
    assert layers_of(tagger) == 2
    assert "fixed_pooling" not in (tagger.path / "model/config.json").read_text()
    with pytest.raises(tunewell.Refused, match="last layer averages its tokens"):
        tiny.train(first.path, tiny.with_entities(6), "train.steps=1", "lora.rank=2")


@pytest.mark.parametrize("keys", [[], ["train.freeze=all"]])
def test_a_checkpoint_alone_gives_the_same_model(model, keys):
    run = tiny.train(model("bert"), tiny.labelled(12), FITTED, "train.steps=2", *keys)
    (run.path / "fitted-head.safetensors").unlink()
    folder = RunFolder(run.path)
    Path("again").mkdir()
    export_step(Path("again"), folder, job_of(folder), 2)
    again = load_file("again/model.safetensors")
    assert tiny.relative_error(again, load_file(run.path / "model/model.safetensors")) == 0


def test_it_is_the_default_and_a_new_class_is_fitted_anew(model):
    base, rows = model("bert", config=WIDE), tiny.labelled(30)
    two_classes = [row for row in rows if row["label"] != "mid"]
    first = tiny.train(base, two_classes, STILL)
    further, anew = (tiny.train(start, rows, STILL) for start in (first.path, base))
    assert layers_of(further) == 2
    assert tiny.relative_error(tiny.weights(further), tiny.weights(anew)) < 1e-5

    def resolved(*keys, start=base):
        job = tiny.prepared(start, rows, "data.holdout=6", *keys).job
        return job.train.fit_head, job.eval.best_by

    def held_out(*keys):
        test = tiny.write("test.jsonl", tiny.labelled(6, 1))
        return (
            "eval"
            in tiny.prepared(base, rows, "data.holdout=null", f"data.test={test}", *keys).splits
        )

    assert not held_out()
    assert held_out("eval.patience=2") and held_out("data.holdout=3")
    assert resolved() == (True, "loss")
    assert resolved("eval.metric=accuracy") == (True, None)
    assert resolved("train.fit_head=false") == (False, None)
    assert resolved("lora.rank=2") == (True, "loss")
    assert resolved(start=anew.path) == (None, None)


def test_a_model_that_was_trained_on_its_first_token_gets_no_averaging_layer(model):
    base = Path(shutil.copytree(model("bert"), "base"))
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [{"path": p, "type": f"sentence_transformers.models.{kind}"} for p, kind in modules]
    (base / "modules.json").write_text(json.dumps(listed))
    (base / "1_Pooling").mkdir()
    (base / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    assert layers_of(tiny.train(base, tiny.labelled(9), FITTED, STILL)) == 2


@pytest.mark.parametrize(
    ("kind", "keys", "layers"),
    [("mpnet", [], 3), ("modernbert", [], 2), ("distilbert", ["lora.rank=2"], 2)],
)
@pytest.mark.integration
def test_other_encoders_and_adapters_start_fitted_and_keep_their_pooling_fixed(
    model, kind, keys, layers
):
    rows = tiny.labelled(30)
    texts = [row["text"] for row in rows]
    start = tiny.train(model(kind), rows, FITTED, STILL, *keys)
    trained = tiny.train(model(kind), rows, FITTED, "train.steps=2", *keys)
    assert layers_of(trained) == layers

    unfitted = tiny.train(model(kind), rows, STILL, *keys)
    file = tiny.write("again.jsonl", rows)
    assert tunewell.eval(start, file)["loss"] < tunewell.eval(unfitted, file)["loss"] - 0.1
    before, after = tiny.weights(start), tiny.weights(trained)
    between = [name for name in before if re.search(r"(classifier|head)\.dense|pre_class", name)]
    assert between and all(torch.equal(before[name], after[name]) for name in between)
    assert tiny.relative_error(after, before) > 0

    plain = (tunewell.merge(trained) if keys else trained).path / "model"
    answers = transformers.pipeline("text-classification", str(plain), device="cpu")(texts)
    confidences = [result["confidence"] for result in tunewell.predict(trained, texts)]
    assert confidences == pytest.approx([answer["score"] for answer in answers], abs=1e-4)


def test_a_fit_that_can_not_be_done_is_refused(model):
    with pytest.raises(tunewell.Refused, match=r"train\.fit_head: it is for encoders"):
        tiny.prepared(model("llama"), tiny.labelled(9), FITTED)
