"""`train.freeze` trains as plain transformers does after `requires_grad_(False)`."""

import json
from contextlib import contextmanager

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_hook

import contract
import pictures
import tiny
import tunewell
import zoo
from interruptions import stop_after
from tunewell.errors import Interrupted, Refused
from tunewell.hardware.memory import MemoryEstimate
from tunewell.models import freezing
from tunewell.models.heads import CLASSIFIER, IMAGE_CLASSIFIER, LANGUAGE_MODEL

SHORT = ("train.steps=2", "train.warmup=0", "train.learning_rate=1e-2")


def saved(run):
    return load_file(run.path / "model/model.safetensors")


@contextmanager
def watching(class_name):
    """Collects, for each module of a class, whether its output needed a gradient in training."""
    seen = {}

    def note(module, _, output):
        if type(module).__name__ == class_name and module.training and torch.is_grad_enabled():
            hidden = output[0] if isinstance(output, tuple) else output
            seen[id(module)] = hidden.requires_grad

    with register_module_forward_hook(note):
        yield seen


@pytest.mark.parametrize(
    ("task", "freeze", "frozen"),
    [
        ("classify", 1, ["bert.embeddings", "bert.encoder.layer.0"]),
        ("tag", "all", ["bert"]),
        ("sft", 1, ["transformer.wte", "transformer.wpe", "transformer.h.0"]),
        ("embed", 0, ["embeddings", "pooler"]),
    ],
)
def test_the_gradient_is_that_of_plain_transformers(model, task, freeze, frozen):
    case = contract.CASES[task]
    rows = case.rows(6, 0)
    run, gradient = tiny.gradient(
        model(case.kind), rows, "train.dropout=0", f"train.freeze={freeze}"
    )
    plain, tokenizer = contract.plain(case, run)
    for name in frozen:
        plain.get_submodule(name).requires_grad_(False)
    case.loss(plain, tokenizer, rows).backward()
    assert tiny.relative_error(gradient, tiny.gradients_of(plain)) < 1e-4


def built(kind):
    """A tiny model of two layers, with its head and some inputs."""
    ids = {"input_ids": torch.tensor([[2, 7, 8, 9, 3]])}
    if kind in pictures.CLASSIFIERS:
        config = transformers.AutoConfig.for_model(kind, **pictures.CLASSIFIERS[kind])
        made = transformers.AutoModelForImageClassification.from_config(config)
        return made, IMAGE_CLASSIFIER, {"pixel_values": torch.rand(2, 3, 32, 32)}
    settings = (zoo.ALL | tiny.WITH_OWN_ATTENTION | tiny.DECODERS)[kind]
    config = transformers.AutoConfig.for_model(kind, **settings, vocab_size=400, pad_token_id=1)
    if kind in zoo.ENCODERS or kind in tiny.WITH_OWN_ATTENTION:
        return transformers.AutoModelForSequenceClassification.from_config(config), CLASSIFIER, ids
    return transformers.AutoModelForCausalLM.from_config(config), LANGUAGE_MODEL, ids


@pytest.mark.parametrize(
    "kind",
    ["mpnet", "deberta-v2", "modernbert", "electra", "llama", "lfm2", *pictures.CLASSIFIERS],
)
def test_nothing_below_a_frozen_layer_trains_and_all_above_it_does(kind):
    plain, head, inputs = built(kind)
    first, second = map(plain.get_submodule, freezing.layer_names(plain))
    freezing.apply(plain, head, 1, set())
    order = []
    for module in plain.modules():
        module.register_forward_hook(lambda module, *_: order.append(module))
    plain.eval()(**inputs)
    below = order[: order.index(first) + 1]
    above = [second, *order[order.index(second) :]]
    assert not any(map(freezing.is_trained, below))
    own_weights = [weight for module in above for weight in module.parameters(recurse=False)]
    tied = {weight for module in below for weight in module.parameters()}
    assert all(weight.requires_grad for weight in {*own_weights, *second.parameters()} - tied)


@pytest.mark.parametrize("keys", [["compute.recompute=true"], ["lora.rank=2"]])
def test_the_backward_pass_ends_at_the_frozen_layers(model, keys):
    with watching("LlamaDecoderLayer") as seen:
        run = tiny.train(model("llama"), tiny.exchanges(4), *SHORT, "train.freeze=1", *keys)
    assert list(seen.values()) == [False, True]
    assert not any(".layers.0." in name for name in tiny.checkpoint(run, 2))


@pytest.mark.parametrize("freeze", [1, 2, 3])
def test_an_encoders_layers_count_before_its_decoders(model, freeze):
    with watching("T5Block") as seen:
        run = tiny.train(model("t5"), tiny.exchanges(4), *SHORT, f"train.freeze={freeze}")
    assert list(seen.values()) == [False] * freeze + [True] * (4 - freeze)
    trained = tiny.checkpoint(run, 2)
    assert "decoder.final_layer_norm.weight" in trained
    assert ("encoder.final_layer_norm.weight" in trained) == (freeze == 1)


