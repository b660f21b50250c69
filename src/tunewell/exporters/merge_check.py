"""Compares a merged model, as plain transformers loads it, with its base under the adapter.

Both compute in fp32, so what differs is the merge and its one rounding.
"""

import copy
import gc
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunewell.errors import Failed, listed
from tunewell.hardware import machine
from tunewell.models.heads import LANGUAGE_MODEL, registry
from tunewell.models.loading.libraries import import_peft
from tunewell.models.media.image_processor import has_vision_tower
from tunewell.models.spec import ModelSpec
from tunewell.models.weights import lazy, pretrained
from tunewell.models.weights.merging import Merged

# The allowed difference in each dtype, as a share of the largest logit.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
ROWS = 2
LENGTH = 32


class Comparison(NamedTuple):
    max_difference: float  # between the two models' logits
    max_logit: float  # the largest absolute logit of the base model with its adapter


def fits(merged: Merged) -> bool:
    """Return whether the whole model takes less than half the free memory, in fp32."""
    size = sum(4 * weight.numel() for weight in merged.model.parameters())
    return size < machine.free_memory() / 2


@torch.no_grad()
def compare(folder: Path, merged: Merged, whole: bool) -> Comparison:
    """Compare the logits of the merged model in `folder` with those of its base and adapter.

    Both get the same tokens or image. Unless `whole`, only one layer is in memory at a time.
    """
    inputs = _inputs_with_an_image(merged) if uses_an_image(merged) else _inputs(merged)
    load_reference = _load_reference if whole else _load_reference_by_layer
    expected = _logits(load_reference(merged), inputs)
    lazy.release(merged.model.parameters())
    gc.collect()

    with tempfile.TemporaryDirectory(dir=folder) as offload_folder:
        offloading: dict[str, Any] = {}
        if not whole:
            offloading = {"device_map": _device_map(merged), "offload_folder": offload_folder}
        model, report = merged.auto_class.from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=merged.trust_remote_code,
            use_kernels=False,
            output_loading_info=True,
            **offloading,
        )
        missing = [name for name in report["missing_keys"] if name in merged]
        if missing:
            raise Failed(f"transformers finds no {listed(missing, 3)} in the merged model.")
        actual = _logits(model.eval(), inputs)
    return Comparison(float((actual - expected).abs().max()), float(expected.abs().max()))


def uses_an_image(merged: Merged) -> bool:
    """Return whether the check shows the model an image.

    A multimodal model is checked on text alone if Pillow is not installed.
    """
    can_see = has_vision_tower(merged.model) and merged.source.processor_folder and find_spec("PIL")
    return bool(can_see) or not merged.has_tokenizer


def _inputs_with_an_image(merged: Merged) -> dict[str, Tensor]:
    """Build inputs from a dummy image, followed by random tokens if the model reads text."""
    head = registry.of_adapter(merged.settings) or LANGUAGE_MODEL
    images = ModelSpec(merged.source, head, merged.trust_remote_code).media
    assert images is not None
    inputs = images.inputs([images.stand_in])
    if not merged.has_tokenizer:
        return inputs
    text = _inputs(merged)["input_ids"][0]
    of_image = torch.from_numpy(images.stand_in.tokens)
    input_ids = torch.cat([of_image, text[~torch.isin(text, of_image)]])[None]
    inputs |= {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    return inputs | images.token_types(input_ids)


def _inputs(merged: Merged) -> dict[str, Tensor]:
    """Build a repeatable batch of random tokens, including some that the adapter has added."""
    config = merged.config.get_text_config()
    # A decoder with a classification head takes no batch unless it has a padding token.
    rows = ROWS if getattr(config, "pad_token_id", None) is not None else 1
    # Some models keep two positions for padding. One without a limit gets the shortest input.
    positions = getattr(config, "max_position_embeddings", 0) - 2
    length = min(LENGTH, max(4, positions or LENGTH))

    generator = torch.Generator().manual_seed(0)
    low, high = config.vocab_size // 10, config.vocab_size // 2  # clear of the special tokens
    input_ids = torch.randint(low, high, (rows, length), generator=generator)
    added_ids = torch.arange(merged.base_rows, config.vocab_size)[: length // 2]
    input_ids[:, 1 : 1 + len(added_ids)] = added_ids
    eos_id = getattr(config, "eos_token_id", None)
    if isinstance(eos_id, int) and eos_id < config.vocab_size:
        input_ids[:, -1] = eos_id

    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    if merged.model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = input_ids
    return inputs


def _logits(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Run a model, and return its head's outputs, or else the first tensor that it gives."""
    output = model(**inputs)
    if head := registry.of_model_class(type(model).__name__):
        return head.read_output(output).float()
    logits: Tensor = output["logits"] if "logits" in output else output[0]
    return logits.float()


def _load_reference(merged: Merged) -> Any:
    """Loads the base model under its adapter, with transformers and PEFT."""
    config = copy.deepcopy(merged.config)
    vocab_size = 0
    if merged.has_tokenizer:
        vocab_size = config.get_text_config().vocab_size
        config.get_text_config().vocab_size = merged.base_rows
    base, _ = pretrained.load(
        merged.model,
        merged.source.root.folder,
        merged.base_files,
        config,
        dtype=torch.float32,
        trust_remote_code=merged.trust_remote_code,
    )
    if vocab_size > merged.base_rows:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
        for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
            if layer is not None:
                layer.weight[merged.base_rows :] = 0
    with warnings.catch_warnings(action="ignore"):
        adapted = import_peft().PeftModel.from_pretrained(
            base, str(merged.source.folder), torch_device="cpu"
        )
    return adapted.get_base_model().eval()


def _load_reference_by_layer(merged: Merged) -> Any:
    """Returns the base model under its adapter, with each layer in memory only while it runs."""
    layers = lazy.layers_of(merged.model).values()
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    lazy.materialize(weight for weight in merged.model.parameters() if weight not in in_layers)
    for layer in layers:
        layer.register_forward_pre_hook(lambda module, _: lazy.materialize(module.parameters()))
        layer.register_forward_hook(lambda module, *_: lazy.release(module.parameters()))
    return merged.model


def _device_map(merged: Merged) -> dict[str, str]:
    """Returns a device map under which transformers reads each repeated layer only as it runs."""
    model = merged.meta_model()
    layers = lazy.layers_of(model)
    device_map = {}

    def place(name: str, module: torch.nn.Module) -> None:
        prefix = f"{name}." if name else ""
        if name in layers:
            device_map[name] = "disk"
        elif not any(layer.startswith(prefix) for layer in layers):
            device_map[name] = "cpu"
        else:  # it contains layers, so its parts are placed one by one
            parameters = module.named_parameters(recurse=False)
            buffers = module.named_buffers(recurse=False)
            for tensor_name, _ in (*parameters, *buffers):
                device_map[prefix + tensor_name] = "cpu"
            for child_name, child in module.named_children():
                place(prefix + child_name, child)

    place("", model)
    return device_map
