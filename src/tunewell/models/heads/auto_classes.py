"""Looks up which model class each of transformers' auto classes has for a config."""

import re
from typing import Any

MULTIMODAL = "AutoModelForImageTextToText"


def mapping_of(auto_class_name: str) -> Any:
    """Return an auto class's public mapping from config classes to model classes.

    The mapping of `AutoModelForCausalLM` is `MODEL_FOR_CAUSAL_LM_MAPPING`, and so on.
    """
    import transformers

    name = auto_class_name.removeprefix("Auto").replace("Seq2SeqLM", "SeqToSeqCausalLM")
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return getattr(transformers, f"{words.upper()}_MAPPING")


def model_class_name(auto_class_name: str, config: Any) -> str | None:
    """Return the name of the class that an auto class builds for a config, if it has just one."""
    model_class = mapping_of(auto_class_name).get(type(config), None)
    return getattr(model_class, "__name__", None)
