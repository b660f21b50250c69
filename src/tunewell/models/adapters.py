"""LoRA through PEFT, which is imported only for a job that uses it."""

import math
import re
import warnings
from typing import Any

import torch

from tunewell.console import shell_word, warn
from tunewell.data.order import seed_of
from tunewell.errors import Refused, listed, nearest
from tunewell.files import read_json
from tunewell.job.schema import Lora
from tunewell.models import freezing
from tunewell.models.heads import auto_classes, registry
from tunewell.models.loading.libraries import import_peft
from tunewell.models.parts import ALL_LINEAR, Adaptable, adaptable
from tunewell.models.spec import ModelSpec
from tunewell.models.weights import lazy
from tunewell.models.weights.merging import load_adapter


def core_of(model: Any) -> Any:
    """Return the model of transformers inside a PEFT model, or the model itself if it is plain."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def resolve(lora: Lora, spec: ModelSpec) -> Lora:
    """Return the job's LoRA settings with their defaults filled in, and refuse wrong targets.

    If the model is an adapter already, its own settings are returned.
    """
    if spec.source.base:
        return _inherited(lora, spec)
    model = spec.meta_model
    ties = model.all_tied_weights_keys
    tied = {key.removesuffix(".weight") for key in (*ties, *ties.values())}
    for target in [] if lora.targets == [ALL_LINEAR] else lora.targets:
        matches = adaptable(model, [target])
        if tied.intersection(matches.modules):
            raise Refused(
                f"lora.targets: {target} shares its weights with another layer, so an adapter on "
                "it could not be merged. Leave it out, or set lora=null for full fine-tuning."
            )
        if not matches.modules and not matches.experts:
            everything = adaptable(model, [".*"])
            known = sorted(everything.short_names() + (["experts"] if everything.experts else []))
            raise Refused(
                f"lora.targets: the model has no layer {target}.{nearest(target, known)} "
                f"Give {ALL_LINEAR}, or a list from {listed(known, 20)}."
            )
    adapts_nothing = spec.head.media and _peft_targets(model, spec, lora)["target_modules"] == []
    if adapts_nothing and not freezing.marked(model):  # `train.freeze` has a message of its own.
        raise Refused(f"lora: {spec.source.name} has no linear layers to adapt. Set lora=null.")
    key = _key_against_experts(lora)
    if key and adaptable(model, lora.targets).experts:
        if not adaptable(model, lora.targets).modules:
            raise Refused(f"{key}: PEFT can't adapt experts with it. Remove the key.")
        warn(f"The experts stay frozen, since PEFT can't adapt them with {key}.")
    return lora.model_copy(update={"alpha": lora.alpha or 2.0 * lora.rank})


def _key_against_experts(lora: Lora) -> str | None:
    """Return the job key, if there is one, with which PEFT can't adapt fused experts."""
    if lora.dropout:
        return "lora.dropout"
    return "lora.variant=dora" if lora.variant == "dora" else None


def adapted(lora: Lora, model: Any) -> Adaptable:
    """Return the names of the modules and fused expert weights that get the job's adapter."""
    parts = adaptable(model, lora.targets)
    frozen = freezing.marked_weights(model)
    modules = [name for name in parts.modules if f"{name}.weight" not in frozen]
    experts = [name for name in parts.experts if name not in frozen]
    return Adaptable(modules, [] if _key_against_experts(lora) else experts)


def count(lora: Lora, spec: ModelSpec) -> int:
    """Estimate how many weights the job's adapter has."""
    model = spec.meta_model
    parts = adapted(lora, model)
    widths = sum(sum(model.get_submodule(name).weight.shape) for name in parts.modules)
    for name in parts.experts:
        experts, *matrix = model.get_parameter(name).shape
        widths += experts * sum(matrix)
    return min(lora.rank * (widths or spec.size.widths), spec.size.weights - 1)


def adapts_output_layer(lora: Lora | None, spec: ModelSpec) -> bool:
    """Return whether the job's LoRA targets name the language model's output layer."""
    head = spec.meta_model.get_output_embeddings()
    names = [name for name, module in spec.meta_model.named_modules() if module is head]
    return bool(lora and names and f".{names[0]}".endswith(tuple(f".{t}" for t in lora.targets)))


