"""Two steps of plain SGD, here and in one of TRL's trainers. In the second, a model has left its reference."""

import datasets
import peft
import pytest
import torch
import transformers

import tiny

CALM = {"initializer_range": 0.05}
RATE = 0.05


def train(folder, rows, *overrides, **keys):
    steps = {"steps": 2, "batch_size": len(rows), "learning_rate": RATE, "schedule": "constant"}
    plain = {"optimizer": "sgd", "clip": 0, "warmup": 0, "weight_decay": 0}
    return tiny.train(folder, rows, *overrides, "save.every=1", train=steps | plain, **keys)


def settings(batch_size):
    return {
        "output_dir": "theirs", "use_cpu": True, "report_to": "none", "bf16": False,
        "gradient_checkpointing": False, "save_strategy": "no", "logging_steps": 1, "max_steps": 2,
        "per_device_train_batch_size": batch_size, "optim": "sgd", "learning_rate": RATE,
        "lr_scheduler_type": "constant", "max_grad_norm": 0, "disable_tqdm": True,
    }  # fmt: skip


def inputs(start, rows, auto_class=transformers.AutoModelForCausalLM):
    """`start` is a run that has not moved its weights. Its adapter or new head is theirs too."""
    folder = start.path / "model"
    if (folder / "adapter_config.json").exists():
        base = auto_class.from_pretrained(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path)  # fmt: skip
        model = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
    else:
        model = auto_class.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or "<pad>"
    data = datasets.Dataset.from_list(rows)
    return {"model": model, "processing_class": tokenizer, "train_dataset": data}


def unmoved(folder, rows, *overrides):
    return tiny.train(folder, rows, *overrides, "train={steps: 1, learning_rate: 0}")


def logged(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line]


def assert_same_steps(run, trainer):
    """Trains theirs."""
    ours, theirs = tiny.checkpoint(run, 2), dict(trainer.model.named_parameters())
    start = {name: theirs[name].detach().clone() for name in ours}
    trainer.train()
    losses = tiny.steps(run), logged(trainer, "loss")
    assert losses[0] == pytest.approx(losses[1], rel=1e-4, abs=1e-6), losses
    with torch.no_grad():
        changes = [{name: each[name] - start[name] for name in ours} for each in (ours, theirs)]
    error = tiny.relative_error(*changes)
    assert error < 2e-4, error
