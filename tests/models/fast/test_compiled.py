"""The compiled attention against torch's, and the ways in which a machine does without it."""

import random

import pytest
import torch

import tiny
from networks import build, ours, plain_attention, theirs
from tunewell.hardware.cpu import compiler
from tunewell.models import fast
from tunewell.models.batch import Batch
from tunewell.models.fast.attention import compiled, fused


@pytest.fixture(params=["native", "haswell"])
def kernel(request, monkeypatch):
    """Built for this CPU, and for one that has only AVX2."""
    if not compiled.library():
        pytest.skip("needs GCC and AVX2")
    flags = tuple(flag.replace("native", request.param) for flag in compiler.FLAGS)
    library = compiler.library(compiled.SOURCES, flags)
    monkeypatch.setattr(compiled, "library", lambda: library)


def with_gradients(output, inputs):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    found = torch.autograd.grad(output, inputs, upstream.bfloat16().to(output))
    return [each.float() for each in (output, *found)]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.usefixtures("kernel")
def test_the_kernel_gives_torchs_attention_and_its_gradients(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    lengths = draw.choices([1, 2, 15, 16, 17, 33, 64, 70, 101], k=6) if seed else [1100, 3]
    batch, width = Batch.of_lengths(lengths, "cpu"), draw.choice([3, 8, 26, 64]) if seed else 128
    causal, window = draw.random() < 0.5, draw.choice([None, 5, 16, 40])
    queries = len(lengths) if not causal and draw.random() < 0.4 else sum(lengths)
    dtype, limit = (torch.bfloat16, 2**-6) if seed % 3 == 1 else (torch.float32, 2e-5)
    shapes = [(queries, 4), *[(sum(lengths), draw.choice([1, 2, 4]))] * 2]
    inputs = [torch.randn(*shape, width).to(dtype).requires_grad_() for shape in shapes]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    got = fused.attend(fused.Work(batch, None, causal, width**-0.5, window), *inputs)
    expected = plain_attention(*exact, batch.lengths, causal, width**-0.5, window)
    assert got.dtype == dtype
    torch.testing.assert_close(
        with_gradients(got, inputs), with_gradients(expected, exact), atol=limit, rtol=limit
    )


@pytest.mark.usefixtures("kernel")
def test_threads_do_not_change_a_bit_and_a_nan_stays_in_its_example():
    inputs = [torch.randn(90, 4, 8) for _ in "qkv"]
    inputs[1][0] = torch.nan
    work = fused.Work(Batch.of_lengths([40, 50], "cpu"), None, False, 1.0, None)
    threads, found = torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        found.append(fused.attend(work, *inputs))
    assert found[0][:40].isnan().all()
    assert torch.equal(found[0][40:], found[1][40:])


@pytest.mark.parametrize(("kind", "task"), [("distilbert", "classify"), ("gpt2", "sft")])
@pytest.mark.usefixtures("kernel")
def test_a_machine_with_the_kernel_drops_what_one_without_drops(model, kind, task):
    network, _, ready = build(model(kind), task, dropout=0.2)
    assert "fused-attention" in network.fast_paths
    got = ours(network, ready)
    fast.use(network, set(network.fast_paths) - {"fused-attention"})
    assert tiny.relative_error(got[1], ours(network, ready)[1]) < 1e-5


@pytest.mark.parametrize("gcc", [None, "#!/bin/sh\nexit 1"], ids=["missing", "broken"])
@pytest.mark.parametrize(("kind", "task"), [("bert", "classify"), ("mistral", "sft")])
def test_without_a_compiler_tiles_give_the_plain_models_gradients(
    model, kind, task, gcc, tmp_path, monkeypatch
):
    if gcc:
        (tmp_path / "gcc").write_text(gcc)
        (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TUNEWELL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "library", compiler.library.__wrapped__)
    network, plain, ready = build(model(kind), task)
    assert network.packed and "fused-attention" not in network.fast_paths
    assert tiny.relative_error(ours(network, ready)[1], theirs(plain, ready)[1]) < 1e-5
    assert not list(tmp_path.glob("cache/machines/*.so*"))


@pytest.mark.usefixtures("kernel")
def test_a_kernel_that_is_wrong_fails_the_self_check(model, monkeypatch, capsys):
    attend = fused.attend
    monkeypatch.setattr(fused, "attend", lambda work, q, k, v: attend(work, q, v, k))
    network, _, _ = build(model("bert"), "classify")
    assert network.packed and "fused-attention" not in network.fast_paths
    assert "Without fused-attention: its" in capsys.readouterr().err
