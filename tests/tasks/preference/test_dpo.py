import math

import datasets
import peft
import pytest
import torch
import transformers
import trl

import tiny
import tunewell
import with_trl
from interruptions import crash_in
from tunewell.tasks.preference.dpo import Dpo
from tunewell.training import precompute

CALM = {"initializer_range": 0.05}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"


def their_trainer(policy, reference, folder, rows, beta=0.1):
    settings = trl.DPOConfig(
        output_dir="theirs", use_cpu=True, report_to="none", bf16=False, beta=beta,
        gradient_checkpointing=False, per_device_eval_batch_size=len(rows),
    )  # fmt: skip
    data = datasets.Dataset.from_list(rows)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return trl.DPOTrainer(
        policy,
        reference,
        args=settings,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
    )


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "lora", "tokens"),
    [("llama", False, 1), ("llama", False, 4096), ("llama", True, 100), ("gpt2", False, 100)],
)
def test_losses_and_gradients_equal_trls(model, kind, lora, tokens):
    """The second step's, whose rewards differ from pair to pair."""
    folder, rows = model(kind, config=CALM), tiny.preferences(6)
    run = tiny.train(
        folder, rows, *["lora.rank=4"] * lora, f"compute.micro_batch_tokens={tokens}", "save={every: 1}",
        train={"steps": 2, "batch_size": 6, "optimizer": "sgd", "learning_rate": 0.05, "clip": 0,
               "warmup": 0, "weight_decay": 0, "schedule": "constant", "beta": 0.3},
    )  # fmt: skip
    first, second = (
        tiny.load_file(run.path / f"checkpoints/step-{n}/weights.safetensors") for n in (1, 2)
    )
    policy = plain(folder)
    if lora:
        policy = peft.PeftModel.from_pretrained(policy, run.path / "model", is_trainable=True)
    assert not policy.load_state_dict(first, strict=False).unexpected_keys
    trainer = their_trainer(policy, plain(folder), folder, rows, beta=0.3)
    loss = trainer.compute_loss(policy, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    theirs = {name: grad for name, grad in tiny.gradients_of(policy).items() if name in first}
    assert "chunked-logits" in run.summary["fast_paths"]
    assert tiny.steps(run) == pytest.approx([math.log(2), loss.item()], rel=1e-4)
    assert loss.item() < 0.69
    assert tiny.relative_error({k: (first[k] - second[k]) / 0.05 for k in first}, theirs) < 1e-4


@pytest.mark.parametrize("lora", [True, False])
def test_the_reference_includes_an_sft_runs_adapter(model, lora):
    folder, rows = model("llama", config=CALM), tiny.preferences(8)
    sft = tiny.train(
        folder, tiny.exchanges(8), "lora.dropout=0.1", "train={steps: 5, learning_rate: 0.02}"
    )
    run = tiny.train(
        sft.path,
        rows,
        "train={steps: 3, learning_rate: 0.003}",
        "data.eval=train.jsonl",
        *["lora={}"] * lora,
    )
    assert tiny.steps(run)[0] == pytest.approx(math.log(2), abs=1e-5)

    def loaded(source):
        if not (source.path / "model/adapter_config.json").exists():
            return plain(source.path / "model")
        return peft.PeftModel.from_pretrained(
            plain(folder), source.path / "model"
        ).merge_and_unload()

    theirs = their_trainer(loaded(run), loaded(sft), folder, rows).evaluate()
    names = {"loss": "loss", "accuracy": "rewards/accuracies", "margin": "rewards/margins"}
    later = tunewell.eval(run, rows)
    for ours, name in names.items():
        assert run.summary[f"eval/{ours}"] == pytest.approx(theirs[f"eval_{name}"], rel=1e-3)
        assert later[ours] == pytest.approx(theirs[f"eval_{name}"], rel=1e-3)
    assert set(tunewell.predict(run, rows[:1], max_new_tokens=2)[0]) == {"text"}


def test_the_reference_is_scored_once_and_only_for_rows_in_use(model, monkeypatch):
    scored, score = [], precompute.reference
    monkeypatch.setattr(precompute, "reference", lambda *a: scored.append(len(a[3])) or score(*a))
    settings = (
        model("llama"),
        tiny.preferences(20),
        "train={steps: 3, batch_size: 4}",
        "save.every=1",
    )
    with pytest.raises(tunewell.Failed, match="the power failed"):
        tiny.train(*settings, name="run", train={"callbacks": [crash_in(3)]})
    resumed = tunewell.resume("run")
    assert scored == [12]
    assert tiny.steps(resumed) == tiny.steps(tiny.train(*settings))


def test_pairs_that_teach_nothing_are_dropped_and_counted(model):
    rows = [
        {"prompt": "hot", "chosen": " sun", "rejected": " ice"},
        {"prompt": "hot", "chosen": " sun" * 9 + " sand", "rejected": " sun" * 9 + " ice"},
        {"prompt": "hot" + " day" * 9, "chosen": " sun", "rejected": " ice"},
        {"prompt": "hot", "chosen": " sun", "rejected": " sun"},
        {"prompt": "hot", "chosen": " sun" * 20, "rejected": " ice"},
    ]
    reasons = [
        row["reason"] for row in tiny.prepared(model("llama"), rows, "data.max_length=8").skipped
    ]
    assert [reason.split()[1] for reason in reasons] == ["answers", "prompt", "chosen"]
    run = tiny.train(model("llama"), rows, "data.max_length=8", "train.steps=2")
    assert [run.summary[f"rows/{key}"] for key in ("train", "skipped", "truncated")] == [2, 3, 1]
    assert torch.tensor(tiny.steps(run)).isfinite().all()


def turn(role, content):
    return {"role": role, "content": content}


ASKED = [turn("user", "hot"), turn("assistant", "day"), turn("user", "more")]


@pytest.mark.parametrize(
    "row",
    [
        {
            "prompt": ASKED,
            "chosen": [turn("assistant", "sun")],
            "rejected": [turn("assistant", "ice")],
        },
        {
            "chosen": [*ASKED, turn("assistant", "sun")],
            "rejected": [*ASKED, turn("assistant", "ice")],
        },
        {"conversations": ASKED, "chosen": {"from": "gpt", "value": "sun"}, "rejected": "ice"},
    ],
)
def test_each_layout_of_preferences_learns_the_last_reply_alone(model, row):
    ready = tiny.prepared(model("llama", template=TURNS), [row])
    assert isinstance(ready.task, Dpo)
    shown = ready.task.describe(tiny.examples(ready)[0])
    assert shown["text"] == "user: hot</s>assistant: day</s>user: more</s>assistant: sun</s>"
    assert (shown["supervised"], shown["rejected"]) == (" sun</s>", " ice</s>")


@pytest.mark.parametrize(
    ("rows", "key"),
    [(tiny.preferences(2), "train.dropout=0.1"), (tiny.exchanges(2), "train.beta=0.1"),
     (tiny.preferences(2), "train.gamma=1"), (tiny.exchanges(2), "train.loss=orpo"),
     (tiny.preferences(2), "eval.samples=2"), (tiny.exchanges(2), "data.query_prefix=q")],
)  # fmt: skip
def test_a_key_that_the_task_would_ignore_is_refused(model, rows, key):
    with pytest.raises(tunewell.Refused, match=key.partition("=")[0]):
        tiny.prepared(model("llama"), rows, key)


@pytest.mark.parametrize("loss", ["ipo", "simpo", "orpo"])
@pytest.mark.parametrize("lora", [[], ["lora.rank=4"]], ids=["full", "lora"])
def test_each_other_loss_and_its_gradient_equal_trls(model, monkeypatch, loss, lora):
    from trl.experimental import cpo, orpo

    if loss != "ipo":
        monkeypatch.delattr(precompute, "reference")
    job = model("llama", config=CALM, bos=True), tiny.preferences(6), f"train.loss={loss}", *lora
    run = with_trl.train(*job, "compute.micro_batch_tokens=60")
    settings = with_trl.settings(6) | {"remove_unused_columns": False}
    trainer, config, own = {
        "ipo": (trl.DPOTrainer, trl.DPOConfig, {"loss_type": ["ipo"]}),
        "simpo": (cpo.CPOTrainer, cpo.CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2}),
        "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, {}),
    }[loss]
    inputs = with_trl.inputs(with_trl.unmoved(*job), job[1])
    with_trl.assert_same_steps(run, trainer(args=config(**settings | own), **inputs))


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_a_loss_without_a_reference_is_scored_before_and_after(model, loss):
    keys = f"train={{loss: {loss}, steps: 8, learning_rate: 0.01}}", "data.holdout=10"
    summary = tiny.train(model("llama"), tiny.preferences(40), *keys).summary
    assert summary["eval/loss"] < summary["before/eval/loss"] and summary["eval/accuracy"] == 1
