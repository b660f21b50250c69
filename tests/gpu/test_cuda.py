"""On an NVIDIA GPU, against the CPU's results."""

import pytest
import torch

import tiny
import tunewell
from tunewell import loop
from tunewell.models.fast import flash
from workers import sameness

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
ON_GPU = "compute={device: cuda, workers: 1}"
DROPPING = (*tiny.ENCODERS, *tiny.UNPACKABLE, "gpt2", "t5")


def job(model, folder, task, **options):
    """A GPU draws its own dropout masks."""
    return [*sameness.job(model, folder, task, **options), *["train.dropout=0"] * (task != "dpo")]


@pytest.mark.parametrize("task", sameness.TASKS)
@pytest.mark.parametrize("lora", [False, True])
def test_each_precision_follows_the_cpu(model, tmp_path, task, lora):
    words = job(model, tmp_path, task, lora=lora, optimizer="adamw")
    alone, start = (
        tunewell.train(*words),
        tunewell.train(*words, "train={steps: 1, learning_rate: 0}"),
    )
    sameness.assert_same(tunewell.train(*words, ON_GPU).path, alone, start, "adamw")
    for precision in ("fp16", *["bf16"] * (torch.cuda.get_device_capability()[0] >= 8)):
        run = tunewell.train(
            *words, ON_GPU, f"compute.precision={precision}", "compute.recompute=true"
        )
        assert tiny.steps(run) == pytest.approx(tiny.steps(alone), rel=0.05, abs=0.02)
    assert all(flash._verdicts.values())
    assert bool(flash._verdicts) == (torch.cuda.get_device_capability()[0] >= 8)


KINDS = [(kind, "classify") for kind in (*tiny.ENCODERS, *tiny.UNPACKABLE, "llama")]
KINDS += [(kind, "sft") for kind in (*tiny.DECODERS, "mixtral", "t5")]


@pytest.mark.parametrize(("kind", "task"), KINDS)
def test_each_architectures_gradient_is_the_cpus(model, kind, task):
    rows = (tiny.labelled if task == "classify" else tiny.exchanges)(12)
    keys = model(kind, config=sameness.CALM), rows, *["train.dropout=0"] * (kind in DROPPING)
    expected = tiny.gradient(*keys)[1]
    for precision, limit in (("fp32", 1e-4), ("auto", 0.05)):
        run, got = tiny.gradient(*keys, ON_GPU, f"compute.precision={precision}")
        assert run.summary["fast_path"] == (kind not in (*tiny.UNPACKABLE, "t5"))
        assert tiny.relative_error(got, expected) < limit, precision


@pytest.mark.parametrize("task", ["classify", "sft", "embed"])
@pytest.mark.parametrize("engine", ["fsdp2", "zero2", "zero3"])
def test_each_sharded_engine_follows_the_cpu(model, tmp_path, task, engine):
    words = job(model, tmp_path, task, lora=task == "sft", optimizer="adamw")
    alone, start = (
        tunewell.train(*words),
        tunewell.train(*words, "train={steps: 1, learning_rate: 0}"),
    )
    sharded = *words, ON_GPU, *sameness.ENGINES[engine]
    sameness.assert_same(tunewell.train(*sharded).path, alone, start, "adamw")
    run = tunewell.train(*sharded, "compute.precision=auto")
    assert tiny.steps(run) == pytest.approx(tiny.steps(alone), rel=0.05, abs=0.02)


@pytest.mark.parametrize("task", ["classify", "sft"])
def test_no_step_waits_for_the_gpu(model, tmp_path, monkeypatch, task):
    step = loop.Loop._step

    def strictly(self, number):
        torch.cuda.set_sync_debug_mode("error" if number > 1 else "default")
        try:
            return step(self, number)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(loop.Loop, "_step", strictly)
    assert (
        tunewell.train(*job(model, tmp_path, task, optimizer="adamw"), ON_GPU).state == "succeeded"
    )


def test_a_real_shortage_shrinks_the_pass(model):
    wide = model("llama", config={"hidden_size": 512, "intermediate_size": 8192})
    keys = (ON_GPU, "train={steps: 2, batch_size: 1000}", "compute.micro_batch_tokens=32768")
    roomy = tiny.train(wide, tiny.exchanges(1000), *keys)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
    try:
        run = tiny.train(wide, tiny.exchanges(1000), *keys)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert run.summary["compute/micro_batch_tokens"] < 32768
    assert tiny.steps(run) == pytest.approx(tiny.steps(roomy), rel=1e-4)


def test_qlora_follows_the_cpu(model):
    folder = model("llama", config={"hidden_size": 64, "intermediate_size": 128})
    keys = (folder, tiny.exchanges(8), "lora.quantize=4bit", "train.steps=4")
    assert tiny.steps(tiny.train(*keys, ON_GPU)) == pytest.approx(
        tiny.steps(tiny.train(*keys)), rel=0.02
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("engine", ["native", "fsdp2"])
def test_two_gpus_equal_the_cpu(model, tmp_path, engine):
    words = job(model, tmp_path, "sft")
    run = tunewell.train(*words, f"compute={{device: cuda, workers: 2, engine: {engine}}}")
    start = tunewell.train(*words, "train={steps: 1, learning_rate: 0}")
    sameness.assert_same(run.path, tunewell.train(*words), start, "sgd")
