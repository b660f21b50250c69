"""Every Triton kernel that a step launches compiles for a T4, an A10 and an H100, with no GPU."""

import functools

import pytest
import torch

import simcuda
from gpu.cards import needs
from tunewell.models.fast import liger

pytestmark = [
    pytest.mark.simulated,
    pytest.mark.skipif(not simcuda.is_active(), reason="see simcuda"),
    needs("liger_kernel"),
]
POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
}


@functools.cache
def launches(dtype):
    """Those of our own calls, forward and backward, at the widths of Llama 3 8B and Gemma 2."""
    from simcuda import triton_kernels

    def values(*shape):
        return torch.randn(shape).to("cuda", dtype).requires_grad_()

    seen, ops = [], liger._library()
    triton_kernels.observers.append(lambda *launch: seen.append(launch))
    norm = torch.nn.RMSNorm(4096, device="cuda").requires_grad_(False)
    head_norm, angles = torch.nn.RMSNorm(128, device="cuda"), values(1, 2, 128).detach()
    outputs = [
        liger._rms_norm(norm, (1e-5, 0.0), values(1, 2, 4096)),
        liger._rms_norm(head_norm, (1e-6, 1.0), values(1, 1024, 32, 128)),  # by blocks of rows
        *liger._rope(values(1, 32, 2, 128), values(1, 8, 2, 128), angles, angles),
        *(getattr(ops, name).apply(values(2, 14336), values(2, 14336)) for name in {*liger.GLU_KERNELS.values()}),
    ]  # fmt: skip
    sum(output.float().sum() for output in outputs).backward()
    targets = torch.tensor([5, 7], device="cuda")
    for softcap in (None, 30.0):
        liger._cross_entropy(values(2, 128256).detach(), targets, 1.0, softcap, 0.0, True)
    triton_kernels.observers.pop()
    assert {kernel.fn.__name__ for kernel, _, _ in seen} == set(triton_kernels.STAND_INS)
    return seen


@pytest.mark.parametrize(
    ("architecture", "dtype"), [(75, torch.float16), (86, torch.bfloat16), (90, torch.bfloat16)]
)
def test_the_kernels_compile_ahead_of_time(architecture, dtype, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for kernel, arguments, options in launches(dtype):
        types, constants = {}, {}
        for parameter, (name, value) in zip(kernel.params, arguments.items(), strict=True):
            if parameter.is_constexpr or value is None:
                types[name], constants[name] = "constexpr", value
            elif torch.is_tensor(value):
                types[name] = POINTERS[value.dtype]
            else:
                types[name] = "fp32" if isinstance(value, float) else "i32"
        source, target = ASTSource(kernel, types, constants), GPUTarget("cuda", architecture, 32)
        compiled = triton.compile(source, target, options)
        assert compiled.asm["cubin"] and f".target sm_{architecture}" in compiled.asm["ptx"]
