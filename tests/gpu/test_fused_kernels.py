"""Liger's kernels inside our fast paths, against plain transformers and PEFT.

CI also runs this file with Triton's interpreter, so that the kernels themselves compute.
"""

import pytest

import tiny
from gpu.cards import LOW, LOW_DTYPE, needs
from networks import assert_same, build, ours, theirs
from tunewell.models.fast import liger
from workers.sameness import CALM

pytestmark = needs("liger_kernel")
FUSED = {"liger-norm", "liger-rope", "liger-glu", "liger-loss"}


@pytest.mark.parametrize(
    ("kind", "lora", "fused"),
    [
        ("llama", True, FUSED),
        ("qwen3", False, FUSED),  # norms on the heads
        ("gemma2", False, FUSED),  # an offset in the norm, GELU, a soft cap
        ("cohere", False, {"liger-glu", "liger-loss"}),  # another norm and RoPE, scaled logits
    ],
)
def test_fused_kernels_give_the_plain_models_loss_and_gradients(model, kind, lora, fused):
    folder, rows = model(kind, config=CALM | {"num_hidden_layers": 1}), tiny.exchanges(2)
    network, plain, ready = build(folder, "sft", lora, device="cuda", rows=rows)
    assert FUSED & set(network.fast_paths) == fused
    exact = theirs(plain, ready, upstream=0.3)
    assert_same(ours(network, ready, upstream=0.3), exact, 1e-4)
    low = ours(network, ready, upstream=0.3, dtype=LOW_DTYPE)
    assert_same(low, exact, 0.05 if LOW == "bf16" else 0.01)


def test_a_kernel_that_fails_is_left_out_alone(model, monkeypatch, capsys):
    def broken(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(liger, "_rope", broken)
    folder = model("llama", config=CALM | {"num_hidden_layers": 1})
    network, _, _ = build(folder, "sft", device="cuda", rows=tiny.exchanges(2))
    assert FUSED - set(network.fast_paths) == {"liger-rope"}
    assert "Without liger-rope: the model raised RuntimeError (Failed to" in capsys.readouterr().err


def test_without_the_extra_torch_computes_and_the_run_names_it(model, monkeypatch, capsys):
    monkeypatch.setattr(liger, "_library", liger._library.__wrapped__)
    monkeypatch.setattr("tunewell.errors.find_spec", lambda _: None)
    network, plain, ready = build(model("llama"), "sft", True, device="cuda")
    assert {"elementwise", "gated"} <= set(network.fast_paths) and not FUSED & set(
        network.fast_paths
    )
    assert "needs the cuda extra" in capsys.readouterr().err
    assert_same(ours(network, ready), theirs(plain, ready), 1e-4)
