"""`plan`'s choices and estimates. How close a measured one comes is for benchmarks/planning.py."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

import networks
import tiny
import tunewell
from tunewell.cli.commands import app
from tunewell.hardware import devices, machine, spmd
from tunewell.hardware.cpu import arena
from tunewell.hardware.memory import MemoryEstimate
from tunewell.models import fast
from tunewell.models.batch import Batch
from tunewell.models.spec import ModelSpec

LLAMA_7B = 6_738_415_616


@pytest.fixture
def large():
    """Llama 2's config, without weights."""
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained("7b")
    tiny.tokenizer().save_pretrained("7b")
    return ["model=7b", f"data.train={tiny.write('rows.jsonl', tiny.exchanges(40))}"]


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("bert", tiny.labelled),
        ("bert", tiny.pairs),
        ("llama", tiny.exchanges),
        ("llama", tiny.preferences),
    ],
)
def test_a_plan_measures_and_makes_the_choices_that_the_run_makes(model, kind, rows):
    job = (
        f"model={model(kind)}",
        f"data.train={tiny.write('rows.jsonl', rows(30))}",
        "train.steps=3",
    )
    found = tunewell.plan(*job)
    assert (
        found["estimate"]["measured"]
        and found["estimate"]["seconds"] > 0
        and not Path("runs").exists()
    )
    assert found["estimate"]["peak_gib"] == pytest.approx(
        (1.05 if arena.installed() else 1.2) * machine.peak_memory() / 2**30, rel=0.05
    )
    summary = tunewell.train(*job).summary
    for key in ("device", "precision", "engine", "micro_batch_tokens", "recompute"):
        assert (
            found["hardware"][key] == summary[f"compute/{key}"]
            and found["hardware"]["reasons"][key]
        )


def test_other_hardware_is_calculated_from_the_config_with_the_jobs_nodes(large, monkeypatch):
    one, three = (tunewell.plan(*large, *more, on="H100:8") for more in ((), ["slurm.nodes=3"]))
    assert [(p["hardware"]["engine"], p["hardware"]["workers"]) for p in (one, three)] == [
        ("fsdp2", 8),
        ("fsdp2", 24),
    ]
    assert (one["hardware"]["replicas"], three["hardware"]["replicas"]) == (1, 3)
    # Where a node can't hold a copy, all share one.
    sixteen, more = (tunewell.plan(*large, f"slurm.nodes={n}", on="A10:2") for n in (8, 12))
    saved = (sixteen["estimate"]["peak_gib"] - more["estimate"]["peak_gib"]) * 2**30
    assert more["hardware"]["replicas"] == 1
    # Weights and AdamW's state, and as many of the gradients as the peak holds.
    assert 12 <= saved / (LLAMA_7B * (1 / 16 - 1 / 24)) <= 16
    assert one["estimate"]["seconds"] is None and "config alone" in one["estimate"]["basis"]
    on_slurm = *large, "slurm={nodes: 3, gpus_per_node: 'H100:8'}"
    with pytest.raises(tunewell.Refused, match="has no weights"):  # as `train` would
        tunewell.plan(*on_slurm)
    monkeypatch.setattr(ModelSpec, "check_weights", lambda *_, **__: None)
    assert tunewell.plan(*on_slurm)["estimate"] == three["estimate"]
    assert tunewell.plan(*large, "lora={}", on="v5e:8")["hardware"]["engine"] == "xla"
    assert tunewell.plan(*large, "lora.quantize=4bit", on="T4")["hardware"]["precision"] == "fp16"


def test_a_job_that_can_not_fit_is_refused_with_changes_that_do(large, monkeypatch):
    result = CliRunner().invoke(app, ["plan", *large, "--on", "a10:1", "--json"])
    assert result.exit_code == 2 and not json.loads(result.stdout)["estimate"]["fits"]
    changes = result.stderr.partition("make it fit: ")[2].split("; ")
    assert changes[:2] == ["lora.rank=8", "8 x A10 with compute.engine=fsdp2"]
    assert tunewell.plan(*large, "lora.rank=8", on="a10:1")["estimate"]["fits"]
    assert tunewell.plan(*large, on="a10:8")["estimate"]["fits"]

    monkeypatch.setattr(machine, "usable_memory", lambda: 8 * 2**30)
    with pytest.raises(tunewell.Refused, match=r"can't fit.*lora.rank=8 lora.quantize=4bit"):
        tunewell.train(*large, "compute.device=cpu")
    assert not tunewell.list() and not tunewell.plan(*large)["estimate"]["fits"]


