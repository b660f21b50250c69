"""Running out of memory, fp16's range, and 4-bit weights."""

import json

import peft
import pytest
import torch
import transformers

import tiny
import tunewell
from tunewell.engines import optimizers
from tunewell.engines.base import Engine
from tunewell.engines.native import Native
from tunewell.models.network import Network
from workers import sameness


@pytest.mark.parametrize(
    "task",
    [
        "classify",
        *(pytest.param(task, marks=pytest.mark.integration) for task in ("sft", "embed", "dpo")),
    ],
)
def test_a_step_that_runs_out_of_memory_is_repeated_in_smaller_micro_batches(
    model, tmp_path, monkeypatch, capsys, task
):
    words = [
        *sameness.job(model, tmp_path, task),
        "compute.micro_batch_tokens=auto",
        "train.steps=6",
    ]
    alone, start = (
        tunewell.train(*words),
        tunewell.train(*words, "train={steps: 1, learning_rate: 0}"),
    )
    backward = Native._backward

    def out_of_memory(self, loss):
        backward(self, loss)  # so that gradients are left over
        if self.network.context.batch.key[1] >= 3 and not self.compute_plan.recompute:
            torch.empty(2**50)

    monkeypatch.setattr(Native, "_backward", out_of_memory)
    run = tunewell.train(*words)
    assert "the step is repeated with 512 tokens a micro-batch" in capsys.readouterr().err
    assert run.summary["compute/recompute"] and tunewell.status(run)["attempt"] == 1
    sameness.assert_same(run.path, alone, start, "sgd")


@pytest.mark.integration
def test_where_nothing_is_left_to_shrink_the_run_fails_and_a_resumed_one_starts_small(
    model, monkeypatch
):
    with (
        monkeypatch.context() as patch,
        pytest.raises(tunewell.Failed, match="one example at a time"),
    ):
        patch.setattr(Native, "_backward", lambda *_: torch.empty(2**50))
        tiny.train(model("bert"), tiny.labelled(9), "train.steps=2", name="run")
    assert tunewell.resume("run").summary["compute/micro_batch_tokens"] < 30


def test_reading_a_step_late_changes_no_number_and_saves_no_infinite_weights(model, monkeypatch):
    job = (
        model("gpt2"),
        tiny.exchanges(12),
        "train={steps: 8, batch_size: 4}",
        "data.holdout=2",
        "save.every=3",
    )
    prompt = tiny.train(*job)
    monkeypatch.setattr(Engine, "reads_late", True)
    late = tiny.train(*job)
    assert [line["step"] for line in late.metrics] == [line["step"] for line in prompt.metrics]
    for key in ("loss", "grad_norm", "eval/loss"):
        assert tiny.steps(late, key) == pytest.approx(tiny.steps(prompt, key), rel=1e-5)
    norms = iter(torch.tensor([1, 1, 1, 1, torch.nan, 1]))
    monkeypatch.setattr(Native, "gradient_norm", lambda _: next(norms))
    with pytest.raises(tunewell.Failed, match=r"at step 5; .* up to 3 are saved"):
        tiny.train(*job)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_fp16_lowers_its_scale_until_the_gradients_fit_and_loses_no_step(
    model, optimizer, monkeypatch
):
    monkeypatch.setattr("tunewell.training.loss_scale.STEPS_TO_DOUBLE", 1)
    job = (
        model("bert"),
        tiny.labelled(12),
        f"train={{steps: 6, batch_size: 1, optimizer: {optimizer}}}",
    )
    full, half = tiny.train(*job), tiny.train(*job, "compute.precision=fp16")
    for key in ("loss", "grad_norm"):
        assert tiny.steps(half, key) == pytest.approx(tiny.steps(full, key), rel=0.03)
    assert tiny.steps(half) != tiny.steps(full)
    assert (
        1
        < json.loads((half.path / "checkpoints/step-6/state.json").read_text())["loss_scale"]
        < 2**20
    )


