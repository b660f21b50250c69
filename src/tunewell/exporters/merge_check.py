"""Compares a merged model, as plain transformers loads it, with its base under the adapter.

Both compute in fp32, so what differs is the merge and its one rounding.
"""

import copy
import gc
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewell.errors import Failed, listed
from tunewell.hardware import machine
from tunewell.models.libraries import import_peft
from tunewell.models.weights import lazy
from tunewell.models.weights.merging import Merged

# Of the largest logit.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
ROWS, LENGTH = 2, 32


def fits(merged: Merged) -> bool:
    return (
        sum(4 * weight.numel() for weight in merged.model.parameters()) < machine.free_memory() / 2
    )


@torch.no_grad()
def difference(folder: Path, merged: Merged, whole: bool) -> tuple[float, float]:
    """The largest difference between the two models' logits, and the largest logit."""
    inputs = _inputs(merged)
    expected = _outputs(_adapted(merged) if whole else _adapted_by_layer(merged), inputs)
    lazy.release(merged.model.parameters())
    gc.collect()
    with tempfile.TemporaryDirectory(dir=folder) as spill:
        places = {} if whole else {"device_map": _on_disk(merged), "offload_folder": spill}
        model, report = merged.auto_class.from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=merged.trust_remote_code,
            use_kernels=False,
            output_loading_info=True,
            **places,
        )
        if lost := [name for name in report["missing_keys"] if name in merged]:
            raise Failed(f"transformers finds no {listed(lost, 3)} in the merged model.")
        found = _outputs(model.eval(), inputs)
    return float((found - expected).abs().max()), float(expected.abs().max())


def _inputs(merged: Merged) -> dict[str, Tensor]:
    """Seeded tokens, among them those that the adapter has added."""
    config = merged.config.get_text_config()
    rows = ROWS if getattr(config, "pad_token_id", None) is not None else 1
    length = min(LENGTH, max(4, getattr(config, "max_position_embeddings", 0) - 2 or LENGTH))
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(
        config.vocab_size // 10, config.vocab_size // 2, (rows, length), generator=generator
    )
    added = torch.arange(merged.base_rows, config.vocab_size)[: length // 2]
    ids[:, 1 : 1 + len(added)] = added
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        ids[:, -1] = end
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return inputs | ({"decoder_input_ids": ids} if merged.model.config.is_encoder_decoder else {})


def _outputs(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    logits: Tensor = model(**inputs)[0]
    return logits.float()


def _adapted(merged: Merged) -> Any:
    """By plain transformers and PEFT."""
    config = copy.deepcopy(merged.config)
    rows, config.get_text_config().vocab_size = (
        config.get_text_config().vocab_size,
        merged.base_rows,
    )
    base = merged.auto_class.from_pretrained(
        merged.source.root.folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        trust_remote_code=merged.trust_remote_code,
    )
    if rows > merged.base_rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
        for layer in filter(None, (base.get_input_embeddings(), base.get_output_embeddings())):
            layer.weight[merged.base_rows :] = 0
    with warnings.catch_warnings(action="ignore"):
        adapted = import_peft().PeftModel.from_pretrained(
            base, str(merged.source.folder), torch_device="cpu"
        )
    return adapted.get_base_model().eval()


def _adapted_by_layer(merged: Merged) -> Any:
    layers = lazy.layers_of(merged.model).values()
    inside = {weight for layer in layers for weight in layer.parameters()}
    lazy.materialize(weight for weight in merged.model.parameters() if weight not in inside)
    for layer in layers:
        layer.register_forward_pre_hook(lambda module, _: lazy.materialize(module.parameters()))
        layer.register_forward_hook(lambda module, *_: lazy.release(module.parameters()))
    return merged.model


def _on_disk(merged: Merged) -> dict[str, str]:
    """A device map under which transformers reads each repeated layer only as it runs."""
    model = merged.meta_model()
    layers, places = lazy.layers_of(model), {}

    def place(name: str, module: torch.nn.Module) -> None:
        prefix = f"{name}." if name else ""
        if name in layers or not any(layer.startswith(prefix) for layer in layers):
            places[name] = "disk" if name in layers else "cpu"
            return
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        places.update({prefix + leaf: "cpu" for leaf, _ in own})
        for child, inner in module.named_children():
            place(prefix + child, inner)

    place("", model)
    return places
