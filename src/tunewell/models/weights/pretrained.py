"""Calls transformers' `from_pretrained`, also on a quantized checkpoint or a wrapped model's."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from tunewell.files import read_json
from tunewell.models.weights import quantization
from tunewell.models.weights.files import weight_files
from tunewell.models.weights.plain import PlainTensors


@dataclass
class _Deferred:
    """A tensor that is read when it is indexed, like the slices of a safetensors file.

    transformers thus never holds a second copy of the whole dequantized model.
    """

    tensors: PlainTensors
    name: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.tensors[self.name][index]


def load(
    meta_model: Any, folder: Path, tensors: PlainTensors, config: Any, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Return the loaded model, and transformers' report of missing and mismatched weights.

    Quantized weights are dequantized, exactly as for an engine that loads lazily. transformers is
    not told of FP8 or MXFP4, so it has no reason to fetch their kernels from the Hub.

    Args:
        meta_model: A model of the class that is to be loaded.
        folder: The checkpoint.
        tensors: The tensors in that folder.
        config: The config to build the model from.
        options: Further arguments of `from_pretrained`. With a `quantization_config`, a
            checkpoint in 4 bits stays so, and any other is quantized as it is read.
    """
    if type(config) is not type(meta_model.config):  # the text part of a multimodal model
        config = config.get_text_config()
    config = copy.deepcopy(config)
    quantization.remove_from(config)
    source: Path | None = None
    if tensors.is_as_stored:
        source = folder
        options["use_safetensors"] = weight_files(folder)[0].suffix != ".bin"
    elif tensors.quantization.is_4bit and "quantization_config" in options:
        config.quantization_config = options.pop("quantization_config").to_dict()
        options["state_dict"] = tensors.packed(options["dtype"])
    else:
        options["state_dict"] = {name: _Deferred(tensors, name) for name in tensors}
    model, report = type(meta_model).from_pretrained(
        source,
        config=config,
        weights_only=True,
        use_kernels=False,  # Kernels are code from the Hub, and would undo the fast paths.
        ignore_mismatched_sizes=True,  # the caller judges them by the report
        output_loading_info=True,
        **options,
    )
    if source is None:
        load_generation_config(model, folder)
    return model, report


def load_generation_config(model: Any, folder: Path) -> None:
    """Set the model's generation config from a folder that it wasn't loaded from directly."""
    if not model.can_generate():
        return
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    else:  # older checkpoints have them in config.json, and the model's config drops them
        settings = read_json(folder / "config.json")
        model.generation_config = GenerationConfig.from_model_config(settings)
