"""On a GPU, all of a pass's examples go through one call of torch's own flash kernel.

That is the operator under torch's `varlen_attn`, which has no dropout and needs torch 2.10.
It takes no fp32, which the self-check at the start needs, so it is compared at its first use.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tunewell.errors import first_line
from tunewell.models.batch import Batch
from tunewell.progress import warn

TOLERANCE = 0.05  # of the norm; bf16's rounding stays well below, and a leak far above
_verdicts: dict[tuple[object, ...], bool] = {}


def applies(value: Tensor) -> bool:
    width = value.shape[-1]
    return (
        value.is_cuda
        and value.dtype != torch.float32
        and width % 8 == 0
        and width <= 256
        and torch.cuda.get_device_capability(value.device)[0] >= 8
    )


def attend(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, rate: float, causal: bool, scale: float,
    window: int | None,
) -> Tensor:  # fmt: skip
    """[tokens, heads, width]. `q` may hold each example's first token alone."""
    longest, whole = max(batch.lengths), len(q) == len(k)
    bounds = batch.bounds if whole else torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    reach = {}
    if window and window < longest:
        reach = {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1}
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, batch.bounds, longest if whole else 1, longest, rate, causal, False,
        scale=scale, **reach,
    )[0]  # fmt: skip
    return mixed


def is_sound(
    q: Tensor, k: Tensor, causal: bool, window: int | None, plain: Callable[..., Tensor]
) -> bool:
    """Whether the kernel gives `plain`'s outputs and gradients, on small tensors of this kind."""
    kind = (q.shape[1:], k.shape[1:], k.dtype, causal, bool(window), len(q) == len(k))
    if kind not in _verdicts:
        try:
            # Apart from a recomputation's bookkeeping, which counts the tensors that are saved.
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
                fault = _difference(q, k, causal, window and 3, plain)
        except RuntimeError as error:
            fault = first_line(error)
        if fault:
            warn(f"torch's flash kernel is not used here ({fault}), so attention is slower.")
        _verdicts[kind] = not fault
    return _verdicts[kind]


@torch.enable_grad()
def _difference(
    q: Tensor, k: Tensor, causal: bool, window: int | None, plain: Callable[..., Tensor]
) -> str | None:
    batch, generator = Batch.of_lengths([9, 5, 2], str(k.device)), torch.Generator().manual_seed(0)
    rows = (16 if len(q) == len(k) else 3, 16, 16)
    tensors = [
        torch.randn(count, *like.shape[1:], generator=generator).to(k).requires_grad_()
        for count, like in zip(rows, (q, k, k), strict=True)
    ]
    results = []
    functions: list[Callable[..., Tensor]] = [attend, plain]
    for function in functions:
        mixed = function(*tensors, batch, 0.0, causal, q.shape[-1] ** -0.5, window)
        slopes = torch.autograd.grad(mixed.float().square().sum(), tensors)
        results.append(torch.cat([part.detach().float().flatten() for part in (mixed, *slopes)]))
    error = float(results[0].dist(results[1]) / results[1].norm())
    return None if error <= TOLERANCE else f"it is off by {error:.2g}"
