"""Every engine on two GPUs, or on the one that there is, against one process on the CPU."""

import functools
import json
import os
from importlib.util import find_spec

import pytest
import torch

import tiny
import tunewell
from gpu.cards import HAS_BF16, LOW, job
from tunewell.hardware import devices, machine
from tunewell.job.schema import Compute
from tunewell.workflows.status import Run
from workers import sameness

WORKERS = min(2, torch.cuda.device_count())
ENGINES = [name for name in sameness.ENGINES if "zero" not in name or find_spec("deepspeed")]
# Each engine meets each task. LoRA alternates, so that both kinds meet each too.
CASES = [
    (engine, task, bool((e + t) % 2))
    for e, engine in enumerate(ENGINES)
    for t, task in enumerate(sameness.TASKS)
]
if os.environ.get("FEW_CASES"):  # each engine meets sft, and each other task meets one engine
    CASES = [
        (engine, task, lora)
        for engine, task, lora in CASES
        if task == "sft" or ENGINES.index(engine) == list(sameness.TASKS).index(task) % len(ENGINES)
    ]
LOW_CASES = [
    (engine, lora) for engine in ENGINES for lora in (False, True) if HAS_BF16 or "zero" not in engine
]  # fmt: skip
ADDED = "data.added_tokens=[' the', <new>]"  # the first occurs in the rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def words(model, folder):
    def of(task, lora, kind=None):
        added = [ADDED] if lora and task == "sft" else []
        return [*job(model, folder, task, lora=lora, optimizer="adamw", kind=kind), *added]

    return of


@pytest.fixture(scope="module")
def alone(words):
    """A job's run on the CPU, and one that shows its initial weights."""

    @functools.cache
    def runs(*case):
        still = "train={steps: 1, learning_rate: 0}"
        return tunewell.train(*words(*case)), tunewell.train(*words(*case), still)

    return runs


@pytest.fixture(scope="module")
def trained(words, folder):
    """The workers are launched once, for all jobs."""
    entries = []
    for engine, task, lora in CASES:
        keys = [*words(task, lora), "compute.device=cuda", *sameness.ENGINES[engine]]
        if task == "sft":  # it is stopped, and goes on under the next engine
            following = sameness.ENGINES[ENGINES[(ENGINES.index(engine) + 1) % len(ENGINES)]]
            entries.append(["train", [*keys, f"name={engine}-{task}"], 2])
            entries.append(["resume", [f"{folder}/{engine}-{task}", *following], None])
        else:
            entries.append(["train", [*keys, f"name={engine}-{task}"], None])
    for engine, lora in LOW_CASES:
        keys = [
            *words("sft", lora, "llama"),
            "compute={device: cuda, precision: auto}",
            "compute.micro_batch_tokens=16",
        ]
        entries.append(
            ["train", [*keys, *sameness.ENGINES[engine], f"name=low-{engine}-{lora}"], None]
        )
    sameness.torchrun(WORKERS, entries, folder)
    return folder


@pytest.mark.parametrize(("engine", "task", "lora"), CASES)
def test_each_engine_equals_the_cpu_in_fp32(trained, alone, engine, task, lora):
    path = trained / f"{engine}-{task}"
    sameness.assert_same(path, *alone(task, lora), "adamw")
    assert (Run(path).summary["compute/device"], Run(path).summary["compute/workers"]) == (
        "cuda",
        WORKERS,
    )


@pytest.mark.parametrize(("engine", "lora"), LOW_CASES)
def test_each_engine_computes_in_the_low_precision_and_learns_in_fp32(trained, alone, engine, lora):
    run, (exact, start) = Run(trained / f"low-{engine}-{lora}"), alone("sft", lora, "llama")
    assert run.summary["compute/precision"] == LOW
    assert tiny.steps(run) == pytest.approx(tiny.steps(exact), rel=0.01)
    assert tiny.steps(run, "grad_norm") == pytest.approx(tiny.steps(exact, "grad_norm"), rel=0.03)
    before = sameness.last_weights(start)
    got, expected = (
        {k: v - before[k] for k, v in sameness.last_weights(r).items()} for r in (run, exact)
    )
    assert tiny.relative_error(got, expected) < 0.2

    seen = json.loads((run.path / "seen-0.json").read_text())
    if engine != "native":  # whose trained weights are cast by autocast
        assert seen["matrix_types"] == [str(torch.bfloat16 if HAS_BF16 else torch.float16)]
    elif WORKERS > 1:
        assert seen["gradient_storages"] == 1  # DDP's bucket, and nothing beside it


def test_the_jobs_env_decides_which_gpus_it_sees(model, tmp_path):
    """Though this process started CUDA long ago."""
    torch.ones(1, device="cuda")
    words = *job(model, tmp_path, "classify"), "compute.device=auto"
    assert tunewell.train(*words, "env.CUDA_VISIBLE_DEVICES=''").summary["compute/device"] == "cpu"


@pytest.mark.skipif(WORKERS < 2, reason="needs two GPUs")
def test_each_visible_gpu_gets_a_worker_and_one_that_would_idle_is_named(model, tmp_path):
    visible = ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1::-1])
    keys = "compute.device=auto", "train.batch_size=1", f"env.CUDA_VISIBLE_DEVICES='{visible}'"
    run = tunewell.train(*job(model, tmp_path, "classify"), *keys)
    assert (run.summary["compute/device"], run.summary["compute/workers"]) == ("cuda", 2)
    assert "for 2 GPUs, so 1 would idle" in " ".join(tunewell.logs(run))


def test_only_workers_on_the_cpu_are_pinned_to_cores(monkeypatch):
    pinned = []
    monkeypatch.setattr(machine, "pin", lambda *worker: pinned.append(worker))
    for worker, device in enumerate(("auto", "cuda", "cpu")):
        devices.pin(Compute(device=device), worker, 8)
    assert pinned == [(2, 8)]
