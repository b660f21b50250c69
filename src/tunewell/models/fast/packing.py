"""No padding: a micro-batch's tokens lie end to end. Random batches are half padding or worse."""

from typing import Any

import transformers
from torch import nn

from tunewell.models.fast.attention import disentangled, dispatch, relative
from tunewell.models.network import Network
from tunewell.models.parts import tower_weights

IMPLEMENTATION = "tunewell_packed"


def is_possible(network: Network) -> bool:
    """Return whether the model's attention can be replaced by one that keeps examples apart."""
    core = network.core
    config = core.config.get_text_config()
    # Chunked attention lives in the mask alone, and a short self-check would not reach its edge.
    if core.config.is_encoder_decoder or getattr(config, "attention_chunk_size", None):
        return False
    if _convolves(core):  # A convolution leaks across examples, even if the check misses it.
        return False
    # The second flag has no public name. Without it, this line raises, and nothing runs wrongly.
    return bool(core.is_backend_compatible() or core._supports_flash_attn)


def _convolves(model: Any) -> bool:
    """Return whether text passes through a convolution over neighbouring tokens."""
    idle = tower_weights(model)
    return any(
        isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1 and f"{name}.weight" not in idle
        for name, module in model.named_modules()
    )


def install(network: Network) -> bool:
    """Make the network read packed batches, and return whether the model allows that."""
    core = network.core
    if network.media:  # Media tokens may attend both ways, and have positions of their own.
        return False
    if disentangled.applies(network):
        disentangled.install(network)
    elif relative.applies(network):
        relative.install(network)
    elif is_possible(network):
        transformers.AttentionInterface.register(IMPLEMENTATION, dispatch.attend)
        network.patch(core.config, "_attn_implementation", IMPLEMENTATION)
        for name, module in core.named_modules():
            network.patch(module, "packed_site", (network.context, name))
    else:
        return False
    # This warning reads the tokens back from a GPU, to look for padding that packing never has.
    network.patch(core.base_model, "warn_if_padding_and_no_attention_mask", lambda *_: None)
    network.head.adapt_to_packing(network)
    return True


def window_was_lost(network: Network) -> bool:
    """Return whether the model has a sliding window that it never passed to attention.

    Such a model keeps the window in its attention mask, which packed attention ignores.
    """
    config = network.core.config.get_text_config()
    layer_types = getattr(config, "layer_types", None)
    if layer_types:
        slides = "sliding_attention" in layer_types
    else:
        slides = getattr(config, "use_sliding_window", True)
    has_window = bool(slides and getattr(config, "sliding_window", None))
    return has_window and not network.context.saw_window
