"""Checks the private names of transformers that lazy loading and saving rely on.

transformers has no public way to convert or initialize a single weight. A function that it renames
fails by itself. The two attributes here would be ignored silently, and give a wrong model.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers import core_model_loading

from tunewell.errors import Refused

CONVERSION_RULES = "_weight_conversions"  # on a model: how its files' names became its own
IS_INITIALIZED = "_is_hf_initialized"  # on a module: makes `initialize_weights` skip it


@functools.cache
def require_conversion_rules() -> None:
    """Refuse a version of transformers that ignores a model's `CONVERSION_RULES` on saving."""
    rule = core_model_loading.WeightRenaming("stored", "loaded")
    model: Any = SimpleNamespace(config=None, **{CONVERSION_RULES: [rule]})
    try:
        reverted = core_model_loading.revert_weight_conversion(model, {"loaded": torch.zeros(1)})
    except (AttributeError, TypeError):  # It has looked for the rules elsewhere.
        reverted = {}
    if list(reverted) != ["stored"]:
        raise _unsupported(CONVERSION_RULES)


def require_initialized_flag(model: Any) -> None:
    """Refuse a version of transformers that didn't set `IS_INITIALIZED` on this model."""
    if not getattr(model, IS_INITIALIZED, False):
        raise _unsupported(IS_INITIALIZED)


def _unsupported(name: str) -> Refused:
    return Refused(
        f"transformers {transformers.__version__} no longer has {name}, which this tunewell relies "
        "on. Upgrade tunewell, or install an earlier transformers."
    )