def test_an_activation_of_70000_stops_an_fp16_run_with_the_way_out(model, monkeypatch):
    logits = Network.class_logits

    def large(self, batch):
        found = logits(self, batch)
        return (found + 70_000).half().float() if batch.key[1] > 2 else found

    monkeypatch.setattr(Network, "class_logits", large)
    with pytest.raises(tunewell.Failed, match=r"up to 2 are saved.*fp32.*bf16") as failure:
        tiny.train(model("bert"), tiny.labelled(12), "compute.precision=fp16", "save.every=1")
    assert "no such weights were saved" in str(failure.value)


def test_qlora_equals_peft_on_bitsandbytes_and_its_merge_says_what_it_merged_into(model, capsys):
    folder = model("llama", config={"hidden_size": 64, "intermediate_size": 128, "head_dim": 16})
    rows, keys = (
        tiny.exchanges(6),
        ("lora={rank: 4, quantize: 4bit}", "train={steps: 3, warmup: 0, learning_rate: 1e-2}"),
    )
    run = tiny.train(folder, rows, *keys, "data.eval=train.jsonl", "eval.every=3")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map={"": "cpu"}
    )
    for module in base.modules():
        module.support_avx512bf16_for_cpu = False
    examples = tiny.examples(tiny.prepared(folder, rows))

    def loss(plain):
        pairs = [
            [torch.tensor(a.tolist())[None] for a in (e.tokens, e.fields["loss_mask"])]
            for e in examples
        ]
        total = sum(
            plain(input_ids=i, labels=i.where(m.bool(), -100)).loss * m.sum() for i, m in pairs
        )
        return float(total.detach() / sum(marks.sum() for _, marks in pairs))

    assert tiny.steps(run)[0] == pytest.approx(loss(base), rel=1e-4)
    assert run.summary["eval/loss"] == pytest.approx(
        loss(peft.PeftModel.from_pretrained(base, run.path / "model")), rel=1e-4
    )
    assert run.summary["eval/loss"] < tiny.steps(run)[0]
    assert tunewell.merge(run).summary["merge/into"] == folder
    assert "merged into the original" in capsys.readouterr().err


def test_a_quantized_classifier_keeps_its_head_whole(model):
    run = tiny.train(
        model("bert", config={"hidden_size": 64, "intermediate_size": 64}),
        tiny.labelled(9),
        "lora.quantize=4bit",
        "train.steps=2",
    )
    assert len(tunewell.predict(tunewell.merge(run), tiny.labelled(2))) == 2


def test_a_shortage_inside_the_update_restarts_from_the_last_checkpoint(model, monkeypatch, capsys):
    job = (model("bert"), tiny.labelled(12), "train={steps: 6, batch_size: 4}", "save.every=2")
    unbroken, step, calls = tiny.train(*job), optimizers.step, iter(range(99))

    def halfway(*arguments):
        step(*arguments)
        torch.empty(2**50 if next(calls) == 3 else 0)

    monkeypatch.setattr(optimizers, "step", halfway)
    run = tiny.train(*job)
    assert "checkpoint of step 2" in capsys.readouterr().err and run.state == "succeeded"
    assert tiny.steps(run) == pytest.approx(tiny.steps(unbroken), rel=1e-5)


def test_a_model_that_overflows_from_the_start_fails_in_fp16_and_saves_nothing(model):
    loud = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    loud.model.layers[0].mlp.up_proj.weight.data *= 70_000
    loud.save_pretrained("loud")
    tiny.tokenizer().save_pretrained("loud")
    with pytest.raises(tunewell.Failed, match=r"at step 1;.*No step is saved.*bf16"):
        tiny.train("loud", tiny.exchanges(4), "compute.precision=fp16", "train.steps=2", name="run")
    assert tunewell.resume("run", "compute.precision=fp32").state == "succeeded"
