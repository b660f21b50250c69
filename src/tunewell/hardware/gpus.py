"""Which NVIDIA GPUs a process has been given, and which a job's `env` would let it see."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from tunewell.console import warn
from tunewell.errors import Refused
from tunewell.hardware import machine

READ_AT_START = ("CUDA_", "CUBLAS_", "NVIDIA_", "PYTORCH_CUDA_", "PYTORCH_ALLOC_")
# Slurm, Ray and users grant GPUs with the first variable, and Kubernetes with the second.
GRANTS = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
NO_GPUS = ("", "-1", "nodevfiles", "none", "void")
NO_GRANT = (*NO_GPUS, "all")  # every CUDA image says "all"
DEVICE_FILES = Path("/dev")


def needs_new_process(env: Mapping[str, str]) -> bool:
    """Whether `env` changes a variable that CUDA reads once, and may have read already."""
    changed = [name for name, value in env.items() if os.environ.get(name) != value]
    return any(name.startswith(READ_AT_START) for name in changed)


def count_under(env: Mapping[str, str]) -> int:
    """Counts the GPUs that a new process with these variables would see."""
    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    return int(done.stdout.split()[-1]) if done.returncode == 0 else 0


def require_none_unseen() -> None:
    """Refuse if a GPU was granted to this job, and warn if the machine merely has one.

    Call this only when torch sees no GPU.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES", "all").lower() in NO_GPUS:  # hidden on purpose
        return
    sees_none = f"On {machine.node_name()}, torch {torch.__version__} sees no GPU"
    fix = "Run `tunewell doctor` there, or set compute.device=cpu."
    for name in GRANTS:
        if os.environ.get(name, "").lower() not in NO_GRANT:
            raise Refused(f"{sees_none}, though {name} grants it {os.environ[name]}. {fix}")
    if "SLURM_JOB_ID" not in os.environ and any(DEVICE_FILES.glob("nvidia[0-9]*")):
        warn(f"{sees_none}, though the machine has one, so the CPU trains. {fix}")
