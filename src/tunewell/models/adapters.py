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
    for target in lora.targets if lora.targets != [ALL_LINEAR] else ():
        matches = {name for name in names if name == target or name.endswith(f".{target}")}
        if matches & tied:
            raise Refused(
                f"lora.targets: {target} shares its weights with another layer, so an adapter on "
                "it could not be merged. Leave it out, or train every weight."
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
    own = Lora(
        rank=saved["r"],
        alpha=saved["lora_alpha"],
        dropout=saved["lora_dropout"],
        targets=[targets] if isinstance(targets, str) else sorted(targets),
        quantize=lora.quantize,
    )
    given = lora.model_copy(update={"targets": sorted(lora.targets)})
    for key in sorted(lora.model_fields_set):
        if getattr(given, key) not in (getattr(own, key), [ALL_LINEAR]):
            raise Refused(
                f"lora.{key}: {spec.source.name} is an adapter, which trains on with its own "
                f"{key} ({getattr(own, key)}). Remove the key, "
                "or set lora=null to train every weight."
            )
    if spec.added_ids:
        raise Refused(
            f"{spec.source.name} is an adapter, which can't take new tokens. "
            "Start from its base model, or set lora=null to train every weight."
        )
    return own


def _task_type(spec: ModelSpec) -> str:
    if spec.task == "classify":
        return "SEQ_CLS"
    if spec.task == "embed":
        return "FEATURE_EXTRACTION"
    return "SEQ_2_SEQ_LM" if spec.config.is_encoder_decoder else "CAUSAL_LM"


def add(
    model: Any, spec: ModelSpec, lora: Lora, new: set[str], seed: int, added_ids: list[int]
) -> Any:
    """`new` names the weights that the base model lacks, which train and are saved in full."""
    peft = import_peft()
    embeds = spec.task == "embed"  # which never use the pooler
    whole = {name.rpartition(".")[0] for name in new if "pooler" in name and not embeds}
    if spec.task == "classify":
        heads = [(n, m) for n, m in model.named_children() if m is not model.base_model]
        whole = {name for name in whole if name.startswith(f"{model.base_model_prefix}.")}
        whole |= {name for name, module in heads if list(module.parameters())}
    config = peft.LoraConfig(
        task_type=_task_type(spec),
        r=lora.rank,
        lora_alpha=int(alpha) if (alpha := float(lora.alpha or 0)).is_integer() else alpha,
        lora_dropout=lora.dropout,
        target_modules=ALL_LINEAR if lora.targets == [ALL_LINEAR] else lora.targets,
        modules_to_save=sorted(whole) or None,
        trainable_token_indices=_added_rows(model, added_ids),
    )
    fix = "Name other layers in lora.targets"
    with spec.refusing("adapted", fix), warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config, revision=spec.source.commit)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if ".lora_A." in name or ".lora_embedding_B." in name:
                # PEFT's own distributions, seeded by the weight's name, the same on any device.
                generator = torch.Generator().manual_seed(seed_of(seed, name))
                drawn = torch.empty_like(weight, device="cpu")
                if ".lora_A." in name:
                    bound = 1 / math.sqrt(weight.shape[1])
                    weight.copy_(drawn.uniform_(-bound, bound, generator=generator))
                else:
                    weight.copy_(drawn.normal_(generator=generator))
    return model


def _added_rows(model: Any, ids: list[int]) -> dict[str, list[int]] | None:
    if not ids:
        return None
    tables = [model.get_input_embeddings()]
    if (head := model.get_output_embeddings()) is not None and head.weight is not tables[0].weight:
        tables.append(head)
    return {name: ids for name, module in model.named_modules() if module in tables}


def merged(model: Any) -> Any:
    """The base model with the adapter added in, and every weight trainable."""
    with warnings.catch_warnings(action="ignore"):
        return model.merge_and_unload().requires_grad_(True)


def attach(model: Any, spec: ModelSpec) -> Any:
    """Puts a saved adapter on its base model."""
    peft = import_peft()
    saved = read_json(spec.source.folder / "adapter_config.json").get("task_type")
    if saved not in (None, _task_type(spec)):
        raise Refused(
            f"{spec.source.name} is an adapter for another task ({saved}). "
            f"Start from its base model, {spec.source.root.name}."
        )
    if spec.rows > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(spec.rows, mean_resizing=False)
    folder = spec.source.weights()
    with spec.refusing("loaded"), warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(
            model, str(folder), is_trainable=True, torch_device="cpu"
        )
