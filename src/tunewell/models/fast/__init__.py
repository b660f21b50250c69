"""The fast paths: patches with which a model gives the same result in less time or memory.

Each replaces some modules' `forward`, keeps the parameters' names, reads weights only inside that
call, and returns gradients through autograd. `check` decides which ones run.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tunewell.models.fast import (
    added_tokens,
    elementwise,
    experts,
    first_token,
    gated,
    liger,
    linear,
    logits,
    masked_logits,
    packing,
)
from tunewell.models.fast.attention import fused
from tunewell.models.network import Network

# The paths are installed in this order. Each function returns whether it applied to the model.
PATHS: dict[str, Callable[[Network], bool]] = {
    "packing": packing.install,
    "fused-attention": fused.install,
    "first-token": first_token.install,
    "chunked-logits": logits.install,
    "masked-logits": masked_logits.install,
    "added-tokens": added_tokens.install,
    "linear": linear.install,
    "experts": experts.install,
    "liger-norm": liger.install_norm,
    "liger-rope": liger.install_rope,
    "liger-glu": liger.install_glu,
    "liger-loss": liger.install_loss,
    "elementwise": elementwise.install,
    "gated": gated.install,
}


def use(network: Network, names: Iterable[str]) -> list[str]:
    """Install the named fast paths that suit the model, remove others, and return those in use."""
    network.unpatch()
    for name, install in PATHS.items():
        if name in names and install(network):
            network.fast_paths.append(name)
    return list(network.fast_paths)


@contextmanager
def set_aside(network: Network) -> Iterator[None]:
    """Remove the fast paths for the length of the block, since generation needs the plain model."""
    names = list(network.fast_paths)
    network.unpatch()
    try:
        yield
    finally:
        use(network, names)
