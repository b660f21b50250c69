"""Refuses a checkpoint under which a pretrained weight would start at random."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from tunewell.errors import Refused, listed, plural
from tunewell.models.loading import timm_models

# A weight's name, its shape in the files, and its shape in the model.
Mismatch = tuple[str, tuple[int, ...], tuple[int, ...]]


def head_weights(model: Any) -> set[str]:
    """Return the names of the weights that a task's head adds to the model's body."""
    timm_head = tuple(f"{name}." for name in timm_models.head_names(model))
    if timm_head:  # A timm model's head lies inside its body.
        return {name for name in model.state_dict() if name.startswith(timm_head)}
    body = model.base_model
    if body is model:  # CLIP's classifier, for one, doesn't say which part is its body
        body = max(model.children(), key=lambda child: sum(p.numel() for p in child.parameters()))
    in_body = set(body.state_dict(keep_vars=True).values())
    return {name for name, w in model.state_dict(keep_vars=True).items() if w not in in_body}


def fixed_tables(model: Any) -> set[str]:
    """Return the names of the sinusoidal position tables, which are computed and not learned."""
    sinusoidal_keys = ("sinusoidal_pos_embds", "sinusoidal_embeddings")  # DistilBERT's and XLM's
    is_sinusoidal = any(getattr(model.config, key, False) for key in sinusoidal_keys)
    return {
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding)
        and "position" in name
        and (is_sinusoidal or "Sinusoidal" in type(module).__name__)
    }


def new_weights(
    model: Any,
    name: str,
    stored_keys: Collection[str],
    missing: Iterable[str],
    mismatched: Collection[Mismatch],
    may_be_new: Collection[str] = (),
) -> set[str]:
    """Name the weights that start at random, and refuse a checkpoint that lacks any others.

    Args:
        model: The model that the checkpoint is loaded into. Its values are not read.
        name: What a refusal calls the checkpoint.
        stored_keys: The names of the tensors in the checkpoint.
        missing: The model's weights and buffers that the checkpoint lacks.
        mismatched: The weights that it holds in the wrong shape. Any of these is refused too.
        may_be_new: The weights of a head. A pooler may be new too, if the checkpoint has none.
    """
    if mismatched:
        weight, stored_shape, shape = min(mismatched)
        raise Refused(
            f"model: {name} holds {weight} in the shape {list(stored_shape)}, but its config.json "
            f"calls for {list(shape)}. Restore the config.json that was saved with these weights."
        )
    new = set(missing) - _never_stored(model)
    has_pooler = any("pooler" in key for key in stored_keys)
    lost = [w for w in new if w not in may_be_new and (has_pooler or "pooler" not in w)]
    if lost:
        raise Refused(
            f"model: {name} lacks {plural(len(lost), 'weight')} of a {type(model).__name__}, which "
            f"would start at random: {listed(sorted(lost), 3)}. Its files have names such as "
            f"{listed(sorted(stored_keys)[:2], 2)}. Save the whole model with save_pretrained, "
            "without any wrapper around it, or choose another model."
        )
    return new


def _never_stored(model: Any) -> set[str]:
    """Return the names of the tensors that a complete checkpoint may leave out."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    optional = {name for name in model.state_dict() if any(re.search(p, name) for p in patterns)}
    # Some classes list a learned matrix there, because it is usually tied to another.
    optional -= {name for name, weight in model.named_parameters() if weight.ndim == 2}
    counters = {name for name, buffer in model.named_buffers() if not buffer.is_floating_point()}
    return optional | counters | fixed_tables(model)
