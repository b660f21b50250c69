"""Whether this machine is ready to train. Each check says what it found and what would help."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tunewell.data import hub
from tunewell.errors import first_line
from tunewell.files import cache_folder
from tunewell.hardware import machine
from tunewell.hardware.memory import GIB

EXTRAS = {
    "datasets": "Hub data sets",
    "deepspeed": "the deepspeed engine",
    "ray": "a local Ray cluster",
    "kubernetes": "clusters on Kubernetes",
    "mlflow": "MLflow",
    "tensorboard": "TensorBoard",
    "wandb": "W&B",
    "cuda": "fused kernels on a GPU",
    "qlora": "lora.quantize",
    "xla": "TPUs",
}
LIBRARIES = {"cuda": "liger_kernel", "qlora": "bitsandbytes", "xla": "torch_xla"}
Check = dict[str, Any]


def checks() -> list[Check]:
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


def _check(name: str, found: str, fix: str | None = None) -> Check:
    return {"name": name, "ok": fix is None, "found": found, "fix": fix}


def _torch() -> Check:
    import torch

    driver = None
    if tool := shutil.which("nvidia-smi"):
        try:
            printed = subprocess.run([tool], capture_output=True, text=True, timeout=30).stdout
        except (OSError, subprocess.TimeoutExpired):
            printed = ""
        driver = re.search(r"CUDA (?:UMD )?Version: *(\d+)\.\d+", printed)
    build = torch.version.cuda
    found = f"{torch.__version__}, built for {f'CUDA {build}' if build else 'the CPU'}"
    if driver is None:
        fix = "nvidia-smi reaches no driver. Reload it, or reboot." if tool else None
        return _check("torch", f"{found}; no NVIDIA driver", fix)
    found += f"; the driver has {driver[0]}"
    if build is None:
        return _check("torch", found, "Install a CUDA build of torch, or the GPU stays idle.")
    if int(build.partition(".")[0]) > int(driver[1]):
        return _check(
            "torch", found, f"Install a build for CUDA {driver[1]}, or update the driver."
        )
    gpus = torch.cuda.device_count()
    return _check("torch", f"{found}; {gpus} GPUs", None if gpus else "Check CUDA_VISIBLE_DEVICES.")


def _cores() -> Check:
    usable, every = machine.usable_cores(), os.cpu_count() or 1
    limited = "OMP_NUM_THREADS" in os.environ and usable < every
    why = (
        "" if usable >= every else ", by OMP_NUM_THREADS" if limited else ", by affinity or cgroup"
    )
    fix = "Unset OMP_NUM_THREADS to use the others." if limited else None
    return _check("cores", f"{usable} of {every}{why}", fix)


def _memory() -> Check:
    usable, free = machine.usable_memory(), machine.free_memory()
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


def _disks() -> Iterator[Check]:
    from huggingface_hub import constants

    places = {
        "disk here": (Path.cwd(), "set output"),
        "disk for tokens": (cache_folder(), "set TUNEWELL_CACHE"),
        "disk for models": (Path(constants.HF_HUB_CACHE), "set HF_HOME"),
    }
    for name, (path, other) in places.items():
        existing = next(p for p in (path, *path.absolute().parents) if p.exists())
        free, writable = shutil.disk_usage(existing).free, os.access(existing, os.W_OK)
        found = f"{free / GIB:.1f} GiB free in {path}" + ("" if writable else ", read-only")
        yield _check(
            name, found, None if writable and free > 5 * GIB else f"Make room, or {other}."
        )


def _hub() -> Check:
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
    there = [name for name in EXTRAS if find_spec(LIBRARIES.get(name, name))]
    missing = [f"{use}: pip install 'tunewell[{n}]'" for n, use in EXTRAS.items() if n not in there]
    return _check("extras", "; ".join([f"{', '.join(there) or 'none'} installed", *missing]))
