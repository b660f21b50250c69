"""Triton's kernels on the simulated device.

Under --interpret, Triton's interpreter runs the kernels themselves, at milliseconds for each row.
Otherwise a few lines of torch stand in for each of Liger's kernels that tunewell launches. Liger's
own Python around the launch runs in both cases.
"""

import os
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from simcuda.device import on_host

observers = []  # each is called with a launch's kernel, its arguments by name, and its options


def _rms_norm_forward(given):
    x = given.X_ptr.float()
    given.RSTD_ptr[:] = (x.square().mean(1) + given.eps).rsqrt()
    given.Y_ptr[:] = x * given.RSTD_ptr[:, None] * (given.offset + given.W_ptr.float())


def _rms_norm_backward(given):
    grad, factor = given.dY_ptr.float(), given.RSTD_ptr[:, None]
    normed, weighted = given.X_ptr * factor, grad * (given.offset + given.W_ptr.float())
    if given.COMPUTE_DW:
        given.dW_ptr.zero_()[0] = (grad * normed).sum(0)
    given.dX_ptr[:] = factor * (weighted - normed * (weighted * normed).mean(1, keepdim=True))


def _rope(given):
    assert given.SEQ_DIM == 1
    half = given.rd // 2
    cos, sin = given.cos_ptr[:, None, :half].float(), given.sin_ptr[:, None, :half].float()
    sin = -sin if given.BACKWARD_PASS else sin
    for x, out in ((given.q_ptr, given.q_out_ptr), (given.k_ptr, given.k_out_ptr)):
        first, second, rest = x.float().split([half, half, given.hd - given.rd], -1)
        out[:] = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _glu_forward(activation, given):
    gate, up, out = list(vars(given).values())[:3]
    out[:] = activation(gate.float()) * up


def _glu_backward(activation, activation_backward, given):
    grad, gate, up = list(vars(given).values())[:3]
    grad_up = grad * activation(gate.float())
    gate[:] = activation_backward(grad.float() * up, gate.float())
    up[:] = grad_up


def _cross_entropy(given):
    assert given.reduction == "sum" and not given.HAS_WEIGHT and not given.label_smoothing
    logits, slope, targets = given.X_ptr.float(), 1.0, given.Y_ptr[:, None]
    if given.HAS_SOFTCAPPING:
        capped = torch.tanh(logits / given.softcap)
        logits, slope = given.softcap * capped, 1 - capped.square()
    log_probs = logits.log_softmax(1)
    chosen = log_probs.gather(1, targets)
    given.loss_ptr[:] = -chosen[:, 0]
    if given.HAS_GRADIENTS:
        given.X_ptr[:] = log_probs.exp_().scatter_(1, targets, chosen.expm1()).mul_(slope)


_gelu = partial(F.gelu, approximate="tanh")
_gelu_backward = partial(torch.ops.aten.gelu_backward, approximate="tanh")
STAND_INS = {
    "_rms_norm_forward_kernel": _rms_norm_forward,
    "_rms_norm_backward_kernel": _rms_norm_backward,
    "_block_rms_norm_forward_kernel": _rms_norm_forward,
    "_block_rms_norm_backward_kernel": _rms_norm_backward,
    "_triton_rope_strided": _rope,
    "_swiglu_forward_kernel": partial(_glu_forward, F.silu),
    "_swiglu_backward_kernel": partial(_glu_backward, F.silu, torch.ops.aten.silu_backward),
    "_geglu_tanh_forward_kernel": partial(_glu_forward, _gelu),
    "_geglu_tanh_backward_kernel": partial(_glu_backward, _gelu, _gelu_backward),
    "liger_cross_entropy_kernel": _cross_entropy,
}


def _host_arguments(kernel, positional, named):
    """By name, in the kernel's order."""
    given = dict(zip(kernel.arg_names, positional, strict=False)) | named
    arguments = {name: given[name] for name in kernel.arg_names}
    for name, value in arguments.items():
        if torch.is_tensor(value):
            if not value.is_cuda:
                raise ValueError(f"Pointer argument {name} cannot be accessed from Triton")
            arguments[name] = on_host(value)
    for observe in observers:
        observe(kernel, arguments, {k: v for k, v in given.items() if k not in arguments})
    return arguments


def _stand_in(kernel, *positional, grid, warmup, **named):
    arguments = _host_arguments(kernel, positional, named)
    STAND_INS[kernel.fn.__name__](SimpleNamespace(**arguments))


def _complete_the_interpreter():
    """It lacks CUDA's maths library, and leaves a float as Python's where Triton makes a scalar."""
    import numpy as np
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def tensor(values):
        return interpreter.TensorHandle(values.astype(np.float32), tl.float32)

    def apply(function, x):
        return tl.tensor(tensor(function(x.handle.data)), x.type)

    libdevice.rsqrt = partial(apply, lambda values: 1 / np.sqrt(values))
    for name in ("tanh", "expm1", "log1p"):
        setattr(libdevice, name, partial(apply, getattr(np, name)))
    convert, run = interpreter._implicit_cvt, interpreter.InterpretedFunction.run

    def convert_floats_too(value):
        if isinstance(value, float):
            return tl.tensor(tensor(np.array([value])), tl.float32)
        return convert(value)

    def run_on_host(kernel, *positional, grid, warmup, **named):
        return run(kernel, grid=grid, warmup=warmup, **_host_arguments(kernel, positional, named))

    interpreter._implicit_cvt = convert_floats_too
    interpreter.InterpretedFunction.run = run_on_host


def _teach_the_interpreter_bf16():
    """It holds bf16 as integers, on which it would do arithmetic, and rounds towards zero."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, binary_op = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op

    def cast_through_torch(builder, source, to):
        if source.dtype.scalar == tl.bfloat16:
            values = torch.tensor(source.data).view(torch.bfloat16).float().numpy()
            return cast(builder, TensorHandle(values, tl.float32), to)
        if to.scalar == tl.bfloat16:
            bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
            return TensorHandle(bits, tl.bfloat16)
        return cast(builder, source, to)

    def binary_op_in_fp32(builder, left, right, op):
        if left.dtype.scalar != tl.bfloat16:
            return binary_op(builder, left, right, op)
        left, right = (builder.cast_impl(each, tl.float32) for each in (left, right))
        return builder.cast_impl(binary_op(builder, left, right, op), tl.bfloat16)

    InterpreterBuilder.cast_impl = cast_through_torch
    InterpreterBuilder.binary_op = binary_op_in_fp32


def install():
    import triton

    if os.environ["TRITON_INTERPRET"] == "1":
        _complete_the_interpreter()
        _teach_the_interpreter_bf16()
    else:
        triton.JITFunction.run = _stand_in
