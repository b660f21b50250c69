"""Every task of `sameness.TASKS` on one GPU, against the CPU."""

import json

import pytest
import torch

import tiny
import tunewell
from gpu.cards import HAS_BF16, LOW, ON_GPU, QUANTIZABLE, job, needs
from interruptions import stop_after
from workers import sameness


@pytest.mark.parametrize("task", sameness.TASKS)
@pytest.mark.parametrize("lora", [False, True])
def test_each_precision_follows_the_cpu(model, tmp_path, task, lora):
    words = job(model, tmp_path, task, lora=lora, optimizer="adamw")
    alone = tunewell.train(*words)
    start = tunewell.train(*words, "train={steps: 1, learning_rate: 0}")
    sameness.assert_same(tunewell.train(*words, ON_GPU).path, alone, start, "adamw")
    run = tunewell.train(*words, ON_GPU, "compute.precision=auto", f"compute.recompute={lora}")
    assert run.summary["compute/precision"] == LOW
    assert tiny.steps(run) == pytest.approx(tiny.steps(alone), rel=0.05, abs=0.02)


@pytest.mark.parametrize(
    ("task", "options"),
    [("sft", {"kind": "t5"}), ("embed", {"kind": "mpnet"}), ("sft", {"variant": "taught"}),
     ("classify", {"variant": "reranker"}), ("dpo", {"variant": "orpo"}), ("grpo", {"variant": "kl"}),
     ("classify", {"variant": "fitted"}),
     ("classify", {"kind": "images:resnet", "variant": "images"}),
     ("sft", {"kind": "images:qwen2_5_vl", "variant": "sees", "lora": True}),
     ("sft", {"kind": "images:gemma3", "variant": "learns-to-see"})],
)  # fmt: skip
def test_each_variant_of_a_task_follows_the_cpu(model, tmp_path, task, options):
    if options.get("kind", "").startswith("images:"):
        pytest.importorskip("PIL")
    words = *job(model, tmp_path, task, **options), "train.steps=3"
    alone, run = tunewell.train(*words), tunewell.train(*words, ON_GPU)
    assert run.summary["fast_path"] != options.get("kind", "").startswith("images:")
    for key in ("loss", "grad_norm", "eval/loss"):
        assert tiny.steps(run, key) == pytest.approx(tiny.steps(alone, key), rel=1e-4, abs=1e-6)
    low = tunewell.train(*words, ON_GPU, "compute.precision=auto")
    assert tiny.steps(low) == pytest.approx(tiny.steps(alone), rel=0.05, abs=0.1)


@pytest.mark.parametrize("task", ["classify", "embed"])
def test_a_recomputed_or_replayed_pass_drops_what_the_first_dropped(model, tmp_path, task):
    words = *job(model, tmp_path, task), ON_GPU, "compute.precision=auto", "train.steps=2"
    kept, again = (
        tunewell.train(*words, "train.dropout=0.3", f"compute.recompute={flag}")
        for flag in (False, True)
    )
    assert tiny.steps(again, "grad_norm") == pytest.approx(tiny.steps(kept, "grad_norm"), rel=1e-2)
    assert tiny.steps(kept) != pytest.approx(tiny.steps(tunewell.train(*words)), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "rows", "keys"),
    [
        ("bert", tiny.labelled, ["train.class_weights=balanced"]),
        ("modernbert", tiny.labelled, []),
        ("deberta", tiny.labelled, []),
        ("gemma2", tiny.exchanges, []),
        ("llama", tiny.exchanges, ["lora.rank=4", "data.added_tokens=[<new>]", "compute.recompute=true"]),
        ("llama", tiny.preferences, []),
        pytest.param("llama", tiny.exchanges, ["lora.quantize=4bit"], marks=needs("bitsandbytes")),
    ],
)  # fmt: skip
def test_no_step_waits_for_the_gpu(model, kind, rows, keys):
    # A step's metrics come when the next step is queued. So steps 3 and 4 run under "error".
    modes = {1: "error", 3: "default"}

    def set_mode(line):
        if line["step"] in modes:
            torch.cuda.set_sync_debug_mode(modes.pop(line["step"]))

    precision = "bf16" if HAS_BF16 else "fp32"  # fp16 waits, to see whether a step overflowed
    folder = model(kind, config=QUANTIZABLE if kind == "llama" else {})
    keys = ON_GPU, f"compute.precision={precision}", "save.every=100", *keys
    settings = {"steps": 4, "batch_size": 4, "callbacks": [set_mode]}
    try:
        run = tiny.train(folder, rows(12), *keys, train=settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.state == "succeeded" and not modes


def test_the_check_for_waiting_sees_a_wait():
    value = torch.ones(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for waits in (value.sum().item, value.cpu, value.nonzero, torch.ones(3).cuda):
            with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
                waits()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_run_moves_from_the_gpu_to_the_cpu_and_back(model, tmp_path):
    words = job(model, tmp_path, "sft", optimizer="adamw")
    unbroken = tunewell.train(*words)
    stops = [stop_after(1), stop_after(4)]  # on the GPU, step 2 has begun by then
    with pytest.raises(tunewell.Interrupted):
        tunewell.train(*words, ON_GPU, "name=moved", train={"callbacks": stops})
    with pytest.raises(tunewell.Interrupted):
        tunewell.resume(tmp_path / "moved", "compute.device=cpu")
    moved = tunewell.resume(tmp_path / "moved")
    assert tiny.steps(moved) == pytest.approx(tiny.steps(unbroken), rel=1e-4)


def test_samples_are_answered_during_training_as_eval_answers_them(model, tmp_path):
    run = tunewell.train(
        *job(model, tmp_path, "sft", lora=True, kind="llama"), ON_GPU, "eval.samples=3"
    )
    during = json.loads((run.path / "evaluation.json").read_text())["samples"]
    assert during == tunewell.eval(run, tmp_path / "sft-7.jsonl", ON_GPU, details=True)["samples"]


@pytest.mark.parametrize("optimizer", ["sgd", "adafactor"])
def test_the_other_optimizers_follow_the_cpu(model, tmp_path, optimizer):
    words = job(model, tmp_path, "sft", optimizer=optimizer, kind="llama")
    on_gpu, on_cpu = tunewell.train(*words, ON_GPU), tunewell.train(*words)
    assert tiny.steps(on_gpu) == pytest.approx(tiny.steps(on_cpu), rel=1e-4)


def test_plan_measures_on_the_gpu(model, tmp_path):
    found = tunewell.plan(*job(model, tmp_path, "sft"), ON_GPU)
    assert found["hardware"]["device"] == "cuda" and found["estimate"]["measured"], found
