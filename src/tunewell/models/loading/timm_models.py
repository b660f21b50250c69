"""What timm's models, which transformers wraps, need beyond other image classifiers."""

import importlib.util
from pathlib import Path
from typing import Any

from tunewell.errors import Refused, install_command


def is_timm_folder(folder: Path) -> bool:
    """Whether a folder holds one of timm's models, whose config also has its preprocessing."""
    file = folder / "config.json"
    return file.is_file() and b'"pretrained_cfg"' in file.read_bytes()


def require_timm(folder: Path, name: str) -> None:
    """Refuse a timm model unless timm and torchvision are installed."""
    if is_timm_folder(folder) and not all(map(importlib.util.find_spec, ("timm", "torchvision"))):
        raise Refused(
            f"model: {name} is one of timm's models, which need timm and the torchvision that "
            f"matches your torch: `{install_command('timm')}`."
        )


def complete_config(config: Any) -> None:
    """Make a timm model's config describe a classifier whose labels can be replaced."""
    if config.model_type != "timm_wrapper":
        return
    # These copies of the labels would be saved in place of `id2label`.
    for stale in ("label_names", "label_descriptions", "num_classes"):
        vars(config).pop(stale, None)
    if config.model_args:  # transformers passes this one itself
        config.model_args.pop("num_classes", None)
    if not config.num_labels:  # a backbone that was published without a head
        config.num_labels = 2


def head_names(model: Any) -> list[str]:
    """Return the names of a timm model's classifier layers, or [] for any other model.

    transformers wraps a timm model whole, so these layers lie inside its `base_model`.
    """
    if not hasattr(model, "timm_model"):
        return []
    heads = model.timm_model.get_classifier()
    heads = heads if isinstance(heads, tuple) else (heads,)  # a distilled model has two
    return [name for name, module in model.named_modules() if module in heads]
