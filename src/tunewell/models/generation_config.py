"""The generation config that a model is run and saved with."""

from typing import Any

from transformers import GenerationConfig

from tunewell.job.schema import Job
from tunewell.models.spec import ModelSpec


def generation_config(spec: ModelSpec) -> Any:
    """An adapter's comes before its base's."""
    folder = spec.source.folder_with("generation_config.json")
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(spec.config)


def adapt_generation(generation: Any, job: Job) -> None:
    """Notes in a generation config how the job's model is to be asked, and how it answers."""
    if job.data.prompt_prefix or hasattr(generation, "prompt_prefix"):
        generation.prompt_prefix = job.data.prompt_prefix or None
    if job.data.max_target_length:  # a summariser's own lengths suit its own summaries
        generation.max_length, generation.max_new_tokens = job.data.max_target_length + 1, None
        generation.min_length = generation.min_new_tokens = None
        generation.num_beams = job.eval.beams or 1
        if generation.num_beams == 1:  # or transformers would warn of settings without effect
            generation.early_stopping = generation.length_penalty = None


def with_own_stops(stop_ids: list[int], generation: Any) -> list[int]:
    """The template's end tokens, then those of the model's generation config."""
    configured = generation.eos_token_id
    if configured is None:
        configured = []
    elif not isinstance(configured, list):
        configured = [configured]
    return list(dict.fromkeys([*stop_ids, *configured]))
