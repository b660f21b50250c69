"""A checkpoint that bitsandbytes has saved in 4 bits trains as QLoRA."""

import json

import peft
import pytest
import torch
import transformers

import altered
import tiny
import tunewell
from interruptions import stop_after
from networks import assert_same, build, ours, theirs
from tunewell.models import quantized
from tunewell.models.batch import Batch
from tunewell.models.loading import assembly
from tunewell.models.loading.libraries import import_bitsandbytes

SKIPPING = {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}
VARIANTS = {
    "fp4": {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False},
    "for FSDP": {"dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.bfloat16},
}
AS_UNSLOTHS = SKIPPING | {"dtype": torch.bfloat16, "bnb_4bit_compute_dtype": torch.bfloat16}


@pytest.fixture
def llama(model):
    return model("llama", config=altered.WIDE)


@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        pytest.param(AS_UNSLOTHS, "fp32", id="as Unsloth's"),
        pytest.param(AS_UNSLOTHS, "bf16", id="in bf16", marks=pytest.mark.integration),
        *(
            pytest.param(v, "fp32", id=k, marks=pytest.mark.integration)
            for k, v in VARIANTS.items()
        ),
    ],
)
def test_the_gradients_are_pefts_also_after_an_evaluation(llama, monkeypatch, settings, precision):
    folder = altered.in_4_bits(llama, "base", **settings)
    # On such a CPU, an evaluation would have the weights repacked.
    monkeypatch.setattr(import_bitsandbytes("This test").nn.modules, "has_avx512bf16", lambda: True)
    network, copied, ready = build(folder, "sft", True, precision=precision)
    assert {"packing", "linear"} <= set(network.fast_paths)
    assert ready.workload.quantized and quantized.is_quantized(network)
    layers = [module for module in network.modules() if hasattr(module, "compute_dtype")]
    assert not any(layer.support_avx512bf16_for_cpu for layer in layers)

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    copied.save_pretrained("adapter")
    base = altered.plain_4_bits(folder, dtype)
    plain = peft.PeftModel.from_pretrained(base, "adapter", is_trainable=True)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
        network.eval()(ready.task.loss, Batch(tiny.examples(ready), "cpu", (0, 1)))
    assert_same(
        ours(network.train(), ready, dtype=dtype),
        theirs(plain, ready, dtype=dtype),
        1e-4 if precision == "fp32" else 0.1,
    )


def test_the_memory_plan_counts_the_layers_that_were_left_whole(llama):
    ready = tiny.prepared(
        altered.in_4_bits(llama, "base", **SKIPPING), tiny.exchanges(3), "lora={}"
    )
    assert ready.workload.size.unquantized_weights == 3 * 64 * 128


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "stored in 4 bits.*lora={}"),
        pytest.param(
            ["lora={}", "compute.engine=fsdp2"],
            "fsdp2 engine can't run .* stored in 4 bits",
            marks=pytest.mark.integration,
        ),
    ],
)
def test_a_job_that_is_not_qlora_is_refused_before_it_starts(llama, keys, message):
    rows = tiny.write("rows.jsonl", tiny.exchanges(4))
    job = (f"model={altered.in_4_bits(llama, 'base')}", f"data.train={rows}", *keys)
    for verb in (tunewell.plan, tunewell.train):
        with pytest.raises(tunewell.Refused, match=message):
            verb(*job)
    assert not tunewell.list()


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_such_a_run_is_evaluated_merged_and_trained_on_from(model, llama, kind):
    folder = altered.in_4_bits(llama if kind == "llama" else model(kind), "base")
    rows = tiny.write("rows.jsonl", tiny.exchanges(6))
    keys = ("train={steps: 3, warmup: 0, learning_rate: 1e-2, dropout: 0}", f"data.eval={rows}")
    run = tiny.train(folder, rows, "lora.rank=4", *keys)
    loss = pytest.approx(run.summary["eval/loss"], rel=1e-4)
    assert tunewell.eval(run, rows)["loss"] == loss

    merged = tunewell.merge(run)
    assert "quantization_config" not in json.loads((merged.path / "model/config.json").read_text())
    assert tunewell.eval(merged, rows)["loss"] == loss
    answers = [tunewell.predict(each, rows, max_new_tokens=3) for each in (run, merged)]
    assert answers[0] == answers[1]
    ids = torch.arange(4, 20)[None]
    adapted = peft.PeftModel.from_pretrained(altered.plain_4_bits(folder), run.path / "model")
    whole = transformers.AutoModelForCausalLM.from_pretrained(merged.path / "model")
    torch.testing.assert_close(whole(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)

    assert tiny.steps(tiny.train(run.path, rows, "lora={}", *keys))[0] == loss
    with pytest.raises(tunewell.Refused, match=r"stored in 4 bits.*tunewell merge"):
        tiny.train(run.path, rows, "lora=null")


@pytest.mark.integration
def test_such_a_run_resumes_and_is_the_same_when_checked_on_a_proxy(llama, monkeypatch):
    folder = altered.in_4_bits(llama, "base", **AS_UNSLOTHS)
    job = (folder, tiny.exchanges(6), "lora={}", "train={steps: 4, learning_rate: 1e-2}")
    unbroken = tiny.train(*job)
    monkeypatch.setattr(assembly, "LARGE", 0)
    with pytest.raises(tunewell.Interrupted):
        tiny.train(*job, "name=stopped", train={"callbacks": [stop_after(2)]})
    resumed = tunewell.resume("stopped")
    assert resumed.summary["fast_paths"] == unbroken.summary["fast_paths"]
    torch.testing.assert_close(tiny.weights(resumed), tiny.weights(unbroken))


@pytest.mark.integration
def test_a_quantized_teacher_teaches_as_its_dequantized_copy(llama):
    in_4_bits = altered.in_4_bits(llama, "4-bits")
    altered.plain_4_bits(in_4_bits).dequantize().save_pretrained("4-bits-exact")
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained("4-bits-exact")
    for teachers in ((in_4_bits, "./4-bits-exact"), altered.fp8(llama, "fp8")):
        got, expected = (
            tiny.steps(
                tiny.train(llama, tiny.exchanges(4), "train.steps=1", f"distill.teacher={t}")
            )
            for t in teachers
        )
        assert got == pytest.approx(expected, rel=1e-4)


@pytest.mark.integration
def test_a_new_head_is_whole_whatever_the_config_skips(llama):
    folder = altered.in_4_bits(llama, "base", **SKIPPING)
    rows = tiny.write("rows.jsonl", tiny.labelled(9))
    run = tiny.train(folder, rows, "lora={}", "train.steps=2", f"data.eval={rows}")
    for trained in (run, tunewell.merge(run)):
        loss = tunewell.eval(trained, rows)["loss"]
        assert loss == pytest.approx(run.summary["eval/loss"], rel=1e-4)


@pytest.mark.integration
def test_a_head_that_is_stored_in_4_bits_predicts_but_is_refused_for_training(model):
    whole = model("distilbert", head=sorted(tiny.TOPICS))
    folder = altered.in_4_bits(whole, "base", transformers.AutoModelForSequenceClassification)
    assert len(tunewell.predict(folder, tiny.labelled(2))) == 2
    with pytest.raises(tunewell.Refused, match=r"pre_classifier.weight. unquantized"):
        tiny.train(folder, tiny.labelled(9), "lora={}")
