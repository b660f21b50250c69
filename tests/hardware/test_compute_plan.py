import os
import resource
from contextlib import nullcontext
from unittest.mock import Mock

import psutil
import pytest
import torch

import tiny
import tunewell
from tunewell.hardware import compute_plan, devices, gpus, machine
from tunewell.hardware.cpu import matmul
from tunewell.hardware.memory import Size, Workload
from tunewell.job.schema import Compute

SIZE = Size(weights=10**8, layer_weights=10**8, hidden=768, layers=12, widths=12 * 18 * 768)


def chosen(longest, workers=1, on_this_node=1, **keys):
    compute = Compute(device="cpu", **keys)
    hardware = devices.here(compute, on_this_node)
    return compute_plan.choose(
        compute, Workload(SIZE, longest, SIZE.weights), hardware, None, workers
    )


@pytest.fixture
def bf16_speedup(monkeypatch):
    return lambda factor: monkeypatch.setattr(
        matmul, "measured", lambda: matmul.Measurement(matmul.Backends(), factor)
    )


@pytest.mark.parametrize(("factor", "precision"), [(0.1, "fp32"), (1.2, "fp32"), (4.0, "bf16")])
def test_the_measurement_chooses_the_precision_whatever_the_model_is_stored_in(
    model, bf16_speedup, factor, precision
):
    bf16_speedup(factor)
    folder = model("llama", dtype=torch.bfloat16)
    run = tiny.train(
        folder, tiny.exchanges(4), "compute.precision=auto", "train.steps=2", "lora={}"
    )
    assert run.summary["compute/precision"] == precision
    assert {weight.dtype for weight in tiny.weights(run).values()} == {torch.float32}
    assert len(tunewell.predict(run, tiny.exchanges(2), max_new_tokens=2)) == 2


def test_bf16_on_a_cpu_that_is_slow_at_it_warns(bf16_speedup, capsys):
    bf16_speedup(0.1)
    assert chosen(10, precision="bf16").precision == "bf16"
    assert "bf16 runs at 10% of fp32's speed" in capsys.readouterr().err


def test_a_machine_is_measured_once(monkeypatch):
    first = matmul.measured()
    monkeypatch.setattr(matmul, "_measure", None)
    assert matmul.measured() == first


@pytest.mark.parametrize(("preemptions", "measurements"), [(0, 1), (10**6, 2)])
def test_only_a_busy_machine_is_measured_again(monkeypatch, tmp_path, preemptions, measurements):
    measure = Mock(return_value=matmul.Measurement(matmul.Backends(), 1.0))
    monkeypatch.setattr(matmul, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(matmul, "_measure", measure)
    monkeypatch.setattr(matmul, "_preemptions", lambda: measure.call_count * preemptions)
    monkeypatch.setattr(matmul, "SECONDS_KEPT_IF_BUSY", 0)
    assert matmul.measured() == matmul.measured()
    assert measure.call_count == measurements


@pytest.mark.parametrize(
    ("gib", "tokens", "recompute"), [(16, 1024, False), (3.1, 512, False), (2.5, 1024, True)]
)
def test_short_of_memory_micro_batches_shrink_before_gradient_checkpointing(
    monkeypatch, bf16_speedup, gib, tokens, recompute
):
    bf16_speedup(0.1)
    monkeypatch.setattr(machine, "usable_memory", lambda: int(gib * 2**30))
    found = chosen(512)
    assert (found.micro_batch_tokens, found.recompute) == (tokens, recompute)


@pytest.mark.parametrize(
    ("files", "env", "gib"),
    [({"a/memory.max": 3}, {}, 3), ({"memory/a/memory.limit_in_bytes": 2, "memory/a/b/memory.limit_in_bytes": 9}, {}, 2),
     ({}, {"SLURM_MEM_PER_NODE": "1024"}, 1), ({}, {"SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "4"}, 2)],
)  # fmt: skip
def test_memory_is_what_cgroups_of_either_version_and_slurm_allow(
    monkeypatch, tmp_path, files, env, gib
):
    (tmp_path / "own").write_text("4:memory:/a/b\n0::/a/b\n")
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    for name, size in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(size * 2**30))
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert machine.usable_memory() == gib * 2**30


def test_a_limit_on_addresses_leaves_what_is_not_yet_mapped(monkeypatch):
    usage = psutil.Process().memory_info()
    limits = {resource.RLIMIT_AS: usage.vms + 2**27}
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY), 0)
    )
    assert 2**27 < machine.worker_memory() <= 2**27 + usage.rss


