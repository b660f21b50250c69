"""On an NVIDIA GPU, Liger's Triton kernels for RMSNorm, RoPE, gated activations and cross-entropy.

Each reads its input once and writes its output once, where torch runs five to ten kernels.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tunewell.console import warn
from tunewell.errors import EXTRAS, Refused, first_line, require_extra
from tunewell.models.fast import elementwise, gated
from tunewell.models.loading.libraries import import_peft
from tunewell.models.network import Network, compute_dtype

ROPE = "apply_rotary_pos_emb"  # a function in each model's source file
GLU_KERNELS = {
    "SiLU": "LigerSiLUMulFunction",
    "SiLUActivation": "LigerSiLUMulFunction",
    "GELUTanh": "LigerGELUMulFunction",
}
LOSS_MODULE = "liger_kernel.ops.backends._triton.cross_entropy"
LOSS_FUNCTION = "cross_entropy_loss_and_grad_triton"
# These ask for each row's plain loss, with no class weights and no further outputs.
LOSS_SETTINGS: dict[str, Any] = {
    "ce_weight": None, "ignore_index": -100, "lse_square_scale": 0.0, "reduction": "sum",
    "n_non_ignore": 0, "sum_non_ignore_weight": 0.0, "weight_sum": 0.0, "return_z_loss": False,
    "return_token_accuracy": False, "return_predicted_tokens": False,
}  # fmt: skip


@functools.cache
def _library() -> Any:
    """Import `liger_kernel.ops`. Return None after a warning if that fails."""
    try:
        require_extra("cuda", "Fusing norms, activations and the loss on a GPU", "liger_kernel")
        import_peft()  # before Liger imports it unguarded
        return import_module("liger_kernel.ops")
    except Refused as missing:
        warn(f"{missing} The result is the same without, but slower.")
    except Exception as error:  # as from a Triton that doesn't suit this torch
        warn(f"liger-kernel can't be imported ({first_line(error)}), so training is slower.")
    return None


def _modules(network: Network, applies: Callable[[Any], object]) -> list[Any]:
    """List the modules that a Liger kernel `applies` to. Without a GPU or Liger there are none."""
    if network.device != "cuda":
        return []
    modules = [module for module in network.checked_modules if applies(module)]
    return modules if modules and _library() else []


def install_norm(network: Network) -> bool:
    """Replace the network's RMSNorm layers by Liger's kernel. Return whether it has any."""
    modules = _modules(network, elementwise.rms_norm_settings)
    for module in modules:
        settings = elementwise.rms_norm_settings(module)
        network.patch(module, "forward", functools.partial(_rms_norm, module, settings))
    return bool(modules)


def _rms_norm(module: Any, settings: Any, x: Tensor) -> Tensor:
    eps, offset = settings
    all_in_fp32 = "gemma"  # Liger's name for that casting mode
    overwrite_gradient = False
    y = _library().LigerRMSNormFunction.apply(
        x, module.weight, eps, offset, all_in_fp32, overwrite_gradient
    )
    return y.to(compute_dtype(x))  # once, for all the matmuls that read it


def install_glu(network: Network) -> bool:
    """Fuse the activation and the product in each gated MLP. Return whether the network has any."""
    modules = _modules(
        network, lambda m: gated.is_gated(m) and type(m.act_fn).__name__ in GLU_KERNELS
    )
    for module in modules:
        kernel = getattr(_library(), GLU_KERNELS[type(module.act_fn).__name__])
        gated.patch(network, module, kernel.apply)
    return bool(modules)


def install_rope(network: Network) -> bool:
    """Use Liger's RoPE in the attention layers of a packed network. Return whether any took it."""
    modules = _modules(
        network, lambda module: network.packed and _has_llamas_rope(module.__class__)
    )
    for module in modules:
        network.patch(module, "forward", _with_fused_rope(module))
    return bool(modules)


@functools.cache
def _has_llamas_rope(kind: Any) -> bool:
    """Return whether a class is an attention layer whose RoPE pairs the two halves of each head."""
    rotate = getattr(sys.modules.get(kind.__module__), ROPE, None)
    if rotate is None or not kind.__name__.endswith("Attention"):
        return False
    x = torch.arange(4.0).view(1, 1, 1, 4)  # [batch, heads, tokens, width]
    cos = torch.zeros(1, 1, 4)
    sin = torch.ones(1, 1, 4)
    try:
        q, _ = rotate(x, x, cos, sin)
        return bool(q.flatten().tolist() == [-2, -3, 0, 1])
    except (RuntimeError, TypeError, ValueError):  # it takes other arguments
        return False


def _with_fused_rope(module: Any) -> Callable[..., Any]:
    """Wrap an attention layer's forward pass so that it calls Liger's RoPE.

    The function in the model's source file is replaced only during the call, since other models
    share it.
    """
    plain = module.forward
    source = vars(sys.modules[type(module).__module__])

    def forward(*arguments: Any, **options: Any) -> Any:
        rotate = source[ROPE]
        source[ROPE] = _rope
        try:
            return plain(*arguments, **options)
        finally:
            source[ROPE] = rotate

    return forward


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    """Apply rotary position embeddings to the queries and the keys, with one kernel.

    q and k are [1, heads, tokens, width], and cos and sin are [1, tokens, rotated width].
    """
    heads = unsqueeze_dim  # A few models put the heads after the tokens.
    tokens_axis = 1
    q, k = _library().LigerStridedRopeFunction.apply(
        q.movedim(heads, 2), k.movedim(heads, 2), cos[0], sin[0], cos.shape[2], tokens_axis
    )
    return q.movedim(2, heads), k.movedim(2, heads)


def install_loss(network: Network) -> bool:
    """Have the chunked loss use Liger's cross-entropy. Return whether that is possible."""
    if network.device != "cuda" or network.chunked_loss is None or not _library():
        return False
    if _cross_entropy_kernel() is None:
        return False
    network.patch(network.context, "cross_entropy", _cross_entropy)
    return True


@functools.cache
def _cross_entropy_kernel() -> Callable[..., Any] | None:
    """Return the private function under Liger's losses, or None after a warning if it has changed.

    Liger's public losses count the targets first, which makes the CPU wait for the GPU.
    """
    try:
        kernel: Callable[..., Any] = getattr(import_module(LOSS_MODULE), LOSS_FUNCTION)
        arguments = {"label_smoothing": 0.0, "softcap": None, "has_gradients": True}
        inspect.signature(kernel).bind("logits", "targets", **arguments, **LOSS_SETTINGS)
    except (ImportError, AttributeError, TypeError) as error:
        warn(
            f"This liger-kernel has changed its cross-entropy ({first_line(error)}), so training "
            f"is slower. Install '{EXTRAS['cuda']}'."
        )
        return None
    return kernel


def _cross_entropy(
    logits: Tensor,
    targets: Tensor,
    scale: float,
    softcap: float | None,
    label_smoothing: float,
    needs_grad: bool,
) -> Tensor:
    """Return the loss of each row of `logits`, which are [tokens, vocabulary].

    With `needs_grad`, the logits are overwritten by their gradient.
    """
    kernel = _cross_entropy_kernel()
    assert kernel is not None
    if scale != 1:
        logits.mul_(scale)
    losses: Tensor = kernel(
        logits,
        targets,
        label_smoothing=label_smoothing,
        softcap=softcap,
        has_gradients=needs_grad,
        **LOSS_SETTINGS,
    )[0]
    if scale != 1 and needs_grad:
        logits.mul_(scale)
    return losses
