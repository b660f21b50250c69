"""What a GPU holds, against what is calculated, and running out of it."""

import gc

import numpy as np
import pytest
import torch

import tiny
from gpu.cards import LOW, ON_GPU
from tunewell import engines
from tunewell.data.examples import Example
from tunewell.engines.world import World
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.hardware.cpu.matmul import Backends
from tunewell.hardware.memory import LIBRARIES
from tunewell.models.loading import assembly
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.training import setup, trainer

DEEP = {"hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 8}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}


@pytest.mark.parametrize(
    ("kind", "config", "keys"),
    [
        ("llama", HEADS, ["lora.rank=2"]),
        ("llama", HEADS, ["lora={rank: 2, dropout: 0.1}"]),
        ("qwen3", HEADS, []),
        ("gemma2", HEADS, ["lora.rank=2"]),
        ("mixtral", HEADS, []),
        ("bert", {}, []),
        ("deberta", {"pooler_hidden_size": 64}, []),
    ],
)
def test_a_token_takes_no_more_memory_than_is_calculated(model, peak, kind, config, keys):
    rows = tiny.labelled(3) if "bert" in kind else tiny.exchanges(3)
    job = tiny.prepared(model(kind, config=DEEP | config), rows, *keys)
    compute_plan = ComputePlan("cuda", 1, LOW, 4096, False, Backends(), reasons={"precision": ""})
    with quiet_libraries():
        engine = engines.start(
            setup.load_network(job, compute_plan, World()).network, compute_plan, job.job, World()
        )

    def held(count):
        marks = np.arange(64) == 63  # one target, since the logits are counted apart
        fields = {job.task.head.token_field: marks}
        examples = [Example(n, np.arange(64) + 5, fields, 0) for n in range(count)]
        peak()
        trainer.forward_backward(engine, job.task, examples, (0, 1))
        return peak()

    held(2)  # which leaves the gradients
    per_token = (held(12) - held(4)) / (8 * 64)
    workload = type(job.workload)(**vars(job.workload) | {"longest": 64})
    assert 1 <= compute_plan.memory_estimate(workload).per_token(False) / per_token < 2


def test_a_large_models_check_takes_little_beside_the_model(model, peak, monkeypatch):
    config = {
        "hidden_size": 256,
        "num_attention_heads": 16,
        "intermediate_size": 1024,
        "vocab_size": 8000,
    }
    job = tiny.prepared(model("llama", config=config), tiny.exchanges(3), "lora.rank=2")
    compute_plan = ComputePlan("cuda", 1, LOW, 64, False, Backends(), reasons={"precision": ""})
    monkeypatch.setattr(assembly, "LARGE", 0)
    with quiet_libraries():
        assert setup.load_network(job, compute_plan, World()).network.packed
    assert peak() < 1.3 * (compute_plan.memory_estimate(job.workload).model() - LIBRARIES["cuda"])


def test_running_out_of_memory_shrinks_the_micro_batch(model, peak):
    wide = model("llama", config={"intermediate_size": 2048, "num_hidden_layers": 1})
    keys = ON_GPU, "train={steps: 2, batch_size: 400}", "compute.micro_batch_tokens=32768"
    roomy = tiny.train(wide, tiny.exchanges(400), *keys)
    needed = peak()
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 0.7 * needed
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        run = tiny.train(wide, tiny.exchanges(400), *keys)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert run.summary["compute/micro_batch_tokens"] < 32768
    assert tiny.steps(run) == pytest.approx(tiny.steps(roomy), rel=1e-4)
