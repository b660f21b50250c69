"""What a GPU or a TPU would run, as far as a CPU can show it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import networks
import tiny
from tunewell.engines.native import Native
from tunewell.engines.team import Team
from tunewell.hardware.choices import Choices
from tunewell.models import blocks
from tunewell.models.batch import Batch
from tunewell.models.fast import check, flash


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40), st.integers(1, 4), st.integers(1, 5))
def test_blocks_hold_each_example_once_in_one_shape(lengths, rows, slots):
    layout, examples = blocks.Layout(rows, 20, slots), Batch.of_lengths(lengths, "cpu").examples
    passes = layout.passes(np.array(lengths))
    assert sorted(np.concatenate(passes)) == list(range(len(lengths)))
    for part in passes:
        made = blocks.Blocks([examples[index] for index in part], layout)
        assert made.owners.shape == (rows, 20) and made.labels.shape == (rows * slots,)
        for index, place in zip(part, made.order.tolist(), strict=False):
            assert (made.owners[place // slots] == place % slots + 1).sum() == lengths[index]


@pytest.mark.parametrize(
    ("kind", "task", "packed"),
    [("bert", "classify", True), ("modernbert", "classify", True), ("llama", "classify", True), ("roberta", "classify", True),
     ("deberta-v2", "classify", False), ("gemma2", "sft", True), ("gpt2", "sft", True), ("bloom", "sft", False)],
)  # fmt: skip
def test_blocks_give_the_plain_models_loss_and_gradients(model, kind, task, packed):
    network, plain, ready = networks.build(model(kind), task, lora=True)
    examples = tiny.examples(ready)
    verdict, pooling = check.select_layout(network, ready.task.probe, Batch(examples[:3]))
    assert bool(verdict.paths) == packed, verdict
    blocks.install(network, packed)
    layout, total = blocks.Layout(3, 64, 4 if packed else 1, pooling), 0.0
    for part in layout.passes(ready.splits["train"].lengths):
        loss = network(ready.task.loss, blocks.Blocks([examples[index] for index in part], layout))
        loss.backward()
        total += loss.item()
    expected, gradients = networks.theirs(plain, ready)
    assert total == pytest.approx(expected, rel=1e-5)
    assert tiny.relative_error(networks.gradients(network.model), gradients) < 1e-4


def flash_as_documented(q, k, v, q_bounds, k_bounds, most_q, most_k, rate, causal, debug, *, scale,
                        window_size_left=None, window_size_right=None):  # fmt: skip
    assert q_bounds.dtype == k_bounds.dtype == torch.int32
    assert (most_q, most_k) == (q_bounds.diff().max(), k_bounds.diff().max())
    sizes = (q_bounds.diff().tolist(), *[k_bounds.diff().tolist()] * 2)
    mixed = []
    for a, b, c in zip(
        *(t.transpose(0, 1).split(n, 1) for t, n in zip((q, k, v), sizes, strict=True)), strict=True
    ):
        ahead = (
            torch.arange(b.shape[1]) - torch.arange(a.shape[1])[:, None] - (b.shape[1] - a.shape[1])
        )
        right = 0 if causal else most_k if window_size_right is None else window_size_right
        allowed = (ahead <= right) & (-ahead <= (window_size_left or most_k))
        mixed.append(
            F.scaled_dot_product_attention(
                a[None], b[None], c[None], allowed, scale=scale, enable_gqa=True
            )[0]
        )
    return (torch.cat(mixed, 1).transpose(0, 1),)


@pytest.mark.parametrize(
    ("kind", "task"), [("bert", "classify"), ("modernbert", "classify"), ("mistral", "sft")]
)
@pytest.mark.parametrize("sound", [True, False])
def test_the_flash_kernel_is_called_as_documented_and_dropped_if_it_disagrees(
    model, monkeypatch, capsys, kind, task, sound
):
    network, plain, ready = networks.build(model(kind), task, recompute=True)
    real, calls = torch.ops.aten._flash_attention_forward, []

    def kernel(*arguments, **options):
        calls.append(
            real(*(a.to("meta") if torch.is_tensor(a) else a for a in arguments), **options)
        )
        return flash_as_documented(*arguments, **options | ({} if sound else {"scale": 3.0}))

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel)
    monkeypatch.setattr(flash, "applies", lambda _: True)
    monkeypatch.setattr(flash, "_verdicts", {})
    (loss, found), (expected, gradients) = (
        networks.ours(network, ready),
        networks.theirs(plain, ready),
    )
    assert (
        loss == pytest.approx(expected, rel=1e-5) and tiny.relative_error(found, gradients) < 1e-4
    )
    assert (
        (len(calls) > len(flash._verdicts)) == sound != ("is not used" in capsys.readouterr().err)
    )


@pytest.mark.parametrize(("kind", "task"), [("bert", "classify"), ("llama", "sft")])
def test_a_step_reads_nothing_back_from_its_device(model, monkeypatch, kind, task):
    """The meta device has no values, so whatever would wait for one raises."""
    network, _, ready = networks.build(model(kind), task, lora=True)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    network.back_ends = networks.BackEnds()
    networks.assembly.fast.use(network, list(network.fast_paths))
    ready.job.train.optimizer = "sgd"
    engine = Native(
        network.to("meta"),
        Choices("meta", 1, "fp32", 64, False, network.back_ends),
        ready.job,
        Team(),
    )
    engine.backward(engine.forward(ready.task.loss, tiny.examples(ready), (0, 1), True))
    assert engine.update(0.1).is_meta
