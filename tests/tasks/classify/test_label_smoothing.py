"""train.label_smoothing, against torch's cross-entropy on plain transformers' logits."""

import pytest
import torch
import torch.nn.functional as F

import contract
import networks
import tiny
import tunewell
from tunewell.models import blocks, fast
from tunewell.models.batch import Batch
from tunewell.models.fast import check

SMOOTHED = "train.label_smoothing=0.2"


@pytest.mark.parametrize("rows", [tiny.labelled(7), tiny.tagged(7)], ids=["single", "multiple"])
def test_a_classifier(model, rows):
    keys = SMOOTHED, "train.dropout=0", "train.class_weights={low: 3}"
    run, gradient = tiny.gradient(model("bert"), rows, *keys)
    plain, tokenizer = contract.plain(contract.CASES["classify"], run)
    logits = torch.cat([plain(**contract.encoded(tokenizer, r["text"])).logits for r in rows])
    names = list(plain.config.id2label.values())
    weights = torch.tensor([3.0 if name == "low" else 1.0 for name in names])
    if "label" in rows[0]:
        labels = torch.tensor([names.index(row["label"]) for row in rows])
        loss = F.cross_entropy(logits, labels, weights, label_smoothing=0.2)
    else:
        flags = torch.tensor([[0.9 if n in row["labels"] else 0.1 for n in names] for row in rows])
        loss = F.binary_cross_entropy_with_logits(logits, flags, pos_weight=weights)
    loss.backward()
    assert tiny.steps(run) == pytest.approx([loss.item()], rel=1e-5)
    assert tiny.relative_error(gradient, tiny.gradients_of(plain)) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gemma2", "cohere", "t5"])
def test_a_language_model_on_each_path(model, kind):
    network, plain, ready = networks.build(model(kind), "sft", False, SMOOTHED)
    expected = networks.theirs(plain, ready)
    assert "chunked-logits" in network.fast_paths
    networks.assert_same(networks.ours(network, ready), expected)
    fast.use(network, [])
    networks.assert_same(networks.ours(network, ready), expected)
    if kind == "llama":  # in XLA's fixed shapes
        examples = tiny.examples(ready)
        assert check.select_layout(
            network, ready.task.head.probe_for(ready.task.job), Batch(examples[:3])
        )[0].paths
        batch = blocks.Blocks(examples, blocks.BlockShape(len(examples), 64, 2))
        assert network(ready.task.loss, batch).item() == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize(("kind", "rows"), [("bert", tiny.labelled), ("llama", tiny.exchanges)])
def test_the_evaluations_loss_is_not_smoothed(model, kind, rows):
    job = model(kind), rows(20), "train={steps: 1, learning_rate: 0}", "data.holdout=4"
    plain, smoothed = tiny.train(*job), tiny.train(*job, SMOOTHED)
    assert smoothed.summary["eval/loss"] == plain.summary["eval/loss"]
    assert tiny.steps(smoothed) != tiny.steps(plain)


@pytest.mark.parametrize(
    ("kind", "rows", "message"),
    [
        ("llama", tiny.preferences, "is for the task classify, sft or tag, and this is dpo"),
        ("bert", contract.counted, "has no use with data.label_type=number"),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(model, kind, rows, message):
    with pytest.raises(tunewell.Refused, match=message):
        tiny.train(model(kind), rows(8), SMOOTHED)
