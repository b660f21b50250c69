"""LoRA through PEFT, which is imported only for a job that uses it."""

import math
import warnings
from typing import Any

import torch

from tunewell.data.order import seed_of
from tunewell.errors import Refused, listed, nearest
from tunewell.files import read_json
from tunewell.job.schema import Lora
from tunewell.models.libraries import import_peft
from tunewell.models.spec import ModelSpec
from tunewell.models.weights.merging import load_adapter

ALL_LINEAR = "all-linear"


def core_of(model: Any) -> Any:
    """The transformers model, with any adapter's layers inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def settle(lora: Lora, spec: ModelSpec) -> Lora:
    """Fills in the defaults and checks the targets. An earlier adapter keeps its own settings."""
    if spec.source.base:
        return _inherited(lora, spec)
    names = [name for name, m in spec.meta_model.named_modules() if _is_matrix(m)]
    ties = spec.meta_model.all_tied_weights_keys
    tied = {key.removesuffix(".weight") for key in (*ties, *ties.values())}
    endings = sorted({name.rpartition(".")[2] for name in names})
    named_targets = [] if lora.targets == [ALL_LINEAR] else lora.targets
    for target in named_targets:
        matches = {name for name in names if name == target or name.endswith(f".{target}")}
        if matches & tied:
            raise Refused(
                f"lora.targets: {target} shares its weights with another layer, so an adapter on "
                "it could not be merged. Leave it out, or set lora=null for full fine-tuning."
            )
        if not matches:
            raise Refused(
                f"lora.targets: the model has no layer {target}.{nearest(target, endings)} "
                f"Give {ALL_LINEAR}, or a list from {listed(endings, 20)}."
            )
    return lora.model_copy(update={"alpha": lora.alpha or 2.0 * lora.rank})


def count(lora: Lora, spec: ModelSpec) -> int:
    """About how many weights the adapter has."""
    endings = tuple(f".{target}" for target in lora.targets)
    named = [m for n, m in spec.meta_model.named_modules() if f".{n}".endswith(endings)]
    widths = sum(sum(module.weight.shape) for module in filter(_is_matrix, named))
    return min(lora.rank * (widths or spec.size.widths), spec.size.weights - 1)


def adapts_output_layer(lora: Lora | None, spec: ModelSpec) -> bool:
    head = spec.meta_model.get_output_embeddings()
    names = [name for name, module in spec.meta_model.named_modules() if module is head]
    return bool(lora and names and f".{names[0]}".endswith(tuple(f".{t}" for t in lora.targets)))


def _is_matrix(module: torch.nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def _inherited(lora: Lora, spec: ModelSpec) -> Lora:
    saved = read_json(spec.source.folder / "adapter_config.json")
    targets = saved["target_modules"]
    stored = Lora(
        rank=saved["r"],
        alpha=saved["lora_alpha"],
        dropout=saved["lora_dropout"],
        targets=[targets] if isinstance(targets, str) else sorted(targets),
        quantize=lora.quantize,
    )
    given = lora.model_copy(update={"targets": sorted(lora.targets)})
    for key in sorted(lora.model_fields_set):
        if getattr(given, key) not in (getattr(stored, key), [ALL_LINEAR]):
            raise Refused(
                f"lora.{key}: {spec.source.name} is an adapter, which trains on with its own "
                f"{key} ({getattr(stored, key)}). Remove the key, "
                "or set lora=null for full fine-tuning."
            )
    if spec.added_ids:
        raise Refused(
            f"{spec.source.name} is an adapter, which can't take new tokens. "
            "Start from its base model, or set lora=null for full fine-tuning."
        )
    return stored


def add(
    model: Any, spec: ModelSpec, lora: Lora, new: set[str], seed: int, added_ids: list[int]
) -> Any:
    """`new` names the weights that the base model lacks, which train and are saved in full."""
    peft = import_peft()
    alpha = float(lora.alpha or 0)
    config = peft.LoraConfig(
        task_type=spec.head.peft_task_type(spec.config),
        r=lora.rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        lora_dropout=lora.dropout,
        target_modules=ALL_LINEAR if lora.targets == [ALL_LINEAR] else lora.targets,
        modules_to_save=_trained_in_full(model, spec, new) or None,
        trainable_token_indices=_added_rows(model, added_ids),
    )
    fix = "Name other layers in lora.targets"
    with spec.refusing("adapted", fix), warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config, revision=spec.source.commit)
    _seed_adapter(model, seed)
    return model


def _trained_in_full(model: Any, spec: ModelSpec, new: set[str]) -> list[str]:
    """A classifier's head, and a pooler that the base model lacks."""
    if spec.head.output == "embedding":  # which never passes through the pooler
        return []
    poolers = {name.rpartition(".")[0] for name in new if "pooler" in name}
    if spec.head.output != "pooled":
        return sorted(poolers)
    in_body = {name for name in poolers if name.startswith(f"{model.base_model_prefix}.")}
    beside_body = {
        name
        for name, module in model.named_children()
        if module is not model.base_model and list(module.parameters())
    }
    return sorted(in_body | beside_body)


@torch.no_grad()
def _seed_adapter(model: Any, seed: int) -> None:
    """Draws from PEFT's own distributions, seeded by the weight's name, alike on any device."""
    for name, weight in model.named_parameters():
        if ".lora_A." not in name and ".lora_embedding_B." not in name:
            continue
        generator = torch.Generator().manual_seed(seed_of(seed, name))
        drawn = torch.empty_like(weight, device="cpu")
        if ".lora_A." in name:
            bound = 1 / math.sqrt(weight.shape[1])
            weight.copy_(drawn.uniform_(-bound, bound, generator=generator))
        else:
            weight.copy_(drawn.normal_(generator=generator))


def _added_rows(model: Any, ids: list[int]) -> dict[str, list[int]] | None:
    if not ids:
        return None
    tables = [model.get_input_embeddings()]
    head = model.get_output_embeddings()
    if head is not None and head.weight is not tables[0].weight:
        tables.append(head)
    return {name: ids for name, module in model.named_modules() if module in tables}


def merge(model: Any) -> Any:
    """Adds the adapter into its base model, all of whose weights become trainable."""
    with warnings.catch_warnings(action="ignore"):
        return model.merge_and_unload().requires_grad_(True)


def attach(model: Any, spec: ModelSpec) -> Any:
    """Puts a saved adapter on its base model."""
    saved = read_json(spec.source.folder / "adapter_config.json").get("task_type")
    if saved not in (None, spec.head.peft_task_type(spec.config)):
        raise Refused(
            f"{spec.source.name} is an adapter for another task ({saved}). "
            f"Start from its base model, {spec.source.root.name}."
        )
    if spec.rows > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(spec.rows, mean_resizing=False)
    with spec.refusing("loaded"):
        return load_adapter(model, spec.source, is_trainable=True)
