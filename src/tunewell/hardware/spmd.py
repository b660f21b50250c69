"""Starts XLA's runtime, once for each process, with all chips as one mesh."""

import functools
import os
from contextlib import suppress
from typing import Any

import numpy as np

from tunewell.errors import Refused, first_line
from tunewell.files import cache_folder
from tunewell.hardware import machine


@functools.cache
def mesh() -> Any:
    """Starts XLA on the first call, and returns a mesh with the one axis "fsdp"."""
    # Without this, each compilation prints a warning.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if machine.tpu():
        _require_one_host()
    else:
        os.environ.setdefault("PJRT_DEVICE", "CPU")
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    try:
        import torch_xla
        from torch_xla import runtime
        from torch_xla.distributed import spmd

        if not torch_xla._XLAC._xla_runtime_is_initialized():
            folder = os.environ.get("XLA_PERSISTENT_CACHE_PATH") or cache_folder() / "xla"
            if not torch_xla._XLAC._xla_computation_cache_is_initialized():
                runtime.initialize_cache(str(folder), readonly=False)
        runtime.use_spmd()
        chips = runtime.global_runtime_device_count()
    except (ImportError, RuntimeError) as error:
        raise Refused(
            f"XLA did not start ({first_line(error)}). torch-xla needs torch of its own version, "
            "and a TPU serves one process: end any other, such as an old notebook's kernel."
        ) from None
    return spmd.Mesh(np.arange(chips), (chips,), ("fsdp",))


def _require_one_host() -> None:
    """Refuses a slice of several hosts, on which XLA would wait for the others for ever."""
    if os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":  # The user runs this host on its own.
        return
    hosts = len(os.environ.get("TPU_WORKER_HOSTNAMES", "").split(","))  # as on Kubernetes
    if "TPU_WORKER_HOSTNAMES" not in os.environ:
        with suppress(ImportError, OSError):
            from torch_xla._internal import tpu

            hosts = tpu.num_tpu_workers()
    if hosts > 1:
        raise Refused(
            f"This TPU is a slice of {hosts} hosts, and tunewell drives one. "
            "Create a TPU of one host, such as v5litepod-8 or v6e-8."
        )
