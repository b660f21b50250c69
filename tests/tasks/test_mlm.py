import numpy as np
import pytest
import torch

import contract
import tiny
import tunewell
from tunewell.engines.world import World
from tunewell.models.batch import Batch
from tunewell.training import setup


def test_masks_follow_berts_shares_and_depend_on_seed_step_and_example_alone(model):
    ready = tiny.prepared(model("bert"), [{"text": "hot sun " * 3000}], "task=mlm")
    examples, make_step = tiny.examples(ready), ready.task.make_step
    assert sum(len(example) - 2 for example in examples) == 6001 and not ready.facts["truncated"]
    masked = [each for step in range(5) for each in make_step(examples, 0, step)]
    assert not any(each.fields["loss_mask"][[0, -1]].any() for each in masked)
    tokens = np.concatenate([each.tokens for each in masked])
    targets, chosen = (
        np.concatenate([e.fields[n] for e in masked]) for n in ("targets", "loss_mask")
    )
    assert (tokens == targets)[~chosen].all()
    assert chosen.mean() == pytest.approx(0.15, abs=0.01)
    assert (tokens[chosen] == 0).mean() == pytest.approx(0.8, abs=0.02)
    assert (tokens == targets)[chosen].mean() == pytest.approx(0.1, abs=0.02)

    alone = make_step(examples[3:4], 0, 0)[0].tokens.tolist()
    assert alone == masked[3].tokens.tolist()
    assert all(
        alone != make_step(examples[3:4], *key)[0].tokens.tolist() for key in [(0, 1), (1, 0)]
    )


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "deberta-v2"])
def test_logits_are_made_for_masked_tokens_only(model, kind):
    ready = tiny.prepared(model(kind), contract.with_a_gap(6), "task=mlm", "compute.precision=fp32")
    network, rows = setup.get_ready(ready, None, World()).network, []
    network.core.get_output_embeddings().register_forward_hook(
        lambda _, __, logits: rows.append(logits.shape[:-1].numel())
    )
    examples = ready.task.make_step(tiny.examples(ready), 0, 1)
    network(ready.task.loss, Batch(examples))
    assert network.packed and rows == [sum(example.num_targets for example in examples)]


def test_the_evaluations_masks_are_fixed(model):
    keys = "task=mlm", "train={steps: 3, learning_rate: 0}", "eval.every=1", "data.holdout=8"
    run = tiny.train(model("bert"), contract.with_a_gap(20), *keys)
    assert set(tiny.steps(run, "eval/loss")) == {run.summary["before/eval/loss"]}


def test_other_tasks_start_from_its_run(model):
    texts, short = contract.with_a_gap(8), "train.steps=2"
    adapted = tiny.train(model("bert"), texts, "task=mlm", short, "train.learning_rate=0.01")
    name = "encoder.layer.0.output.dense.weight"
    for rows in (tiny.labelled(6), tiny.with_entities(6), tiny.pairs(6)):
        weights = tiny.weights(tiny.train(adapted.path, rows, short, "train.learning_rate=0"))
        kept = weights.get(name, weights.get(f"bert.{name}"))
        assert torch.equal(kept, tiny.weights(adapted)[f"bert.{name}"])

    adapter = tiny.train(model("bert"), texts, "task=mlm", short, "lora.rank=2")
    with pytest.raises(tunewell.Refused, match="Run `tunewell merge"):
        tiny.train(adapter.path, tiny.labelled(6), short)
    assert tiny.train(tunewell.merge(adapter).path, tiny.labelled(6), short).state == "succeeded"


def test_a_decoder_is_refused(model):
    with pytest.raises(tunewell.Refused, match="has no mask token"):
        tiny.prepared(model("llama"), contract.with_a_gap(3), "task=mlm")
