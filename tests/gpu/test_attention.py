"""torch's kernels for packed examples, against attention that is spelled out."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import networks
import tiny
from gpu.cards import HAS_BF16, LOW_DTYPE
from tunewell.models.batch import Batch
from tunewell.models.fast.attention import varlen
from tunewell.models.fast.attention.buckets import Settings


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("dtype", [torch.float32, LOW_DTYPE], ids=str)
def test_a_kernel_gives_plain_attention_and_its_gradients(seed, dtype):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    lengths = draw.choices([1, 2, 15, 64, 70, 130], k=6)
    causal = draw.random() < 0.6
    window = draw.choice([None, 5, 40]) if causal or dtype == torch.bfloat16 else None
    queries = 6 if not causal and not window and draw.random() < 0.5 else sum(lengths)
    key_heads, (width, value_width) = (
        draw.choice([1, 2, 4]),
        draw.choice([(16, 16), (12, 12), (24, 16)]),
    )
    shapes = (
        (queries, 4, width),
        (sum(lengths), key_heads, width),
        (sum(lengths), key_heads, value_width),
    )
    exact = [torch.randn(shape).to(dtype).float().requires_grad_() for shape in shapes]
    inputs = [each.detach().to("cuda", dtype).requires_grad_() for each in exact]

    settings = Settings(causal, 0.3, 0.0, window)
    got = varlen.kernel_for(*inputs, settings)(*inputs, Batch.of_lengths(lengths, "cuda"), settings)
    expected = networks.plain_attention(*exact, lengths, causal, 0.3, window)
    upstream = torch.randn_like(expected)
    results = [got, *torch.autograd.grad(got, inputs, upstream.to(got))]
    wanted = [expected, *torch.autograd.grad(expected, exact, upstream)]
    for result, right in zip(results, wanted, strict=True):
        error = result.float().cpu().dist(right) / right.norm()
        assert error < (1e-4 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, LOW_DTYPE], ids=str)
def test_dropout_in_a_kernel_keeps_the_mean(dtype):
    ones = torch.ones(90, 16, 8, dtype=dtype, device="cuda")
    settings = Settings(False, 1.0, 0.3)
    kernel = varlen.kernel_for(ones, ones, ones, settings)
    mixed = kernel(ones, ones, ones, Batch.of_lengths([10, 30, 50], "cuda"), settings).float()
    assert mixed.mean().item() == pytest.approx(1, abs=0.02) and mixed.std() > 0.05


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float32, LOW_DTYPE], ids=str)
def test_a_layer_makes_one_call_however_many_lengths_there_are(model, dtype):
    network, _, ready = networks.build(
        model("mistral"), "sft", device="cuda", rows=tiny.exchanges(20)
    )
    networks.ours(network, ready, dtype=dtype)  # in which the kernel is checked
    with Calls() as calls:
        networks.ours(network, ready, dtype=dtype)
    kernel = "flash" if dtype == torch.bfloat16 and HAS_BF16 else "efficient"
    assert len(set(ready.splits["train"].lengths)) > 5
    assert calls.names.count(f"_{kernel}_attention_forward") == 2 and "bmm" not in calls.names


def test_kernels_that_disagree_with_plain_attention_are_dropped(model, monkeypatch, capsys):
    monkeypatch.setattr(varlen, "_verdicts", {})
    for name in ("_flash", "_efficient"):
        kernel = getattr(varlen, name)
        monkeypatch.setattr(varlen, name, lambda *given, kernel=kernel: 1.2 * kernel(*given))
    network, plain, ready = networks.build(model("mistral"), "sft", device="cuda", recompute=True)
    assert network.packed and "attention is not used here (it is off" in capsys.readouterr().err
    networks.assert_same(networks.ours(network, ready), networks.theirs(plain, ready), 1e-4)
    varlen._verdicts.clear()
