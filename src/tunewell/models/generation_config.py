"""The generation config that a model is run and saved with.

Many published configs adjust the logits, with a repetition penalty or a ban on repeated n-grams.
Those settings were chosen for the base model's own task. A tuned model has learned what to
generate, repetitions included, so tunewell leaves them out when it generates or saves a model.
"""

from typing import Any

import torch
from transformers import GenerationConfig

from tunewell.console import warn
from tunewell.job.schema import Job
from tunewell.models import languages
from tunewell.models.spec import ModelSpec

MAX_NEW_TOKENS = 256
# These keys hold the tokens with which a completion starts and ends.
_FRAMING = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# These are defaults for other programs. None of them changes which token greedy decoding chooses.
_DEFAULTS = (
    "max_length", "max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p",
    "use_cache",
)  # fmt: skip


def generation_config(spec: ModelSpec) -> Any:
    """Read a model's saved generation config. An adapter's own comes before its base model's."""
    folder = spec.source.folder_with("generation_config.json")
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(spec.config)


def for_inference(spec: ModelSpec, job: Job) -> Any:
    """Return the model's saved generation config, with the job's beams and target language."""
    config = generation_config(spec)
    config.num_beams = job.eval.beams or config.num_beams or 1
    if languages.has_language_codes(spec):
        languages.set_languages(spec, job.data)
        languages.require_for_inference(spec, job.data)
        _start_as_targets_do(config, spec)
    elif job.data.target_language:
        warn(f"{spec.source.name} has no language codes, so the languages only choose the columns.")
    return config


def for_training(spec: ModelSpec, job: Job) -> Any:
    """Return the generation config that a run evaluates its model with, and saves beside it."""
    saved = generation_config(spec)
    config = without_adjustments(saved)
    for key in _DEFAULTS:
        setattr(config, key, getattr(saved, key, None))
    if job.data.prompt_prefix:
        config.prompt_prefix = job.data.prompt_prefix
    if spec.config.is_encoder_decoder:
        _start_as_targets_do(config, spec)
        config.num_beams = job.eval.beams or 1
    if job.data.max_target_length:  # A base summariser's saved length suits only its own summaries.
        config.max_length = job.data.max_target_length + 1
        config.max_new_tokens = None
    return config


def default_max_new_tokens(spec: ModelSpec, config: Any) -> int:
    """Return the length at which `predict` and evaluation cut a completion off by default."""
    if spec.config.is_encoder_decoder:
        return max(MAX_NEW_TOKENS, (config.max_length or 0) - 1)
    return MAX_NEW_TOKENS


def without_adjustments(config: Any) -> Any:
    """Return a generation config with only the start, end and padding tokens of `config`.

    It has no repetition penalty or the like, so generation follows the model's own probabilities.
    """
    keys = (*_FRAMING, "forced_bos_token_id")
    return GenerationConfig(**{key: getattr(config, key, None) for key in keys})


def with_own_stops(stop_ids: list[int], generation: Any) -> list[int]:
    """Return the template's stop tokens, followed by those of the model's generation config."""
    configured = generation.eos_token_id
    if configured is None:
        configured = []
    elif not isinstance(configured, list):
        configured = [configured]
    return list(dict.fromkeys([*stop_ids, *configured]))


def _start_as_targets_do(config: Any, spec: ModelSpec) -> None:
    """Make an encoder-decoder's completions begin with the tokens that begin a training target.

    The decoder's first input is whatever the model puts there when it shifts its labels: mBART
    moves the language code to the front. A token that the tokenizer puts before every target, such
    as NLLB's language code or BART's <s>, is then forced.
    """
    tokenizer = spec.tokenizer
    framed = tokenizer(text_target="a")["input_ids"]
    bare = tokenizer(text_target="a", add_special_tokens=False)["input_ids"]
    config.forced_bos_token_id = framed[0] if framed[: len(bare)] != bare else None
    shift = getattr(spec.meta_model, "prepare_decoder_input_ids_from_labels", None)
    if shift:
        config.decoder_start_token_id = int(shift(torch.tensor([framed]))[0, 0])
    elif getattr(spec.config, "decoder_start_token_id", None) is not None:
        config.decoder_start_token_id = spec.config.decoder_start_token_id
