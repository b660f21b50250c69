"""A real model that was saved in 4 bits trains on the fast path, with PEFT's gradients."""

import json

import peft
import pytest
import torch

import altered
import tiny
from networks import theirs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]
STEPS = 3
RATE = 0.1


def test_smollm2_in_4_bits_trains_on_dolly_with_pefts_gradients(data):
    base = altered.in_4_bits("HuggingFaceTB/SmolLM2-135M", "base", dtype=torch.bfloat16)
    with (data / "dolly15k/dolly15k.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file if len(line) < 500][:8]
    held_out = tiny.write("eval.jsonl", rows[4:])
    rows = rows[:4]  # every step takes all of them, and an evaluation comes before each
    keys = (
        "lora={}",
        f"data.eval={held_out}",
        "eval.every=1",
        "train={batch_size: 4, optimizer: sgd, warmup: 0, schedule: constant, clip: 0}",
        "train.weight_decay=0",
    )
    start = tiny.train(base, rows, *keys, "train.steps=1", "train.learning_rate=0")
    run = tiny.train(base, rows, *keys, f"train.steps={STEPS}", f"train.learning_rate={RATE}")
    assert run.summary["fast_path"] and "linear" in run.summary["fast_paths"]

    ready = tiny.prepared(base, rows, "lora={}")
    targets = sum(int(example.fields["loss_mask"].sum()) for example in tiny.examples(ready))
    plain = peft.PeftModel.from_pretrained(
        altered.plain_4_bits(base), start.path / "model", is_trainable=True
    )
    weights = {name: w for name, w in plain.named_parameters() if w.requires_grad}
    initial = {name: weight.detach().clone() for name, weight in weights.items()}
    losses, norms = [], []
    for _ in range(STEPS):
        loss, gradient = theirs(plain, ready, 1 / targets)
        losses.append(loss / targets)
        norms.append(float(sum(each.double().square().sum() for each in gradient.values()) ** 0.5))
        for name, weight in weights.items():
            weight.data -= RATE * gradient[name]

    trained = tiny.checkpoint(run, STEPS)
    error = tiny.relative_error(
        {name: trained[name] - initial[name] for name in weights},
        {name: weights[name].data - initial[name] for name in weights},
    )
    print(run.summary["fast_paths"], f"The sum of the gradients is within {error:.1e} of PEFT's.")
    print("Losses:", tiny.steps(run), "and PEFT's:", losses)
    print("Norms:", tiny.steps(run, "grad_norm"), "and PEFT's:", norms)
    assert tiny.steps(run) == pytest.approx(losses, rel=1e-4)
    assert tiny.steps(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert error < 1e-4
