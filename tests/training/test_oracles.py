"""Twenty steps beside transformers' Trainer and TRL, on the same batches with dropout off."""

import functools

import datasets
import peft
import pytest
import torch
import transformers
import trl

import tiny
from tunewell.data.steps import StepPlan
from tunewell.job.schema import Train

STEPS, BATCH, ROWS = 20, 6, 28  # every fifth step is short
OPTIMIZERS = {  # ours, Trainer's, the learning rate, the clip, and the limit on the weights' change
    "adamw": ("adamw", "adamw_torch", 1e-3, 1.0, 1e-3),
    "sgd": ("sgd", "sgd", 1e-2, 0.0, 1e-4),
    "adafactor": ("adafactor", "adafactor", 1e-3, 1.0, 1e-3),
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def on_our_batches(trainer):
    plan = StepPlan(torch.ones(ROWS).numpy(), Train(batch_size=BATCH, steps=STEPS))
    batches = [plan.examples(step).tolist() for step in range(1, STEPS + 1)]
    trainer.get_train_dataloader = functools.partial(
        torch.utils.data.DataLoader,
        trainer.train_dataset,
        batch_sampler=batches,
        collate_fn=trainer.data_collator,
    )
    return trainer


def their_trainer(task, folder, adapter, rows, optimizer, schedule):
    _, name, rate, clip, _ = OPTIMIZERS[optimizer]
    settings = {
        "output_dir": "theirs", "use_cpu": True, "report_to": "none", "save_strategy": "no",
        "disable_tqdm": True, "logging_steps": 1, "max_steps": STEPS, "optim": name,
        "learning_rate": rate, "max_grad_norm": clip, "weight_decay": 0.1, "warmup_steps": 3,
        "lr_scheduler_type": {"constant": "constant_with_warmup"}.get(schedule, schedule),
        "bf16": False, "gradient_checkpointing": False,
    }  # fmt: skip
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    auto = "AutoModelForCausalLM" if task == "sft" else "AutoModelForSequenceClassification"
    model = getattr(transformers, auto).from_pretrained(folder)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    if task == "sft":
        data, settings = datasets.Dataset.from_list(rows), trl.SFTConfig(**settings)
        return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
    ids = {name: index for index, name in model.config.id2label.items()}
    data = [{**tokenizer(row["text"]), "labels": ids[row["label"]]} for row in rows]
    settings = transformers.TrainingArguments(**settings)
    return transformers.Trainer(model, settings, train_dataset=data, processing_class=tokenizer)


@pytest.mark.parametrize(
    ("task", "lora", "optimizer", "schedule"),
    [
        ("classify", False, "adamw", "cosine"),
        pytest.param("classify", False, "sgd", "linear", marks=pytest.mark.integration),
        pytest.param("classify", True, "adamw", "constant", marks=pytest.mark.integration),
        ("sft", False, "adamw", "linear"),
        pytest.param("sft", False, "sgd", "constant", marks=pytest.mark.integration),
        ("sft", True, "adamw", "cosine"),
        pytest.param("sft", True, "sgd", "cosine", marks=pytest.mark.integration),
        ("sft", True, "adafactor", "cosine"),
    ],
)
@pytest.mark.integration
def test_twenty_steps_equal_the_peers_at_any_micro_batch(model, task, lora, optimizer, schedule):
    name, _, rate, clip, limit = OPTIMIZERS[optimizer]
    calm = {"initializer_range": 0.05}
    if task == "sft":
        folder, rows = model("llama", config=calm), tiny.exchanges(ROWS)
    else:
        folder = model("bert", head=sorted(tiny.TOPICS), config=calm | NO_DROPOUT)
        rows = tiny.labelled(ROWS)
    adapted = ["lora.rank=4"] * lora
    start = tiny.train(folder, rows, *adapted, "train.steps=1", "train.learning_rate=0")
    before = tiny.weights(start)

    adapter = start.path / "model" if lora else None
    trainer = on_our_batches(their_trainer(task, folder, adapter, rows, optimizer, schedule))
    trainer.train()
    trainer.save_model("theirs/model")
    history = [line for line in trainer.state.log_history if "loss" in line]
    after = tiny.weights(type(start)(start.path.parent.parent / "theirs"))
    change = {key: after[key] - before[key] for key in before}

    for tokens in (1, 40, 4096):
        run = tiny.train(
            folder, rows, *adapted, f"compute.micro_batch_tokens={tokens}",
            train={"steps": STEPS, "batch_size": BATCH, "optimizer": name, "learning_rate": rate,
                   "clip": clip, "weight_decay": 0.1, "warmup": 3, "schedule": schedule},
        )  # fmt: skip
        assert run.summary["fast_path"]
        assert tiny.steps(run, "examples") == [6, 6, 6, 6, 4] * 4
        for key in ("loss", "learning_rate", *["grad_norm"] * ("grad_norm" in history[0])):
            assert tiny.steps(run, key) == pytest.approx([line[key] for line in history], rel=1e-4)
        got = {key: value - before[key] for key, value in tiny.weights(run).items()}
        assert tiny.relative_error(got, change) < limit