def _inherited(lora: Lora, spec: ModelSpec) -> Lora:
    """Return a saved adapter's own settings, and refuse a job that asks for others."""
    saved = read_json(spec.source.folder / "adapter_config.json")
    targets = saved["target_modules"] or []
    targets = [targets] if isinstance(targets, str) else sorted(targets)
    variants = [name for name in ("dora", "rslora") if saved.get(f"use_{name}")]
    stored = Lora(
        rank=saved["r"],
        alpha=saved["lora_alpha"],
        dropout=saved["lora_dropout"],
        targets=targets + sorted(saved.get("target_parameters") or []),
        variant=(variants or ["plain"])[0],  # type: ignore[arg-type]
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
    """Put a new LoRA adapter on the model, and return the PEFT model.

    `new` names the weights that the base model lacks, and `added_ids` the tokens whose rows it
    lacks or has never trained. Both train, and are saved in full.
    """
    peft = import_peft()
    alpha = float(lora.alpha or 0)
    has_towers = spec.auto_class.__name__ == auto_classes.MULTIMODAL
    has_task_type = not has_towers and spec.head.is_known_to_peft
    config = peft.LoraConfig(
        # Without a task PEFT notes the model's class, and its auto classes then load that one.
        task_type=spec.task_type if has_task_type else None,
        r=lora.rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        rank_pattern=dict(lora.other_ranks),
        alpha_pattern={name: alpha * rank / lora.rank for name, rank in lora.other_ranks.items()},
        lora_dropout=lora.dropout,
        use_dora=lora.variant == "dora",
        use_rslora=lora.variant == "rslora",
        **_peft_targets(model, spec, lora),
        modules_to_save=spec.head.trained_in_full(model, new) or None,
        trainable_token_indices=_added_rows(model, added_ids),
    )
    fix = "Name other layers in lora.targets"
    with spec.refusing("adapted", fix), warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config, revision=spec.source.commit)
    _seed_adapter(model, seed)
    _start_magnitudes(model)
    return model


def _peft_targets(model: Any, spec: ModelSpec, lora: Lora) -> dict[str, Any]:
    """Return PEFT's arguments that select exactly the job's target layers, in a short form."""
    parts = adapted(lora, model)
    whole = tuple(f"{name}." for name in spec.head.trained_in_full(model, set()))
    modules = [name for name in parts.modules if not f"{name}.".startswith(whole)]
    targets: list[str] | str = modules
    # Beside fused experts, PEFT would take a short name such as down_proj to mean theirs too.
    if not adaptable(model, [ALL_LINEAR]).experts:
        targets = _shorten(modules, {name for name, _ in model.named_modules()} - set(modules))
    experts = sorted({".".join(name.split(".")[-2:]) for name in parts.experts})
    if len(adaptable(model, experts).experts) > len(parts.experts):  # Some layers aren't targets.
        experts = parts.experts
    return {"target_modules": targets, "target_parameters": experts or None}


def _shorten(names: list[str], others: set[str]) -> list[str] | str:
    """Return a short `target_modules` value that matches all `names` and none of `others`.

    It is the first of these that does so: the names' last parts, a regular expression, or the full
    names.
    """
    endings = {name.rpartition(".")[2] for name in names}
    if not any(name.rpartition(".")[2] in endings for name in others):
        return sorted(endings)
    patterns = [re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name)) for name in names]
    pattern = "|".join(dict.fromkeys(patterns))
    return names if any(re.fullmatch(pattern, name) for name in others) else pattern


@torch.no_grad()
def _start_magnitudes(model: Any) -> None:
    """Initialize DoRA's magnitudes from the norms of weights that are still on disk.

    Such lazy weights hold zeros as placeholders, and PEFT has taken the norms of those zeros.
    """
    for layer in model.modules():
        if "default" in getattr(layer, "lora_magnitude_vector", ()) and lazy.is_lazy(layer.weight):
            weight = lazy.read(layer.weight).float()
            lengths = weight.norm(dim=0 if layer.fan_in_fan_out else 1)
            layer.lora_magnitude_vector["default"].weight.copy_(lengths)


@torch.no_grad()
def _seed_adapter(model: Any, seed: int) -> None:
    """Initialize the adapter's weights as PEFT does, but seed each one by its name."""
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
    """Return PEFT's `trainable_token_indices`, which trains these tokens' embedding rows."""
    if not ids:
        return None
    tables = [model.get_input_embeddings()]
    head = model.get_output_embeddings()
    if head is not None and head.weight is not tables[0].weight:
        tables.append(head)
    return {name: ids for name, module in model.named_modules() if module in tables}


def merge(model: Any) -> Any:
    """Add an adapter into its base model, and return that with all its weights trainable."""
    with warnings.catch_warnings(action="ignore"):
        return model.merge_and_unload().requires_grad_(True)


def require_same_head(spec: ModelSpec) -> None:
    """Refuse an adapter that was trained for another kind of task than the job's."""
    saved = registry.task_type_of(read_json(spec.source.folder / "adapter_config.json"))
    if saved not in (None, spec.task_type):
        raise Refused(
            f"{spec.source.name} is an adapter for another task ({saved}). Run `tunewell merge "
            f"{shell_word(spec.source.name)}` and start from the result, or start from its base "
            f"model, {spec.source.root.name}."
        )


def attach(model: Any, spec: ModelSpec) -> Any:
    """Put the saved adapter of `spec` on its base model, and return the PEFT model."""
    require_same_head(spec)
    if spec.rows and spec.rows > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(spec.rows, mean_resizing=False)
    with spec.refusing("loaded"):
        return load_adapter(model, spec.source, is_trainable=True)
