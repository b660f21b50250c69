"""Real models on real data, for 20 steps in fp32: on a GPU, or the simulated one, and on the CPU."""

import pytest
import torch

import tiny
import tunewell

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(0),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
DISTILBERT = "model=distilbert/distilbert-base-uncased", "train={batch_size: 32, dropout: 0}"
SMOLLM = "model=HuggingFaceTB/SmolLM2-135M-Instruct", "train.batch_size=4", "data.max_length=256"
JOBS = {
    "DistilBERT": ("banking77/train.csv", *DISTILBERT),
    "LoRA": ("dolly15k/dolly15k.jsonl", *SMOLLM, "lora.rank=8"),
    "QLoRA": ("dolly15k/dolly15k.jsonl", *SMOLLM, "lora={rank: 8, quantize: 4bit}"),
}


@pytest.mark.parametrize("name", JOBS)
def test_twenty_steps_on_the_gpu_give_the_cpus_losses(data, name):
    file, *keys = JOBS[name]
    keys += [f"data={{train: {data / file}, holdout: 0}}", "train.steps=20"]
    on_gpu, on_cpu = (
        tunewell.train(*keys, f"compute={{device: {device}, workers: 1, precision: fp32}}")
        for device in ("cuda", "cpu")
    )
    got, expected = tiny.steps(on_gpu), tiny.steps(on_cpu)
    worst = max(abs(a / b - 1) for a, b in zip(got, expected, strict=True))
    print(f"{name}: loss {got[0]:.4f} to {got[-1]:.4f}, within {worst:.1e}")
    print(on_gpu.summary["fast_paths"])
    assert on_gpu.summary["compute/device"] == "cuda" and on_gpu.summary["fast_path"]
    assert len(got) == 20 and worst < 1e-4
