"""Loads a model's weights and fits it to the job: dropout, vocabulary, labels and adapter."""

import copy
from typing import Any

import torch
from torch import nn

from tunewell.console import say, warn
from tunewell.data.labels.targets import Targets
from tunewell.errors import Refused, listed
from tunewell.job.schema import Job
from tunewell.models import adapters, freezing, generation_config, parts, quantized
from tunewell.models.loading import new_weights, pooling_layer
from tunewell.models.loading.untrained import untrained_chat_tokens
from tunewell.models.spec import ModelSpec
from tunewell.models.weights import completeness, lazy, pretrained, quantization
from tunewell.models.weights.files import weight_files
from tunewell.models.weights.merging import Merged, require_in_adapter
from tunewell.models.weights.stored import Stored

DROPOUT_KEYS = ("dropout", "pdrop", "dropout_prob", "dropout_rate", "drop_path_rate")


def for_training(
    spec: ModelSpec,
    dtype: torch.dtype,
    *,
    job: Job,
    targets: Targets,
    use_dropout: bool = True,
    lazily: bool = False,
    device: str = "cpu",
) -> Any:
    """Load the model as the job trains it, with its labels, new tokens and adapter.

    With `lazily`, the matrices of the repeated layers are left for a sharded engine to materialize.
    """
    lora = job.lora
    seed = job.train.seed
    config = _config(spec, job.train.dropout if use_dropout else 0.0)
    folded_in = lazily and spec.source.base is not None and lora is None
    stored = _stored(spec)
    if stored.files.quantization.is_4bit:
        quantized.require_trainable(spec, stored)
    if lazily:
        model, new = _lazy(spec, dtype, config, folded_in)
    else:
        in_4_bits = bool(lora and lora.quantize)
        model, new = _from_pretrained(spec, stored, dtype, config, in_4_bits, device)
    std = new_weights.std_of(model.config)
    parts.set_vision_training(model, parts.trains_vision(spec.meta_model))
    for name, weight in model.named_parameters():
        if name in new and weight.ndim > 1:
            new_weights.draw(weight, std, seed, name)
    if spec.source.base and not folded_in:
        model = adapters.attach(model, spec)
        if lora is None:
            model = adapters.merge(model)
    _grow_vocabulary(model, spec, seed)
    if pooling_layer.CONFIG_KEY not in spec.head.settings:
        pooling_layer.remove(adapters.core_of(model), spec.source.name, has_adapter=bool(lora))
    spec.head.set_up(adapters.core_of(model), targets, None if spec.source.base else new, seed)
    if spec.head.is_generative:
        adapters.core_of(model).generation_config = generation_config.for_training(spec, job)
    if job.train.freeze is not None:
        _freeze(model, spec, job.train.freeze, new, has_adapter=bool(lora))
    if lora and not spec.source.base:
        if stored.files.has_wrappers:
            warn(
                f"{spec.source.name} was saved from inside a wrapper such as torch.compile, so "
                "plain PEFT can't load it. Run `tunewell merge` before using the adapter elsewhere."
            )
        untrained = _untrained_rows(model, spec)
        if untrained:
            tokens = listed(spec.tokenizer.convert_ids_to_tokens(untrained), 5)
            say(f"The embeddings of {tokens} look untrained, so they train beside the adapter.")
        rows = spec.added_ids + untrained
        model = adapters.add(model, spec, lora, new, seed, rows)
    elif not lora:
        # transformers makes Marian's position tables trainable, although it never saves them.
        for name in parts.idle_weights(model) | completeness.fixed_tables(model):
            model.get_parameter(name).requires_grad_(False)
    spec.head.freeze_fixed_weights(adapters.core_of(model))
    if not use_dropout:  # Some rates are not in the model's config, such as a saved adapter's.
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    return model


