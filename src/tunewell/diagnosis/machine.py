"""Checks whether this machine is ready to train. Each check says what it found and what helps."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from tunewell.data.sources import hub
from tunewell.errors import EXTRAS, first_line, install_command, plural
from tunewell.files import cache_folder
from tunewell.hardware import machine
from tunewell.hardware.memory import GIB
from tunewell.job.trackers import TRACKERS

PURPOSES = {
    "datasets": "Hub data sets",
    "deepspeed": "the deepspeed engine",
    "ray": "a local Ray cluster",
    "kubernetes": "clusters on Kubernetes",
    **{spec.extra: spec.title for spec in TRACKERS.values() if spec.extra},
    "cuda": "fused kernels on a GPU",
    "qlora": "lora.quantize",
    "xla": "TPUs",
    "sweep": "sweeps",
    "onnx": "export to ONNX",
    "gguf": "export to GGUF",
    "serve": "serving",
}
LIBRARIES = {"cuda": "liger_kernel", "qlora": "bitsandbytes", "xla": "torch_xla"}
LIBRARIES |= {"sweep": "optuna", "onnx": "onnxscript", "serve": "fastapi"}
Check = dict[str, Any]


def checks() -> list[Check]:
    """Runs every check. Each gives `name`, `ok`, what it `found`, and a `fix` unless it is ok."""
    return [
        _torch(),
        _cores(),
        _memory(),
        *_shared_memory(),
        _locked_memory(),
        *_disks(),
        _hub(),
        _extras(),
    ]


def _check(name: str, finding: str, fix: str | None = None) -> Check:
    return {"name": name, "ok": fix is None, "found": finding, "fix": fix}


def _torch() -> Check:
    """Check that torch's build suits the NVIDIA driver, if there is one, and sees a GPU."""
    import torch

    build = torch.version.cuda
    target = f"CUDA {build}" if build else "the CPU"
    finding = f"{torch.__version__}, built for {target}"
    tool = shutil.which("nvidia-smi")
    if tool is None:
        return _check("torch", f"{finding}; no NVIDIA driver")
    driver = re.search(r"CUDA (?:UMD )?Version: *(?P<major>\d+)\.\d+", _output_of(tool))
    if driver is None:
        fix = "nvidia-smi reaches no driver. Reload it, or reboot."
        return _check("torch", f"{finding}; no NVIDIA driver", fix)

    finding += f"; the driver has {driver[0]}"
    if build is None:
        return _check("torch", finding, "Install a CUDA build of torch, or the GPU stays idle.")
    if int(build.partition(".")[0]) > int(driver["major"]):
        fix = f"Install a build for CUDA {driver['major']}, or update the driver."
        return _check("torch", finding, fix)
    gpus = torch.cuda.device_count()
    if gpus == 0:
        return _check("torch", f"{finding}; 0 GPUs", "Check CUDA_VISIBLE_DEVICES.")
    return _check("torch", f"{finding}; {plural(gpus, 'GPU')}")


def _output_of(tool: str) -> str:
    try:
        return subprocess.run([tool], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _cores() -> Check:
    usable = machine.usable_cores()
    total = psutil.cpu_count() or 1
    finding = f"{usable} of {total}"
    if usable >= total:
        return _check("cores", finding)
    if "OMP_NUM_THREADS" in os.environ:
        fix = "Unset OMP_NUM_THREADS to use the others."
        return _check("cores", f"{finding}, by OMP_NUM_THREADS", fix)
    return _check("cores", f"{finding}, by affinity or cgroup")


def _memory() -> Check:
    usable = machine.usable_memory()
    free = machine.free_memory()
    fix = None if free > 2 * GIB else "Under 2 GiB fits only the smallest models. Free some."
    return _check("memory", f"{free / GIB:.1f} GiB free of the {usable / GIB:.1f} allowed", fix)


def _shared_memory() -> Iterator[Check]:
    if Path("/dev/shm").is_dir():
        free = shutil.disk_usage("/dev/shm").free
        fix = None if free >= GIB else "Several GPUs need more: in Docker, pass --shm-size=8g."
        yield _check("shared memory", f"{free / GIB:.2f} GiB free", fix)


def _locked_memory() -> Check:
    limit, too_low = machine.lockable_memory()
    fix = "InfiniBand needs `ulimit -l unlimited`; if that is refused, ask an administrator."
    return _check("locked memory", limit, fix if too_low else None)


def _disks() -> list[Check]:
    from huggingface_hub import constants

    return [
        _disk("disk here", Path.cwd(), "output"),
        _disk("disk for tokens", cache_folder(), "TUNEWELL_CACHE"),
        _disk("disk for models", Path(constants.HF_HUB_CACHE), "HF_HOME"),
    ]


def _disk(name: str, path: Path, setting: str) -> Check:
    """Check that a folder's disk is writable and has room. The folder need not exist yet.

    `setting` is the key or variable with which the user can move the folder.
    """
    existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    finding = f"{free / GIB:.1f} GiB free in {path}"
    fix = f"Make room, or set {setting}."
    if not os.access(existing, os.W_OK):
        return _check(name, f"{finding}, read-only", fix)
    return _check(name, finding, None if free > 5 * GIB else fix)


def _hub() -> Check:
    """Check that the Hugging Face Hub can be reached, and report whether there is a token."""
    import huggingface_hub

    token = "with a token" if huggingface_hub.get_token() else "no token, so no gated models"
    if huggingface_hub.is_offline_mode():
        return _check("Hub", "offline by HF_HUB_OFFLINE, so cached models only")
    try:
        if not hub.answers():
            raise ConnectionError("no answer")
        url = huggingface_hub.hf_hub_url("distilbert/distilbert-base-uncased", "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=5, token=False)
    except Exception as error:  # the HTTP client's own errors come through as well
        fix = "Check the network and HTTPS_PROXY. Cached models work without it."
        return _check("Hub", f"not reached ({first_line(error)})", fix)
    return _check("Hub", f"reached; {token}")


def _extras() -> Check:
    """Report which optional dependencies are installed, and how to install the others."""
    installed = [name for name in PURPOSES if find_spec(LIBRARIES.get(name, name))]
    missing = [name for name in PURPOSES if name not in installed]
    parts = [f"{', '.join(installed) or 'none'} installed"]
    for name in missing:
        parts.append(f"for {PURPOSES[name]}, the {name} extra: {shlex.join(EXTRAS[name].split())}")
    if missing:
        parts.append(f"install one as in `{install_command(EXTRAS[missing[0]])}`")
    return _check("extras", "; ".join(parts))
