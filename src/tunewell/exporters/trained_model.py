"""Saves a trained model so that plain transformers or PEFT can load it."""

import copy
import warnings
from pathlib import Path

from tunewell.data.labels.targets import Targets
from tunewell.models import sentences
from tunewell.models.generation_config import with_own_stops
from tunewell.models.loading.hidden_packages import hidden_package
from tunewell.models.media.processors import copy_processor_files
from tunewell.models.network import Network
from tunewell.models.spec import ModelSpec
from tunewell.models.weights import lazy, stored
from tunewell.rendering.renderer import Renderer, tokenizer_to_save


def save(
    folder: Path, network: Network, spec: ModelSpec, renderer: Renderer | None, targets: Targets
) -> None:
    """Save the weights or the adapter, with the config, the tokenizer and any processor.

    The `renderer`'s chat template goes into the saved tokenizer, and its stop tokens into the
    generation config. This removes the network's fast paths.
    """
    network.unpatch()
    spec.head.save_targets(network.core, targets)
    core = network.core
    tokenizer = spec.tokenizer
    if getattr(spec.config.get_text_config(), "output_router_logits", False):
        core.config.get_text_config().output_router_logits = True  # Restore the original setting.
    generation = getattr(core, "generation_config", None)
    if generation is not None:
        # transformers refuses to save settings that it loads without complaint, such as a
        # temperature without sampling. They are written below, so that saving can't fail.
        core.generation_config = type(generation)()
    if network.model is core and any(map(lazy.is_lazy, core.parameters())):
        weights = core.state_dict(keep_vars=True)
        names = [name for name in weights if name not in core.all_tied_weights_keys]
        stored.write(
            folder, core, names, lambda name: lazy.read(weights[name]).to(weights[name].dtype)
        )
        core.config.architectures = [type(core).__name__]
        core.config.dtype = core.dtype
        core.config.save_pretrained(folder)
    elif network.model is core:
        # transformers would take seconds to import DeepSpeed, only to see that it wraps nothing.
        with hidden_package("deepspeed"):
            core.save_pretrained(folder)
    else:
        with warnings.catch_warnings(action="ignore"):
            network.model.save_pretrained(folder, save_embedding_layers=False)
        spec.source.root.note_as_base(folder)
        # PEFT saves no label names. Beside a config.json transformers no longer looks for the
        # base model, so only a classifier's adapter gets one.
        if spec.head.saves_targets:
            config = copy.deepcopy(core.config)
            vars(config).pop("quantization_config", None)
            config.architectures = [type(core).__name__]
            if spec.tokenizer is not None:
                config.get_text_config().vocab_size = spec.config.get_text_config().vocab_size
            config.save_pretrained(folder)
    if generation is not None:
        stop_ids = renderer.stop_ids if renderer else []
        generation.eos_token_id = with_own_stops(stop_ids, generation)
        generation.pad_token_id = tokenizer.pad_token_id
        generation._from_model_config = False
        (folder / "generation_config.json").write_text(generation.to_json_string())
    if network.sentence_head is not None:
        sentences.write(folder, spec.sentences, network.sentence_head.state_dict())
    if spec.tokenizer is not None:
        tokenizer_to_save(tokenizer, renderer).save_pretrained(folder)
    copy_processor_files(spec.source, folder)
    if spec.media:
        spec.media.save(folder)
