import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
import tunewell
from tunewell.exporters import merged_model
from tunewell.hardware import machine
from tunewell.models.weights import shards

IDS = torch.tensor([[2, 11, 45, 99, 7, 200, 3]])
FAST = "train={steps: 3, learning_rate: 0.02}"
LM = transformers.AutoModelForCausalLM


def foreign(base, auto=LM, config=None, prepare=None, options=None, **settings):
    """An adapter that PEFT alone has made, and its logits."""
    torch.manual_seed(0)
    model = auto.from_pretrained(base, dtype=torch.float32, **options or {})
    if prepare:
        prepare(model)
    model = peft.get_peft_model(model, config or peft.LoraConfig(**settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.05 * weight.requires_grad
    model.save_pretrained("adapter")
    return logits(model)


def logits(model, ids=IDS):
    with torch.no_grad():
        extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        return model(input_ids=ids, **extra)[0]


def reloaded(run, auto=LM):
    model, report = auto.from_pretrained(run.path / "model", output_loading_info=True)
    assert not any(report.values())
    assert not (run.path / "model/adapter_config.json").exists()
    return model


def grow(model):
    model.resize_token_embeddings(model.config.vocab_size + 5)


CASES = {
    "plain": ("llama", {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}),
    "no task": ("llama", {}),
    "conv1d": ("gpt2", {"task_type": "CAUSAL_LM", "bias": "all"}),
    "dora": ("llama", {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 2}}),
    "ia3": ("llama", {"config": peft.IA3Config(task_type="CAUSAL_LM")}),
    "tied head": ("gpt2", {"target_modules": ["lm_head"]}),
    "tied table": ("gemma", {"target_modules": ["embed_tokens", "q_proj"]}),
    "whole head": ("gemma", {"modules_to_save": ["lm_head"]}),
    "more tokens": ("llama", {"prepare": grow}),
    "experts": ("mixtral", {"target_modules": ["q_proj"]}),
    "renamed": ("gemma3", {"task_type": "CAUSAL_LM", "target_modules": ["q_proj"]}),
    "seq2seq": ("t5", {"task_type": "SEQ_2_SEQ_LM", "auto": transformers.AutoModelForSeq2SeqLM}),
    "classifier": ("bert", {"task_type": "SEQ_CLS", "options": {"num_labels": 5},
                            "auto": transformers.AutoModelForSequenceClassification}),
    "tagger": ("bert", {"task_type": "TOKEN_CLS", "options": {"num_labels": 4},
                        "auto": transformers.AutoModelForTokenClassification}),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_any_peft_adapter_merges_to_its_own_logits(model, case):
    kind, settings = CASES[case]
    expected = foreign(model(kind), **settings)
    run = tunewell.merge("adapter")
    merged = reloaded(run, settings.get("auto", LM))
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=1e-4)
    assert (run.name, run.state, run.summary["merge/check"]) == (
        "adapter-merged",
        "succeeded",
        "whole",
    )
    assert run.summary["merge/max_logit_difference"] < 1e-4
    if kind in ("gpt2", "gemma"):
        assert merged.config.tie_word_embeddings is (case == "conv1d")
    if case in ("plain", "experts", "renamed"):  # other programs expect the base's names
        assert tiny.weights(run).keys() == load_file(Path(model(kind), "model.safetensors")).keys()


@pytest.mark.parametrize("case", ["plain", "tied head", "experts", "classifier"])
def test_a_model_beyond_memory_goes_shard_by_shard_and_layer_by_layer(
    model, case, monkeypatch, capsys
):
    kind, settings = CASES[case]
    auto = settings.get("auto", LM)
    base = (transformers.AutoModel if kind == "bert" else LM).from_pretrained(model(kind))
    base.save_pretrained("base", max_shard_size="20KB")
    expected = foreign(str(Path("base").absolute()), **settings)
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    monkeypatch.setattr(shards, "SMALLEST_SHARD", 20_000)
    run = tunewell.merge("adapter")
    assert "checked layer by layer" in capsys.readouterr().err
    assert run.summary["merge/max_logit_difference"] < 1e-4
    assert len(list(run.path.glob("model/model-0*-of-*.safetensors"))) > 2
    torch.testing.assert_close(logits(reloaded(run, auto)), expected, atol=1e-4, rtol=1e-4)


def test_the_sum_is_in_fp32_and_rounded_once(model, capsys):
    base = LM.from_pretrained(model("llama")).bfloat16()
    base.model.layers[0].self_attn.q_proj.weight.data.fill_(1.0)
    base.save_pretrained("base")
    foreign("base", r=1, lora_alpha=1, target_modules=["layers.0.self_attn.q_proj"])
    file = "adapter/adapter_model.safetensors"
    save_file(
        {k: torch.full_like(v, 0.001 if "_B" in k else 1) for k, v in load_file(file).items()}, file
    )
    name = "model.layers.0.self_attn.q_proj.weight"

    exact = tunewell.merge("adapter", "compute.precision=fp32", name="exact")
    assert (tiny.weights(exact)[name] == torch.tensor(1.001)).all()
    assert "Rounding" not in capsys.readouterr().err
    by_default = tunewell.merge("adapter", name="default")
    assert by_default.summary["merge/precision"] == "fp32"
    assert tiny.relative_error(tiny.weights(by_default), tiny.weights(exact)) == 0
    rounded = tunewell.merge("adapter", "compute.precision=bf16")
    assert tiny.weights(rounded)[name].dtype == reloaded(rounded).dtype == torch.bfloat16
    assert (tiny.weights(rounded)[name] == 1).all()
    assert "Rounding to bf16 moves the weights by 100%" in capsys.readouterr().err
    differences = [run.summary["merge/max_logit_difference"] for run in (exact, rounded)]
    assert differences[1] > 20 * differences[0]


@pytest.mark.parametrize("memory", [2**40, 0])
def test_a_wrong_merge_fails_keeps_no_model_and_can_be_repeated(model, monkeypatch, memory):
    foreign(model("llama"), target_modules="all-linear")
    monkeypatch.setattr(machine, "free_memory", lambda: memory)
    with monkeypatch.context() as patch, pytest.raises(tunewell.Failed, match="logits differ"):
        patch.setattr(merged_model.Merged, "__getitem__", merged_model.Merged.base)
        tunewell.merge("adapter")
    (run,) = tunewell.list()
    assert run.state == "failed" and not (run.path / "model").exists()
    assert run.summary["merge/max_logit_difference"] > run.summary["merge/tolerance"]
    assert tunewell.resume(run).summary["merge/max_logit_difference"] < 1e-4


@pytest.mark.parametrize("kind", ["bert", "gpt2", "deberta-v2"])
def test_a_classifier_keeps_its_head_and_its_label_names(model, kind):
    rows = tiny.labelled(9)
    run = tiny.train(model(kind), rows, "lora={}", FAST, name="tones")
    torch.manual_seed(99)
    merged = tunewell.merge("tones")
    theirs = transformers.pipeline("text-classification", str(merged.path / "model"))(
        [row["text"] for row in rows], batch_size=3
    )
    for source in (run, "tones-merged"):
        ours = tunewell.predict(source, rows)
        assert [row["label"] for row in ours] == [row["label"] for row in theirs]
        assert [r["confidence"] for r in ours] == pytest.approx(
            [r["score"] for r in theirs], abs=1e-5
        )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_added_tokens_the_template_and_the_stops_survive_also_from_a_checkpoint(model, kind):
    rows = [row | {"completion": "<tool> hot"} for row in tiny.exchanges(4)]
    keys = ("lora={}", "data.template=chatml", "data.added_tokens=<tool>", FAST, "save={every: 1}")
    run = tiny.train(model(kind), rows, *keys, name="chat")
    ids = tiny.examples(tiny.prepared(model(kind), rows, *keys))[0].tokens.tolist()
    turns = [
        {"role": "user", "content": rows[0]["prompt"]},
        {"role": "assistant", "content": "<tool> hot"},
    ]
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "model")
    for step, source in ((3, "chat"), (2, "runs/chat/checkpoints/step-2")):
        merged = tunewell.merge(source)
        assert merged.name == ("chat-merged" if step == 3 else "chat-step-2-merged")
        weights = load_file(run.path / f"checkpoints/step-{step}/weights.safetensors")
        assert not adapter.load_state_dict(weights, strict=False).unexpected_keys
        whole, words = (
            reloaded(merged),
            transformers.AutoTokenizer.from_pretrained(merged.path / "model"),
        )
        assert words.apply_chat_template(turns)["input_ids"] == ids
        assert words.convert_tokens_to_ids("<|im_end|>") in whole.generation_config.eos_token_id
        assert whole.config.tie_word_embeddings is (kind == "gpt2")
        both = [logits(each, torch.tensor([ids])) for each in (whole, adapter)]
        torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)


def test_what_can_not_be_merged_is_refused_and_makes_no_run(model):
    tiny.train(model("bert"), tiny.labelled(6), "train.steps=1", name="whole")
    foreign(
        model("llama"), config=peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    for source, message in (
        ("whole", "has no adapter to merge"),
        (model("llama"), "is a whole model"),
        ("adapter", "acts on the input"),
        ("hole", "Did you mean whole"),
    ):
        with pytest.raises(tunewell.Refused, match=message):
            tunewell.merge(source)
    foreign(model("llama"))
    with pytest.raises(tunewell.Refused, match="name whole is in use"):
        tunewell.merge("adapter", name="whole")
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": 3}))
    with pytest.raises(tunewell.Refused, match="can't be put on"):
        tunewell.merge("adapter")
    assert [run.name for run in tunewell.list()] == ["whole"]