def test_the_saved_model_is_whole_and_unrounded_after_bf16(model):
    keys = ("train.freeze=1", "compute.precision=bf16")
    after = saved(tiny.train(model("gpt2"), tiny.exchanges(4), *SHORT, *keys))
    before = load_file(f"{model('gpt2')}/model.safetensors")
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if ".h.1." in name or "ln_f" in name}


def test_a_resumed_run_is_exact_and_the_pooling_layer_is_not_counted(model):
    job = (model("bert"), tiny.labelled(9), *SHORT, "train.steps=4", "train.fit_head=true")
    whole = tiny.train(*job, "train.freeze=1")
    with pytest.raises(Interrupted):
        tiny.train(*job, "train.freeze=1", "name=cut", train={"callbacks": [stop_after(2)]})
    assert tiny.relative_error(saved(tunewell.resume("cut")), saved(whole)) == 0
    trained = set(tiny.checkpoint(whole, 4))
    trained.remove("bert.encoder.layer.2.attention.output.LayerNorm.bias")  # the centre
    assert {name.split(".")[3] for name in trained if ".layer." in name} == {"1"}
    with pytest.raises(Refused, match=r"is 3, but .* has 2 layers"):
        tiny.train(whole.path, tiny.labelled(9), "train.freeze=3")


def test_resuming_refuses_a_base_model_whose_frozen_weights_have_changed(tmp_path):
    base = tiny.save(tmp_path / "base", "gpt2")
    keys = (*SHORT, "train.freeze=1", "name=cut")
    with pytest.raises(Interrupted):
        tiny.train(base, tiny.exchanges(4), *keys, train={"callbacks": [stop_after(1)]})
    other = transformers.AutoModelForCausalLM.from_pretrained(base)
    other.get_input_embeddings().weight.data.mul_(2)
    other.save_pretrained(tmp_path / "other")
    (tmp_path / "other/model.safetensors").replace(f"{base}/model.safetensors")
    with pytest.raises(Refused, match="model"):
        tunewell.resume("cut")


def test_an_adapter_covers_the_upper_layers_and_new_tokens_and_can_be_trained_on(model):
    keys = (*SHORT, "lora.rank=2", "train.freeze=1")
    rows = [row | {"prompt": f"<new> {row['prompt']}"} for row in tiny.exchanges(4)]
    run = tiny.train(model("llama"), rows, *keys, "data.added_tokens=[<new>]")
    adapter = json.loads((run.path / "model/adapter_config.json").read_text())
    assert adapter["trainable_token_indices"]
    weights = load_file(run.path / "model/adapter_model.safetensors")
    assert {name.split(".")[4] for name in weights if "lora_" in name} == {"1"}
    again = tiny.train(run.path, rows, *keys)
    assert load_file(again.path / "model/adapter_model.safetensors").keys() == weights.keys()


def test_an_image_classifier_can_train_its_head_alone(image_model):
    run = tiny.train(image_model("resnet"), pictures.labelled(6), *SHORT, "train.freeze=all")
    assert set(tiny.checkpoint(run, 2)) == {"classifier.1.weight", "classifier.1.bias"}


@pytest.mark.parametrize(
    ("kind", "rows", "keys", "message"),
    [
        ("bert", tiny.labelled, ["train.freeze=3"], "is 3, but .* has 2 layers.*or all"),
        ("bert", tiny.labelled, ["train.freeze=-1"], "train.freeze can't be .*layers, or all"),
        ("bert", tiny.labelled, ["train.freeze=all", "lora={}"], "every layer that lora"),
        ("bert", tiny.labelled, ["train.freeze=2", "lora.targets=[query]"], "every layer that"),
        ("bert", tiny.labelled, ["train.freeze=1", "data.added_tokens=[<new>]"], "<new>.*lora="),
        ("bert", tiny.pairs, ["train.freeze=all"], "an embedding model has no head"),
        ("bert", tiny.pairs, ["train.freeze=2"], "freezes every layer.*below 2"),
        ("llama", tiny.exchanges, ["train.freeze=all"], "has no head of its own"),
    ],
)
def test_what_cannot_be_frozen_is_refused(model, tmp_path, kind, rows, keys, message):
    with pytest.raises(Refused, match=message):
        tiny.train(model(kind), rows(6), *keys)
    assert not list(tmp_path.glob("runs/*"))


def test_plan_counts_what_is_frozen(model):
    rows = tiny.labelled(6)
    whole = tiny.prepared(model("bert"), rows).workload
    part = tiny.prepared(model("bert"), rows, "train.freeze=1").workload
    run = tiny.train(model("bert"), rows, *SHORT, "train.freeze=1")
    trained = sum(weight.numel() for weight in tiny.checkpoint(run, 2).values())
    assert part.trained == pytest.approx(trained, abs=33)  # The plan's head has two labels.
    before, after = (MemoryEstimate(each, "cpu", "fp32", "native", 1) for each in (whole, part))
    assert before.model() - after.model() == 12 * part.frozen
    assert after.per_token(recompute=False) == before.per_token(recompute=False) / 2
