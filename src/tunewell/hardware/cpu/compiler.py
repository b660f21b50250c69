"""Compiles our C and C++ sources for this CPU with GCC, and caches the libraries."""

import ctypes
import functools
import json
import shutil
import subprocess
from pathlib import Path

import torch
import xxhash

from tunewell.files import atomic_write, cache_folder
from tunewell.hardware import machine

# Only GCC will do: torch has loaded its OpenMP runtime, so our kernels share torch's threads.
FLAGS = ("-O2", "-march=native", "-fopenmp", "-lm")


@functools.cache
def library(folder: Path, flags: tuple[str, ...] = FLAGS) -> ctypes.CDLL | None:
    """Load the sources in a folder as a shared library, compiling them if the cache lacks it.

    Return None if there is no GCC or the build fails. The caller then uses plain torch.
    """
    texts = [source.read_text() for source in sorted(folder.glob("*.[ch]*"))]
    signature = json.dumps([texts, flags, torch.__version__, machine.processor()]).encode()
    file = cache_folder() / "machines" / f"{xxhash.xxh3_64_hexdigest(signature)}.so"
    try:
        if not file.exists():
            _build(folder, flags, file)
        return ctypes.CDLL(str(file.absolute()))
    except (OSError, subprocess.SubprocessError):
        return None


def _build(folder: Path, flags: tuple[str, ...], file: Path) -> None:
    """Compile a folder's sources into the shared library `file`, which appears atomically."""
    gcc = shutil.which("gcc")
    if gcc is None:
        raise FileNotFoundError("gcc")
    file.parent.mkdir(parents=True, exist_ok=True)
    sources = [str(source) for source in folder.glob("*.c*")]
    with atomic_write(file) as temporary:
        command = [gcc, "-shared", "-fPIC", *sources, *flags, "-o", str(temporary.absolute())]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
