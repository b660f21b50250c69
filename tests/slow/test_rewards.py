"""GRPO on a real model."""

import pytest

import tunewell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]


def test_smollm2_learns_to_add_and_to_be_brief():
    rows = [
        {"prompt": f"What is {a} + {b}?", "answer": a + b} for a in range(10) for b in range(10)
    ]
    run = tunewell.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data={"train": rows, "holdout": 20},
        lora={"rank": 8},
        grpo={"rewards": ["answer", "length"], "weights": [1, 0.5], "max_new_tokens": 16},
        train={"steps": 30, "learning_rate": 5e-4},
    )
    print(run.summary)
    assert run.summary["eval/reward/answer"] >= 0.85 > run.summary["before/eval/reward/answer"]
    assert run.summary["eval/length"] < run.summary["before/eval/length"]
