"""A masked language model's head reads the masked tokens alone, which are about a seventh."""

from typing import Any

from tunewell.models.network import Network


def install(network: Network) -> bool:
    """Run a masked LM's head only on the masked tokens. Return False for any other head."""
    if "masked-logits" not in network.head.fast_paths:
        return False
    body = network.core.base_model
    body_forward = body.forward

    def forward(*arguments: Any, **inputs: Any) -> Any:
        output = body_forward(*arguments, **inputs)
        batch = network.context.batch
        places = batch.supervised if network.packed else batch.places[batch.supervised]
        hidden = output.last_hidden_state.flatten(0, 1)
        output.last_hidden_state = hidden.index_select(0, places)[None]
        return output

    network.patch(body, "forward", forward)
    return True
