import gzip
import json
import resource
import traceback
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import tiny
import tunewell
from tunewell.cli.commands import app
from tunewell.diagnosis import logs
from tunewell.diagnosis.signatures import SIGNATURES
from tunewell.hardware import machine

HEALTHY = """\
[W] Warning: Unable to resolve hostname to a (local) address. Using the loopback address as fallback.
node3:88:88 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/RoCE ; OOB ib0:10.1.0.3<0>
WARNING: flash attention is off: No module named 'flash_attn'
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
[WARNING] evoformer_attn compatibility check failed (CUDA_HOME does not exist, unable to compile CUDA op(s)), treating the op as not compatible
The butler killed the gardener, says example 12
 10%|#         | 1/10 [00:01<00:09]\r 20%|##        | 2/10 [00:02<00:08]
"""
NOISE = """\
[rank0]:[E] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)
torch.distributed.DistBackendError: NCCL error, ncclSystemError: System call failed
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
"""
# What can't be caused here is written out, in the words of the programs concerned.
LINES = {
    "memlock": "n3:1:9 [2] misc/ibvwrap.cc:262 NCCL WARN Call to ibv_create_cq failed",
    "roce-gid": "NCCL WARN NET/IB : Got completion from peer 10.0.0.2<4> with error 12, opcode 0",
    "nccl-socket-interface": "NCCL WARN Bootstrap : no socket interface found",
    "gloo-loopback": "RuntimeError: Gloo connectFullMesh failed with\n  Connection refused, remote=[127.0.1.1]:8",
    "port-in-use": "The server socket has failed to listen on any local network address. name: EADDRINUSE",
    "duplicate-gpu": "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000",
    "invalid-gpu-index": "RuntimeError: CUDA error: invalid device ordinal",
    "shm-too-small": "unable to write to file </torch_1_2>: No space left on device (28)",
    "cuda-out-of-memory": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB",
    "host-out-of-memory": "exitcode  : -9\nslurmstepd: error: Detected 1 oom_kill event in StepId=7.0",
    "time-limit": "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***",
    "preempted": "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***",
    "node-failure": "IBV_WC_RETRY_EXC_ERR\n*** JOB 7 ON n1 CANCELLED AT 2026 DUE TO NODE FAILURE, SEE LOG ***",
    "invalid-gres": "sbatch: error: Invalid generic resource (gres) specification",
    "invalid-partition": "sbatch: error: invalid partition specified: gpu",
    "invalid-account": "sbatch: error: Batch job submission failed: Invalid qos specification",
    "gated-model": "GatedRepoError: 401 Client Error\nOSError: We couldn't connect to the Hub",
    "hub-unreachable": "huggingface_hub.errors.LocalEntryNotFoundError: Cannot find the requested files",
    "disk-full": "RuntimeError: PytorchStreamWriter failed writing file data/3\nOSError: [Errno 122] Disk quota exceeded",
    "checkpoint-write-failed": "RuntimeError: [enforce fail at inline_container.cc:595] . unexpected pos 64 vs 0",
    "checkpoint-corrupt": "FileNotFoundError: No such file or directory: 'checkpoint-9/trainer_state.json'",
    "no-kernel-image": "CUDA error: no kernel image is available for execution on the device",
    "driver-too-old": "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old",
    "conda-not-initialised": "CondaError: Run 'conda init' before 'conda activate'\nModuleNotFoundError: No module named 'torch'",
    "module-command-missing": "job.sh: line 9: module: command not found",
    "missing-python-package": "/usr/bin/python: No module named torch",
    "tpu-busy": "TPU initialization failed: open(/dev/vfio/0): Device or resource busy",
    "ray-infeasible-resources": "Error: No available node types can fulfill resource request {'GPU': 9.0}",
    "ray-storage-not-shared": "RuntimeError: Unable to set up cluster storage with the following settings",
    "ray-out-of-memory": "Task was killed due to the node running low on memory.",
    "label-out-of-range": "device-side assert triggered\nLoss.cu:250: Assertion `t >= 0 && t < n_classes` failed.",
    "token-out-of-range": "Indexing.cu:1146: Assertion `srcIndex < srcSelectDimSize` failed.",
    "reentrant-checkpointing": "RuntimeError: Expected to mark a variable ready only once.",
    "fp16-trainable-weights": "ValueError: Attempting to unscale FP16 gradients.",
    "cuda-home-missing": "MissingCUDAException: CUDA_HOME does not exist, unable to compile CUDA op(s)",
    "terminal-closed": "SignalException: Process 77 got signal: 1",
    "kubernetes-oom-killed": "    Reason:       OOMKilled",
    "kubernetes-unschedulable": "Warning FailedScheduling 0/3 nodes are available. preemption: not helpful",
    "device-side-assert": "RuntimeError: CUDA error: device-side assert triggered",
    "killed": "job.sh: line 4:  9021 Killed                  python train.py",
    "collective-timeout": "SignalException: Process 77 got signal: 15",  # which leaves the noise
    "rendezvous-timeout": "DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined.",
}


def causes(text):
    Path("job.log").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tunewell.doctor("job.log")["causes"]