@pytest.mark.parametrize(("pci_id", "kind"), [("0x0063", "v5e"), ("0x0076", "7x")])
def test_a_tpu_is_found_without_starting_xla(monkeypatch, tmp_path, pci_id, kind):
    (chip := tmp_path / "0000:00:04.0").mkdir()
    (chip / "vendor").write_text("0x1ae0\n")
    (chip / "device").write_text(f"{pci_id}\n")
    monkeypatch.setattr(machine, "PCI", tmp_path)
    monkeypatch.setattr(devices, "find_spec", lambda name: name == "torch_xla")
    assert machine.tpu() == kind and devices.device_of(Compute()) == "xla"
    assert compute_plan.count_workers(Compute(), Workload(SIZE, 8, 1), 32, 10**12) == 1


@pytest.mark.parametrize(
    ("files", "cores"),
    [({}, 16), ({"cpu.max": "max 100000"}, 16), ({"cpu.max": "250000 100000"}, 3),
     ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
     ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16)],
)  # fmt: skip
def test_every_core_within_the_affinity_and_the_quota_is_used(monkeypatch, tmp_path, files, cores):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("cores", "sockets", "gib", "tokens", "workers"),
    [(8, 1, 64, 10**9, 1), (64, 1, 64, 10**9, 4), (16, 2, 64, 10**9, 2), (64, 2, 64, 10**3, 1),
     (64, 2, 2, 10**9, 1)],
)  # fmt: skip
def test_a_long_run_on_many_cores_gets_several_workers(
    monkeypatch, cores, sockets, gib, tokens, workers
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in (
        ("usable_cores", cores),
        ("sockets", sockets),
        ("usable_memory", gib * 2**30),
    ):
        monkeypatch.setattr(machine, name, lambda value=value: value)
    assert (
        compute_plan.count_workers(
            Compute(device="cpu"), Workload(SIZE, 8, SIZE.weights), 32, tokens
        )
        == workers
    )


@pytest.mark.parametrize(("gib", "engine"), [(2, "fsdp2"), (64, "native")])
def test_only_a_model_that_needs_it_is_sharded(monkeypatch, gib, engine):
    monkeypatch.setattr(machine, "usable_memory", lambda: gib * 2**30)
    assert chosen(8, 4, 2).engine == engine


@pytest.mark.parametrize(
    ("variables", "refused"),
    [({"CUDA_VISIBLE_DEVICES": "0"}, True), ({"NVIDIA_VISIBLE_DEVICES": "GPU-5a1c"}, True),
     ({"NVIDIA_VISIBLE_DEVICES": "all"}, False), ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, False),
     ({"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "GPU-5a1c"}, False)],
)  # fmt: skip
def test_a_granted_gpu_that_torch_can_not_see_refuses_the_job(
    model, monkeypatch, variables, refused
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    job = model("bert"), tiny.labelled(6), "train.steps=1"
    refusal = pytest.raises(tunewell.Refused, match=r"sees no GPU, though .* grants it")
    with refusal if refused else nullcontext():
        tiny.train(*job, "compute.device=auto")
    assert len(tunewell.list()) == (not refused)
    assert tiny.train(*job, "compute.device=cpu").state == "succeeded"


def test_a_gpu_that_is_only_there_is_warned_of(monkeypatch, tmp_path, capsys):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
    for name in gpus.GRANTS:
        monkeypatch.delenv(name, raising=False)
    gpus.require_none_unseen()
    assert "though the machine has one" in capsys.readouterr().err


def test_the_jobs_env_holds_before_the_hardware_is_chosen(model):
    job = model("bert"), tiny.labelled(6), "train.steps=1", "env.OMP_NUM_THREADS=3"
    threads = torch.get_num_threads()
    assert tiny.train(*job).summary["compute/threads"] == 3
    assert os.environ.get("OMP_NUM_THREADS") != "3"
    torch.set_num_threads(threads)
