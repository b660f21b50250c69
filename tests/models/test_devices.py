"""What Apple's GPU or a TPU would run, as far as a CPU can show it."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import networks
import tiny
from tunewell.engines.native import Native
from tunewell.engines.world import World
from tunewell.hardware import devices, mps
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job.schema import Compute
from tunewell.models import blocks
from tunewell.models.batch import Batch
from tunewell.models.fast import check
from tunewell.models.fast.attention import buckets


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40), st.integers(1, 4), st.integers(1, 5))
def test_blocks_hold_each_example_once_in_one_shape(lengths, rows, slots):
    layout, examples = blocks.BlockShape(rows, 20, slots), Batch.of_lengths(lengths, "cpu").examples
    passes = layout.split(np.array(lengths))
    assert sorted(np.concatenate(passes)) == list(range(len(lengths)))
    for part in passes:
        made = blocks.Blocks([examples[index] for index in part], layout)
        assert made.segment_ids.shape == (rows, 20) and made.labels.shape == (rows * slots,)
        for index, place in zip(part, made.order.tolist(), strict=False):
            assert (made.segment_ids[place // slots] == place % slots + 1).sum() == lengths[index]


@pytest.mark.parametrize(
    ("kind", "task", "packed"),
    [("bert", "classify", True), ("modernbert", "classify", True), ("llama", "classify", True), ("roberta", "classify", True),
     ("deberta-v2", "classify", False), ("gemma2", "sft", True), ("gpt2", "sft", True), ("bloom", "sft", False)],
)  # fmt: skip
def test_blocks_give_the_plain_models_loss_and_gradients(model, kind, task, packed):
    network, plain, ready = networks.build(model(kind), task, lora=True)
    examples = tiny.examples(ready)
    verdict, pooling = check.select_layout(
        network, ready.task.head.probe_for(ready.task.job), Batch(examples[:3])
    )
    assert bool(verdict.paths) == packed, verdict
    blocks.install(network, packed)
    layout, total = blocks.BlockShape(3, 64, 4 if packed else 1, pooling), 0.0
    for part in layout.split(ready.splits["train"].lengths):
        loss = network(ready.task.loss, blocks.Blocks([examples[index] for index in part], layout))
        loss.backward()
        total += loss.item()
    expected, gradients = networks.theirs(plain, ready)
    assert total == pytest.approx(expected, rel=1e-5)
    assert tiny.relative_error(networks.gradients(network.model), gradients) < 1e-4


@pytest.mark.parametrize("seed", range(16))
def test_buckets_give_plain_attention_and_its_gradients(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch = Batch.of_lengths(draw.choices([1, 2, 15, 32, 33, 64, 70, 130], k=7), "cpu")
    causal, window = draw.random() < 0.5, draw.choice([None, 5, 40])
    softcap, first_only = draw.choice([None, 2.0]), not causal and draw.random() < 0.4
    tokens, key_heads = sum(batch.lengths), draw.choice([1, 2, 4])
    shapes = [(7 if first_only else tokens, 4, 8), (tokens, key_heads, 8), (tokens, key_heads, 4)]
    inputs = [torch.randn(*shape, requires_grad=True) for shape in shapes]
    got = buckets.attend(*inputs, batch, buckets.Settings(causal, 0.5, 0.0, window, softcap))
    expected = networks.plain_attention(*inputs, batch.lengths, causal, 0.5, window, softcap)
    upstream = torch.randn_like(got)
    torch.testing.assert_close(
        [got, *torch.autograd.grad(got, inputs, upstream)],
        [expected, *torch.autograd.grad(expected, inputs, upstream)],
        atol=1e-4,
        rtol=1e-4,
    )


def test_on_mps_a_replay_drops_what_the_pass_without_gradients_dropped(monkeypatch):
    def refusing(*_, **__):
        raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout")

    assert buckets._refuses_dropout(torch.device("mps"))
    monkeypatch.setattr(buckets, "_refuses_dropout", lambda _: True)
    monkeypatch.setattr(F, "scaled_dot_product_attention", refusing)
    batch, x = Batch.of_lengths([3, 40], "cpu"), torch.ones(43, 16, 8, requires_grad=True)
    results = []
    for with_gradients in (False, True):
        torch.manual_seed(0)
        with torch.set_grad_enabled(with_gradients):
            results.append(buckets.attend(x, x, x, batch, buckets.Settings(False, 1.0, 0.3)))
    assert torch.equal(*results) and results[0].std() > 0.05
    assert results[0].mean() == pytest.approx(1, abs=0.02)


def test_on_mps_the_graphs_of_earlier_shapes_are_cleared(model, monkeypatch):
    network, _, ready = networks.build(model("bert"), "classify")
    cleared = []
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: cleared.append(True))
    monkeypatch.setattr(Native, "_make_batch", lambda _, examples, key: Batch(examples))
    engine = Native(
        network, ComputePlan("mps", 1, "fp32", 64, False, network.backends), ready.job, World()
    )
    for _ in range(2 * mps.CALLS_BETWEEN_CLEARINGS):
        engine.infer(ready.task.head.probe_for(ready.task.job), tiny.examples(ready)[:1])
    assert len(cleared) == 2


@pytest.mark.parametrize(("version", "device"), [("2.12.1", "cpu"), ("2.13.0", "mps")])
def test_auto_takes_mps_only_where_its_graphs_can_be_cleared(monkeypatch, version, device):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert devices.device_of(Compute()) == device
