"""QLoRA and added tokens on a GPU, and using such runs."""

import pytest

import tiny
import tunewell
from gpu.cards import ON_GPU, QUANTIZABLE, needs
from networks import assert_same, build, ours, theirs
from tunewell.generation import local
from tunewell.models import quantized
from tunewell.models.loading import assembly, model_loading


@needs("bitsandbytes")
def test_the_fused_lora_branch_on_4_bit_layers_is_pefts(model):
    folder = model("llama", config=QUANTIZABLE)
    network, plain, ready = build(folder, "sft", True, "lora.quantize=4bit", device="cuda")
    assert "linear" in network.fast_paths
    assert_same(ours(network, ready), theirs(plain, ready), 1e-4)


@needs("bitsandbytes")
def test_a_large_4_bit_model_is_checked_on_a_4_bit_proxy(model, monkeypatch):
    job = (
        model("llama", config=QUANTIZABLE),
        tiny.exchanges(8),
        "lora.quantize=4bit",
        "train.steps=2",
    )
    small = tiny.train(*job, ON_GPU, "compute.precision=auto")
    monkeypatch.setattr(assembly, "LARGE", 0)
    large = tiny.train(*job, ON_GPU, "compute.precision=auto")
    assert large.summary["fast_paths"] == small.summary["fast_paths"]
    assert tiny.steps(large) == pytest.approx(tiny.steps(small), rel=0.02)


@needs("bitsandbytes")
@pytest.mark.parametrize("rows", [tiny.exchanges, tiny.labelled, tiny.preferences])
def test_qlora_follows_the_cpu_and_is_used_in_4_bits(model, monkeypatch, rows):
    held_out = tiny.write("eval.jsonl", rows(6, seed=1))
    keys = "lora.quantize=4bit", "train.steps=4", f"data.eval={held_out}"
    job = model("llama", config=QUANTIZABLE), rows(9), *keys
    run = tiny.train(*job, ON_GPU)
    # The two devices round a few weights to neighbouring codes.
    assert tiny.steps(run) == pytest.approx(tiny.steps(tiny.train(*job)), rel=0.02)
    low = tiny.train(*job, ON_GPU, "compute.precision=auto")
    assert tiny.steps(low) == pytest.approx(tiny.steps(run), rel=0.05)

    loaded, load = [], model_loading.for_inference
    monkeypatch.setattr(
        model_loading, "for_inference", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1]
    )
    loss = tunewell.eval(run, held_out, ON_GPU)["loss"]
    assert loss == pytest.approx(run.summary["eval/loss"], rel=1e-4)
    assert len(tunewell.predict(run, held_out, ON_GPU, max_new_tokens=2)) == 6
    if rows is not tiny.labelled:
        assert isinstance("".join(tunewell.chat(run, ON_GPU, max_new_tokens=2)("the day")), str)
    assert all(quantized.is_quantized(each) and each.device.type == "cuda" for each in loaded)


@pytest.mark.parametrize("kind", ["llama", "gemma"], ids=["untied", "tied and scaled"])
def test_added_tokens_keep_the_chunked_loss(model, kind):
    rows = [{key: text + " <new>" for key, text in row.items()} for row in tiny.exchanges(5)]
    keys = "data.added_tokens=[<unused>, <new>]"
    network, plain, ready = build(model(kind), "sft", True, keys, device="cuda", rows=rows)
    assert {"chunked-logits", "added-tokens"} <= set(network.fast_paths)
    assert_same(ours(network, ready), theirs(plain, ready), 1e-4)


def test_predict_generates_many_answers_at_once_and_fewer_if_memory_runs_out(model, monkeypatch):
    sizes, decode, most = [], local.decode, 100

    def counting(model, prompts, *arguments, **options):
        sizes.append(len(prompts))
        if len(prompts) > most:
            raise RuntimeError("CUDA out of memory")
        return decode(model, prompts, *arguments, **options)

    def predict(device):
        sizes.clear()
        keys = f"compute={{device: {device}, precision: fp32}}"
        return tunewell.predict(model("llama"), tiny.exchanges(40), keys, max_new_tokens=3)

    monkeypatch.setattr(local, "decode", counting)
    on_cpu = predict("cpu")
    assert predict("cuda") == on_cpu and sizes == [40]
    most = 15
    assert predict("cuda") == on_cpu and sizes == [40, 20, 10, 10, 10, 10]
