"""Puts the parts of the simulated device in place, and tells the libraries that need to know."""

import sys
import types
from importlib.util import find_spec

from simcuda import device


def load():
    import torch

    from simcuda import attention, runtime
    from tunewell.hardware.cpu import matmul

    device.library.register_kernels(b"aten::")
    device.library.register_kernels(b"c10d::")
    runtime.install()
    attention.install()
    _add_products_into_fp32(torch)
    if find_spec("triton"):
        from simcuda import triton_kernels

        triton_kernels.install()
    _use_gloo_for_nccl(torch.distributed)
    _use_cpu_kernels_in_bitsandbytes()
    # Timing products of a GPU's size would take a CPU minutes.
    matmul.full_speed_rows = lambda device, dtype, fewest, most: fewest


def _add_products_into_fp32(torch):
    """CUDA can add a product of 16-bit matrices to an fp32 one, and the CPU can't."""

    def addmm(total, left, right, out_dtype, *, out):
        assert total.dtype == out_dtype == torch.float32 and left.dtype == right.dtype
        total, left, right = (device.on_host(each).float() for each in (total, left, right))
        torch.addmm(total, left, right, out=device.on_host(out))
        return out

    torch.library.impl("aten::addmm.dtype_out", "cuda", addmm)


def _use_gloo_for_nccl(distributed):
    start = distributed.init_process_group

    def init_process_group(backend=None, *arguments, **options):
        return start(backend and backend.replace("nccl", "gloo"), *arguments, **options)

    distributed.init_process_group = init_process_group
    scatter = distributed.reduce_scatter_single

    def reduce_scatter_single(*arguments, **options):
        """Gloo copies the result from the host each time that it is waited for. NCCL doesn't."""
        raises, device.syncs_raise.value = device.syncs_raise.value, False
        try:
            return scatter(*arguments, **options)
        finally:
            device.syncs_raise.value = raises

    distributed.reduce_scatter_single = reduce_scatter_single


def _use_cpu_kernels_in_bitsandbytes():
    """It imports `ops` from its CUDA backend once its CPU kernels are registered."""

    def attribute(name):
        if name != "ops":
            raise AttributeError(name)
        device.library.register_kernels(b"bitsandbytes::")

    backend = types.ModuleType("bitsandbytes.backends.cuda")
    backend.__getattr__ = attribute
    sys.modules[backend.__name__] = backend