def _freeze(
    model: Any, spec: ModelSpec, freeze: int | str, new: set[str], *, has_adapter: bool
) -> None:
    """Apply `train.freeze`, and warn if that keeps chat tokens from being learned."""
    # A saved adapter has trained whatever weights its base model lacks.
    at_random = set() if spec.source.base else new
    freezing.apply(adapters.core_of(model), spec.head, freeze, at_random)
    untrained = [] if has_adapter else _untrained_rows(model, spec)
    if untrained:
        tokens = listed(spec.tokenizer.convert_ids_to_tokens(untrained), 5)
        warn(
            f"The embeddings of {tokens} look untrained, and train.freeze keeps them so. The model "
            "may not learn to end its answers. Remove the key, or add lora={}, which trains them."
        )


def _untrained_rows(model: Any, spec: ModelSpec) -> list[int]:
    """Return the ids of the chat tokens whose embeddings look untrained."""
    if not spec.head.is_generative or spec.config.is_encoder_decoder:
        return []
    never_read = getattr(spec.config, "image_token_id", None)  # an image's features replace it
    template = str(spec.trained_template or spec.tokenizer.chat_template or "")
    untrained = untrained_chat_tokens(model, spec.tokenizer, template)
    return [i for i in untrained if i not in spec.added_ids and i != never_read]


def for_inference(
    spec: ModelSpec, dtype: torch.dtype, *, quantize: bool = False, device: str = "cpu"
) -> Any:
    """Load a trained model, under its adapter if it has one.

    With `quantize` its layers are held in 4 bits, on `device`. Otherwise it is loaded on the CPU,
    and a quantized checkpoint is dequantized.
    """
    model, new = _from_pretrained(spec, _stored(spec), dtype, _config(spec, None), quantize, device)
    if spec.source.base:
        # Not merged: added to bf16 weights, much of an adapter would be rounded away.
        return adapters.attach(model, spec).eval()
    new = spec.head.needed_to_predict(new)
    if new:
        raise Refused(
            f"{spec.source.name} has no trained weights for {listed(sorted(new), 3)}. "
            "Train it first, or name a finished run."
        )
    return model.eval()


def plain_attention(config: Any) -> str | None:
    """Return the attention implementation that a model needs, or None for the default.

    The default kernel of transformers ignores a soft cap on the attention scores.
    """
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def _config(spec: ModelSpec, dropout: float | None) -> Any:
    """Return a copy of the model's config to build it from. A `dropout` replaces all its rates."""
    config = copy.deepcopy(spec.config)
    quantization.remove_from(config)
    if dropout is not None:
        for section in (config, config.get_text_config()):
            for key, value in section.to_dict().items():
                if key.endswith(DROPOUT_KEYS) and type(value) in (int, float):
                    setattr(section, key, dropout)
    if getattr(config.get_text_config(), "output_router_logits", False):
        config.get_text_config().output_router_logits = False  # the network asks when it needs them
    spec.head.adjust_config(config, spec.tokenizer)
    return config


def check_weights(spec: ModelSpec) -> None:
    """Refuse weight files that training would reject, reading only their headers.

    Nothing is downloaded, so a model whose files are not here yet is checked only in part.
    """
    spec.check_weights(may_download=False)
    root = spec.source.root
    files = weight_files(root.folder)
    if not files or not all(file.is_file() for file in files):
        return
    if spec.source.base and not weight_files(spec.source.folder):
        return
    stored = _stored(spec)
    with spec.refusing("loaded"):
        _new_weights(spec, stored)
        if stored.files.quantization.is_4bit:
            quantized.require_trainable(spec, stored)
    if spec.source.base:  # Each of an adapter's weights must match a layer.
        adapters.attach(copy.deepcopy(spec.meta_model), spec)


def _stored(spec: ModelSpec) -> Stored:
    """Open the weight files of the model, or of an adapter's base, downloading them if needed."""
    spec.check_weights()
    with spec.refusing("loaded"):
        return Stored(spec.source.root.folder, spec.meta_model, spec.source.root.name)


