"""A library that changes a private name which we use causes a message, and never a wrong model."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import networks
import tiny
from tunewell.errors import Refused
from tunewell.models.batch import Batch
from tunewell.models.fast import liger
from tunewell.models.weights import internals, lazy, stored
from tunewell.training import runner


def lazy_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return lazy.build(lambda: transformers.AutoModelForCausalLM.from_config(config))


def test_weights_are_not_written_if_transformers_ignores_their_conversion_rules(model, monkeypatch):
    check = internals.require_conversion_rules.__wrapped__
    check()
    monkeypatch.setattr(internals, "require_conversion_rules", check)
    monkeypatch.setattr(internals, "CONVERSION_RULES", "_renamed")
    with pytest.raises(Refused, match="no longer has _renamed"):
        stored.write(Path(), lazy_model(model("llama")), [], torch.zeros)


def test_missing_weights_are_not_left_at_zero_if_transformers_skips_them(model, monkeypatch):
    built = lazy_model(model("llama"))
    lazy.bind(built, {}, lambda name: False)
    assert all(weight.any() for weight in built.parameters())
    monkeypatch.setattr(internals, "IS_INITIALIZED", "_renamed")
    with pytest.raises(Refused, match="no longer has _renamed"):
        lazy.bind(lazy_model(model("llama")), {}, lambda name: False)


@pytest.mark.parametrize(
    "module",
    [None, SimpleNamespace(), SimpleNamespace(**{liger.LOSS_FUNCTION: lambda logits, targets: 0})],
    ids=["moved", "renamed", "other arguments"],
)
def test_ligers_loss_is_left_out_with_a_warning_if_it_has_changed(module, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, liger.LOSS_MODULE, module)
    assert liger._cross_entropy_kernel.__wrapped__() is None
    assert "has changed its cross-entropy" in capsys.readouterr().err


def test_switching_the_adapter_off_gives_the_base_model_and_freezes_nothing(model):
    network, _, ready = networks.build(model("llama"), "sft", True)
    batch = Batch(tiny.examples(ready), "cpu", (0, 0))
    trained = list(network.trained())
    with torch.no_grad():
        tuned = network(ready.task.loss, batch).item()
        with network.model.disable_adapter():
            untuned = network(ready.task.loss, batch).item()
        with runner._without_adapter(network):
            assert list(network.trained()) == trained
            assert network(ready.task.loss, batch).item() == untuned != tuned
        assert network(ready.task.loss, batch).item() == tuned
    assert list(network.trained()) == trained