def ids(text):
    return [cause["id"] for cause in causes(text)]


@pytest.mark.parametrize("name", dict.fromkeys(signature.id for signature in SIGNATURES))
def test_each_failure_is_named_alone_among_the_louder_ones(name):
    if name == "rendezvous-timeout":
        assert ids(LINES[name]) == [name]
        assert ids(HEALTHY + LINES[name]) == ["gloo-loopback"]
    else:
        assert ids(f"{HEALTHY}{NOISE}{LINES[name]}\n{NOISE}") == [name]


def test_a_healthy_log_shows_nothing_nor_does_one_that_went_on_to_finish():
    assert ids(HEALTHY) == ids("") == ids(HEALTHY + "ValueError: something new") == []
    recovered = f"{LINES['cuda-out-of-memory']}\n{{'train_runtime': 9.1}}\n"
    assert ids(recovered) == []
    assert ids(f"{recovered}{LINES['time-limit']}") == ["time-limit"]


@given(st.integers(0, 40), st.integers(120, 400), st.booleans())
def test_the_earliest_cause_comes_with_its_line_and_rank_whatever_the_blocks(before, block, packed):
    text = b"step \xff\xfe ok\n" * before + b" 5%|#\r[rank11]: CUDA OUT OF MEMORY hf_" + b"a" * 34
    text += b"\n" + LINES["time-limit"].encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "BLOCK", block)
        first, second = causes(gzip.compress(text) if packed else text)
    assert (first["id"], first["line"], first["rank"]) == ("cuda-out-of-memory", before + 1, 11)
    assert first["text"] == "[rank11]: CUDA OUT OF MEMORY hf_..."
    assert (second["id"], second["line"]) == ("time-limit", before + 2)


def cut_short():
    save_file({"a": torch.ones(9)}, "a.safetensors")
    Path("a.safetensors").write_bytes(Path("a.safetensors").read_bytes()[:20])
    load_file("a.safetensors")


def unscale_fp16():
    weight = torch.ones(1, dtype=torch.float16, requires_grad=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(torch.optim.SGD([weight]))


def offline_model():
    import huggingface_hub

    huggingface_hub.hf_hub_download("nobody/nothing", "config.json", local_files_only=True)


REAL = {
    "label-out-of-range": lambda: torch.nn.functional.cross_entropy(
        torch.ones(1, 2), torch.tensor([5])
    ),
    "token-out-of-range": lambda: torch.nn.Embedding(2, 2)(torch.tensor([5])),
    "missing-python-package": lambda: __import__("no_such_package"),
    "checkpoint-write-failed": lambda: save_file({"a": torch.ones(9)}, "no/such/folder"),
    "checkpoint-corrupt": cut_short,
    "fp16-trainable-weights": unscale_fp16,
    "hub-unreachable": offline_model,
}


@pytest.mark.parametrize("name", REAL)
def test_failures_that_really_happen_are_named(name):
    with pytest.raises(Exception) as error:
        REAL[name]()
    assert ids("".join(traceback.format_exception(error.value))) == [name]


FAULTS = """
import torch

def in_next_forward(fault):
    def strike(*_):
        hook.remove()
        fault()
    hook = torch.nn.modules.module.register_module_forward_hook(strike)

def bad_token(line):
    in_next_forward(lambda: torch.nn.Embedding(2, 2)(torch.tensor([5])))

def divide(line):
    in_next_forward(lambda: 1 / 0)
"""


def test_a_failed_run_prints_its_diagnosis_which_a_later_attempt_does_not_inherit(model):
    Path("faults.py").write_text(FAULTS)
    words = [
        "train",
        f"model={model('bert')}",
        f"data.train={tiny.write('a.jsonl', tiny.labelled(9))}",
        "train={steps: 4, callbacks: [faults.py:bad_token]}",
    ]
    result = CliRunner().invoke(app, [*words, "name=run"])
    assert result.exit_code == 1 and "Root cause (token-out-of-range)" in result.stderr
    found = json.loads(CliRunner().invoke(app, ["doctor", "run", "--json"]).stdout)
    assert [cause["id"] for cause in found["causes"]] == ["token-out-of-range"]
    result = CliRunner().invoke(app, ["resume", "run", "train.callbacks=faults.py:divide"])
    assert result.exit_code == 1
    printed = CliRunner().invoke(app, ["doctor", "run"]).stdout
    assert "no known failure" in printed and "ZeroDivisionError" in printed


def test_the_machines_checks_find_an_old_driver_and_a_low_limit_on_locked_memory(
    monkeypatch, tmp_path
):
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '| CUDA Version: 11.8 |'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(machine, "INFINIBAND", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**16, 2**16))
    checks = {check["name"]: check for check in tunewell.doctor()["checks"]}
    assert "Install a build for CUDA 11" in checks["torch"]["fix"]
    assert (checks["locked memory"]["found"], checks["locked memory"]["ok"]) == ("64 KiB", False)
    assert {"cores", "memory", "disk here", "Hub", "extras"} <= set(checks)
    assert "FIX  torch" in CliRunner().invoke(app, ["doctor"]).stdout
