"""A model is loaded as transformers loads it, eagerly or lazily, or else it is refused."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import altered
import tiny
import tunewell
import zoo
from tunewell.data.labels.targets import Targets
from tunewell.exporters import merged_model
from tunewell.job.schema import Job
from tunewell.models import heads
from tunewell.models.loading import model_loading
from tunewell.models.loading.source import locate
from tunewell.models.spec import ModelSpec
from tunewell.models.weights import lazy
from tunewell.models.weights.stored import Stored

QUICK = ("mixtral", "albert")


def spec_of(folder, head=heads.LANGUAGE_MODEL):
    return ModelSpec(locate(str(folder)), head, False)


def load(folder, lazily, head=heads.LANGUAGE_MODEL):
    job = Job.model_validate({"model": str(folder), "data": {"train": "unused"}})
    targets = Targets("single", sorted(tiny.TOPICS))
    spec = spec_of(folder, head)
    return model_loading.for_training(spec, torch.float32, job=job, targets=targets, lazily=lazily)


def tensors_of(model):
    """Returns every weight and every buffer, including those that are never saved."""
    weights = model.named_parameters(remove_duplicate=False)
    return {name: lazy.read(weight).float() for name, weight in weights} | dict(
        model.named_buffers()
    )


def assert_loads_as(folder, expected, head=heads.LANGUAGE_MODEL):
    for lazily in (False, True):
        model = load(folder, lazily, head)
        torch.testing.assert_close(tensors_of(model), tensors_of(expected), rtol=0, atol=0)
        assert "quantization_config" not in model.config.to_dict()


def assert_refused(folder, message, head=heads.LANGUAGE_MODEL):
    for lazily in (False, True):
        with pytest.raises(tunewell.Refused, match=message):
            load(folder, lazily, head)
    with pytest.raises(tunewell.Refused, match=message):
        model_loading.check_weights(spec_of(folder, head))


def plain(folder, **options):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, use_kernels=False, **options)


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.integration) for n in zoo.ALL],
)
def test_every_architecture_loads_as_from_pretrained_does(name, tmp_path):
    folder = zoo.save(tmp_path / "model", name)
    head = heads.CLASSIFIER if name in zoo.ENCODERS else heads.LANGUAGE_MODEL
    expected = zoo.auto_class(name).from_pretrained(folder, use_kernels=False)
    assert_loads_as(folder, expected, head)
    compiled = altered.rewritten(
        folder, "compiled", lambda weights: {f"_orig_mod.{k}": v for k, v in weights.items()}
    )
    assert_loads_as(compiled, expected, head)


@pytest.mark.parametrize("kind", ["marian", "pegasus", "m2m_100"])
def test_position_tables_that_the_files_lack_are_computed_and_stay_frozen(kind, tmp_path):
    whole = altered.seq2seq(tmp_path / "whole", kind)
    folder = altered.rewritten(whole, "lacking", altered.without("embed_positions"))
    assert_loads_as(folder, transformers.AutoModelForSeq2SeqLM.from_pretrained(whole))
    for lazily in (False, True):
        trained = [name for name, w in load(folder, lazily).named_parameters() if w.requires_grad]
        assert trained and not any("embed_positions" in name for name in trained)


def test_distilberts_positions_may_be_missing_only_if_they_are_sinusoidal(model):
    whole = model("distilbert", head=sorted(tiny.TOPICS), config={"sinusoidal_pos_embds": True})
    change = altered.without("position_embeddings")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(whole)
    assert_loads_as(altered.rewritten(whole, "fixed", change), expected, heads.CLASSIFIER)
    learned = altered.rewritten(whole, "learned", change, sinusoidal_pos_embds=False)
    assert_refused(learned, "position_embeddings", heads.CLASSIFIER)


def test_an_output_layer_that_is_stored_apart_is_not_tied_whatever_the_config_says(model):
    folder = altered.rewritten(model("llama"), "untied", tie_word_embeddings=True)
    assert_loads_as(folder, plain(model("llama")))


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("layers.1.", "layers.1._checkpoint_wrapped_module._orig_mod."),
        lambda name: name.replace("model.", "model.module."),
    ],
)
def test_the_names_of_wrappers_are_ignored_wherever_they_stand(model, rename):
    folder = altered.rewritten(
        model("llama"), "wrapped", lambda weights: {rename(k): v for k, v in weights.items()}
    )
    assert_loads_as(folder, plain(model("llama")))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("llama", lambda w: {f"net.{k}": v for k, v in w.items()}, "lacks 21 weights.*net.lm_head"),
        ("llama", altered.without("1.input_layernorm"), "lacks 1 weight.*input_layernorm"),
        ("llama", altered.without("lm_head"), "lacks 1 weight.*lm_head"),
        ("llama", lambda w: w | {"lm_head.weight": torch.ones(9, 32)}, r"shape \[9, 32\]"),
        ("llama", lambda w: w | {"module.lm_head.weight": torch.ones(1)}, "name the same weight"),
        ("mixtral", altered.without("experts.3."), r"shape \[3, "),
        ("mixtral", altered.without("experts.3.w1"), "lacks a part of"),
    ],
)
def test_a_missing_or_misshapen_weight_is_refused(model, kind, change, message):
    assert_refused(altered.rewritten(model(kind), "broken", change), message)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("kind", "rows", "keys"),
    [("distilbert", tiny.labelled, []), ("llama", tiny.exchanges, ["data.added_tokens=[<new>]"])],
)
def test_plan_accepts_an_adapter_with_its_own_labels_or_tokens(model, kind, rows, keys):
    run = tiny.train(model(kind), rows(9), "lora={}", "train.steps=1", *keys)
    plan = tunewell.plan(f"model={run.path}", "data.train=train.jsonl", "lora={}", measure=False)
    assert plan["estimate"]["fits"]


def test_a_head_and_a_whole_pooler_may_be_new_but_not_half_a_pooler(model):
    folder = altered.rewritten(model("bert"), "no-pooler", altered.without("pooler"))
    eager, lazily = (load(folder, each, heads.CLASSIFIER) for each in (False, True))
    torch.testing.assert_close(tensors_of(eager), tensors_of(lazily), rtol=0, atol=0)
    half = altered.rewritten(model("bert"), "half", altered.without("pooler.dense.weight"))
    assert_refused(half, "pooler.dense.weight", heads.CLASSIFIER)


def test_an_adapter_is_refused_if_its_keys_miss_or_it_lacks_a_weight_of_the_head(model):
    base = altered.rewritten(model("bert"), "no-pooler", altered.without("pooler"))
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    peft.get_peft_model(classifier, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained("pooler")
    assert_refused(Path("pooler").absolute(), "Neither .*pooler.dense", heads.CLASSIFIER)

    adapted = peft.get_peft_model(plain(model("llama")), peft.LoraConfig(task_type="CAUSAL_LM"))
    adapted.save_pretrained("renamed")
    file = "renamed/adapter_model.safetensors"
    save_file({k.replace("layers", "blocks"): v.clone() for k, v in load_file(file).items()}, file)
    assert_refused(Path("renamed").absolute(), "doesn't match the layers")


@pytest.mark.parametrize(
    ("kind", "block"), [("llama", (8, 16)), ("llama", None), ("qwen3_moe", (8, 8))]
)
def test_fp8_is_dequantized_as_transformers_does(model, kind, block):
    folder, _ = altered.fp8(model(kind), "fp8", block)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    assert_loads_as(folder, plain(folder, quantization_config=config))


def test_fp8_blocks_that_overhang_a_weight_keep_their_size(model):
    folder, exact = altered.fp8(model("llama"), "fp8", (20, 20))
    assert_loads_as(folder, plain(exact))


def test_mxfp4_is_dequantized_as_transformers_does_without_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setitem(zoo.ALL, "gpt_oss", zoo.ALL["gpt_oss"] | {"intermediate_size": 64})
    folder = altered.mxfp4(zoo.save(tmp_path / "whole", "gpt_oss"), "mxfp4")
    expected = plain(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    quantizer = "transformers.quantizers.quantizer_mxfp4.Mxfp4HfQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", None)  # its first step to a kernel
    assert_loads_as(folder, expected)

    Path("written").mkdir()
    merged_model.write_dequantized(Path("written"), spec_of(folder))
    assert_loads_as(Path("written").absolute(), expected)


@pytest.mark.parametrize("keys", [[], ["lora.rank=2"], ["lora={rank: 2, quantize: 4bit}"]])
@pytest.mark.integration
def test_an_fp8_model_trains_as_its_dequantized_copy_and_is_saved_without_fp8(model, keys):
    folder, exact = altered.fp8(model("llama", config=altered.WIDE), "fp8")
    job = (tiny.exchanges(6), "train.steps=2", "train.learning_rate=1e-2", *keys)
    run, expected = tiny.train(folder, *job), tiny.train(exact, *job)
    torch.testing.assert_close(tiny.weights(run), tiny.weights(expected))
    if keys:
        peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "model", use_kernels=False)
        run, expected = tunewell.merge(run), tunewell.merge(expected)
        torch.testing.assert_close(tiny.weights(run), tiny.weights(expected))
    assert "quantization_config" not in json.loads((run.path / "model/config.json").read_text())


@pytest.mark.parametrize(
    ("settings", "title"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "awq"}, "AWQ"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes in 8 bits"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "next-year"}, "next-year"),
        ({"group_size": 64, "bits": 4}, "a method that"),
    ],
)
def test_any_other_quantization_is_refused_with_its_name(model, settings, title):
    folder = altered.rewritten(model("llama"), "other", quantization_config=settings)
    with pytest.raises(tunewell.Refused, match=f"quantized with {title}"):
        tiny.prepared(folder, tiny.exchanges(3), "lora={}")
    with pytest.raises(tunewell.Refused, match=f"quantized with {title}"):
        tunewell.predict(folder, tiny.exchanges(1))
    with pytest.raises(tunewell.Refused, match=f"quantized with {title}"):
        Stored(Path(folder), spec_of(folder).meta_model)


def test_quantized_types_without_a_config_or_without_scales_are_refused(model):
    folder, _ = altered.fp8(model("llama"), "fp8")
    assert_refused(altered.rewritten(folder, "bare", quantization_config=None), "quantized type")
    unscaled = altered.rewritten(folder, "unscaled", altered.without("scale_inv"))
    assert_refused(unscaled, "lacks its scales")
