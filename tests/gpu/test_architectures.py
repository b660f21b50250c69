"""Each architecture's loss and gradients on a GPU, against plain transformers and PEFT."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from gpu.cards import HAS_BF16, LOW, LOW_DTYPE, ON_GPU
from networks import assert_same, build, ours, theirs
from tunewell.models.loading import assembly
from workers.sameness import CALM

KINDS = [(kind, "classify") for kind in (*tiny.ENCODERS, *tiny.WITH_OWN_ATTENTION, "llama")]
KINDS += [(kind, "sft") for kind in (*tiny.DECODERS, "mixtral", "deepseek_v3", "t5")]


@pytest.mark.parametrize(("kind", "task"), KINDS)
def test_gradients_are_the_cpus_and_round_no_worse_than_transformers(model, capsys, kind, task):
    folder = model(kind, config=CALM)
    network, plain, ready = build(folder, task, device="cuda", precision=LOW)
    assert network.packed
    said = capsys.readouterr().err
    assert "Without" not in said and "can't compute" not in said
    exact = theirs(plain, ready)
    assert_same(ours(network, ready), exact, 1e-4)

    if kind == "deberta":  # whose own code fails under autocast, but not with 16-bit weights
        plain.to(LOW_DTYPE)
    their_error = tiny.relative_error(theirs(plain.cuda(), ready, dtype=LOW_DTYPE)[1], exact[1])
    assert (
        0
        < tiny.relative_error(ours(network, ready, dtype=LOW_DTYPE)[1], exact[1])
        < 2 * their_error
    )


class Products(TorchDispatchMode):
    """Notes the types in which matrices are multiplied."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "grouped_mm" in str(op) or op.overloadpacket.__name__ == "bmm":
            self.dtypes.add(args[0].dtype)
        return op(*args, **kwargs or {})


def test_experts_that_train_compute_in_the_low_precision(model):
    network, _, ready = build(model("mixtral"), "sft", device="cuda", precision=LOW)
    network.core.set_experts_implementation("grouped_mm")
    with Products() as products:
        ours(network, ready, dtype=LOW_DTYPE)
    assert LOW_DTYPE in products.dtypes and torch.float32 not in products.dtypes


@pytest.mark.parametrize("large", [False, True])
def test_real_weights_that_overflow_fp16_train_in_fp32(monkeypatch, capsys, large):
    """As Gemma 3's do, in the residual stream. A twin's random weights never would."""
    file = Path(tiny.save(Path("loud").absolute(), "gemma3_text"), "model.safetensors")
    weights = load_file(file)
    for name in weights:
        if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            weights[name] += 15000
    save_file(weights, file)
    monkeypatch.setattr(assembly, "LARGE", 0 if large else 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    keys = ON_GPU, "compute.precision=auto", "lora.rank=4", "train.steps=2"
    run = tiny.train(file.parent, tiny.exchanges(8), *keys)
    assert run.summary["compute/precision"] == "fp32"
    assert "can't compute in fp16 (its loss is not finite)" in capsys.readouterr().err


@pytest.mark.skipif(not HAS_BF16, reason="fp16 is then the default, and tested as such")
def test_fp16_can_be_asked_for_on_a_newer_card(model):
    keys = model("llama", config=CALM), tiny.exchanges(8), "train.steps=3"
    run = tiny.train(*keys, ON_GPU, "compute.precision=fp16")
    assert tiny.steps(run) == pytest.approx(tiny.steps(tiny.train(*keys)), rel=0.01)