@pytest.mark.parametrize(
    ("written", "name", "gib", "workers"),
    [("h100:8", "H100", 79, 8), ("A100-40GB:4", "A100", 40, 4), ("nvidia-rtx-a6000:1", "RTX-A6000", 48, 1),
     ("tpu-v5e:8", "TPU v5e", 16, 1), ("MI300-192G:2", "MI300", 192, 2)],
)  # fmt: skip
def test_hardware_is_named_as_people_and_slurm_write_it(written, name, gib, workers):
    hardware, count = devices.named(written)
    assert (hardware.name, hardware.capacity / 2**30, count) == (name, gib, workers)
    with pytest.raises(tunewell.Refused, match="Did you mean H100"):
        devices.named("H10O:8")


@pytest.mark.parametrize(
    ("kind", "task", "lora"),
    [("bert", "classify", False), ("llama", "sft", True), ("gemma", "sft", False)],
)
def test_calculated_activations_are_near_those_that_torch_keeps(model, kind, task, lora):
    folder = model(
        kind, config={"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6}
    )
    network, _, ready = networks.build(folder, task, lora)
    uncounted = {"gated", "fused-attention"}  # which only some runs have
    fast.use(network, set(network.fast_paths) - uncounted)
    kept, weights = {}, {p.untyped_storage().data_ptr() for p in network.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    examples = tiny.examples(ready) * 8
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = network(ready.task.loss, Batch(examples))
    real = sum(size for place, size in kept.items() if place not in weights) / sum(
        map(len, examples)
    )
    assert loss.isfinite()
    assert MemoryEstimate(ready.workload, "cpu", "fp32", "native", 1).per_token(
        False
    ) == pytest.approx(real, rel=0.35)


def test_a_job_for_a_device_that_this_machine_lacks_is_still_planned(large, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    found = tunewell.plan(*large, "compute.device=cuda")
    assert (
        found["job"]["compute"]["device"] == "cuda" and "sees no GPU" in found["estimate"]["basis"]
    )


def test_gpus_that_would_idle_are_named_with_the_batch_size_that_uses_them(large):
    (warning,) = tunewell.plan(*large, "slurm.nodes=3", on="H100:8")["warnings"]
    assert "8 examples for 24 GPUs, so 16 would idle. Set train.batch_size to 24" in warning
    assert not tunewell.plan(*large, "slurm.nodes=3", "train.batch_size=24", on="H100:8")[
        "warnings"
    ]


def test_logits_that_can_not_be_chunked_are_counted(large):
    def peak(*keys):
        return tunewell.plan(*large, *keys, on="H100")["estimate"]["peak_gib"] * 2**30

    tokens = tiny.prepared("7b", "rows.jsonl").workload.step_tokens
    more = peak("lora.targets=[q_proj,lm_head]") - peak("lora.targets=[q_proj]")
    assert more > tokens * 32000 * 12


@pytest.mark.parametrize(
    ("on", "enabled", "precision"),
    [("H100:8", False, "fp32"), ("H100:8", "auto", "bf16"), ("T4:8", True, "fp32")],
)
def test_a_deepspeed_files_bf16_stage_and_offload_count(large, on, enabled, precision):
    def plan(stage, **more):
        settings = {"bf16": {"enabled": enabled}, "zero_optimization": {"stage": stage} | more}
        Path("ds.json").write_text(json.dumps(settings))
        return tunewell.plan(*large, "compute.deepspeed=ds.json", on=on)

    plans = plan(2), plan(3), plan(3, offload_optimizer={"device": "cpu"})
    assert plans[0]["hardware"]["precision"] == precision
    first, second, third = (each["estimate"]["peak_gib"] for each in plans)
    assert first > second > third


def test_a_tpu_slice_of_several_hosts_is_refused(large, monkeypatch):
    assert tunewell.plan(*large, "lora={}", on="tpu7x:8")["hardware"]["memory_gib"] == 96
    for name in ("v5e:16", "v4:8"):
        with pytest.raises(tunewell.Refused, match="a slice of several hosts"):
            tunewell.plan(*large, on=name)
    monkeypatch.setattr(machine, "tpu", lambda: "7x")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b,c,d")
    with pytest.raises(tunewell.Refused, match="a slice of 4 hosts"):
        spmd.mesh.__wrapped__()