def _from_pretrained(
    spec: ModelSpec, stored: Stored, dtype: torch.dtype, config: Any, in_4_bits: bool, device: str
) -> tuple[Any, set[str]]:
    """Load the whole model, and return it with the names of the weights that its files lack.

    `device` matters only for a model in 4 bits.
    """
    root = spec.source.root
    with spec.refusing("loaded"):
        new = _new_weights(spec, stored)
        options = quantized.options(spec, stored, dtype, device) if in_4_bits else {}
        model, report = pretrained.load(
            spec.meta_model,
            stored.folder,
            stored.files,
            config,
            dtype=dtype,
            attn_implementation=plain_attention(config),
            trust_remote_code=spec.trust_remote_code,
            **options,
        )
        # Should transformers read the files differently, no weight may be left at random either.
        unread = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        completeness.new_weights(spec.meta_model, root.name, stored.files, unread, [], new)
    if in_4_bits:
        quantized.prepare(model, dtype)
    model.name_or_path = model.config.name_or_path = root.name
    return model, new


def _lazy(
    spec: ModelSpec, dtype: torch.dtype, config: Any, folded_in: bool
) -> tuple[Any, set[str]]:
    """Build the model with its layers' matrices left on disk, and name its new weights.

    With `folded_in`, the source's adapter is merged into each weight as it is read.
    """
    root = spec.source.root
    with spec.refusing("loaded"):
        merged = Merged(spec.source, spec.trust_remote_code) if folded_in else None
        if merged and spec.head.has_tokenizer:
            config.get_text_config().vocab_size = merged.config.get_text_config().vocab_size
        model = lazy.build(
            lambda: spec.auto_class.from_config(
                config,
                dtype=dtype,
                attn_implementation=plain_attention(config),
                trust_remote_code=spec.trust_remote_code,
            )
        )
        stored = Stored(root.weights(), model, root.name)
        if merged:  # `Merged` has checked the shapes already.
            missing = model.state_dict().keys() - merged.keys()
            new = completeness.new_weights(
                model, root.name, merged, missing, [], spec.head.fresh_weights(spec.meta_model)
            )
        else:
            new = _new_weights(spec, stored)
        lazy.untie(model, stored.broken_ties() + (merged.broken_ties() if merged else []))
        layers = tuple(f"{name}." for name in lazy.layers_of(model))
        lazy.bind(model, merged or stored, lambda name: not name.startswith(layers))
        pretrained.load_generation_config(model, stored.folder)
    model.name_or_path = model.config.name_or_path = root.name
    return model, new


def _new_weights(spec: ModelSpec, stored: Stored) -> set[str]:
    """Name the weights that start at random, and refuse files that lack any others."""
    model = spec.meta_model
    head = spec.head.fresh_weights(spec.meta_model)
    missing = stored.missing()
    mismatched = stored.mismatched()
    if spec.source.base:  # an adapter brings its own head, which may have other labels
        adapters.require_same_head(spec)
        missing |= {name for name, *_ in mismatched if name in head}
        mismatched = [mismatch for mismatch in mismatched if mismatch[0] not in head]
    new = completeness.new_weights(model, stored.name, stored.files, missing, mismatched, head)
    if spec.source.base:
        require_in_adapter(spec.source, model, new)
    return new


@torch.no_grad()
def _grow_vocabulary(model: Any, spec: ModelSpec, seed: int) -> None:
    """Give each added token an embedding near the mean of the others, which disturbs nothing."""
    if not spec.added_ids:
        return
    if spec.needed_rows > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(spec.needed_rows, mean_resizing=False)
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = dict.fromkeys(layer.weight for layer in layers if layer)  # one, if they are tied
    for index, table in enumerate(tables):
        known = table[: min(spec.added_ids)].float()
        mean = known.mean(0)
        std = known.std().item() / 10
        for token in spec.added_ids:
            new_weights.draw(table[token], std, seed, "token", index, token)
            table[token] += mean
