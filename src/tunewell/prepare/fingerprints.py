"""Fingerprints of what a resumed run reads again, so that a changed file or model is refused.

A run is held only to the fingerprints that it has stored. So a new key leaves older runs
resumable, while the way in which an existing key is computed must not change.
"""

import json
from contextlib import suppress
from pathlib import Path

import xxhash

from tunewell.data.encoding import text_hash
from tunewell.data.media import kinds
from tunewell.data.media.base import Media
from tunewell.errors import Refused
from tunewell.job import code
from tunewell.job.paths import TEMPLATES
from tunewell.job.schema import Job
from tunewell.job.values import BUILT_IN_REWARD
from tunewell.models.loading.source import ModelSource
from tunewell.prepare.inputs import Inputs
from tunewell.tasks.base import Task, has_reference

SETTINGS = " settings"  # ends the key of the fingerprint of a model's configuration and tokenizer
REFERENCE = "reference"
SETTINGS_FILES = (
    "config.json", "adapter_config.json", "generation_config.json", "*processor_config.json",
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.*", "merges.txt", "*.model", "*.spm", "chat_template.*",
)  # fmt: skip
# These change when a model is moved or saved again, and don't affect what it computes.
INCIDENTAL_KEYS = (
    "_name_or_path", "name_or_path", "base_model_name_or_path", "transformers_version"
)  # fmt: skip


def of_inputs(inputs: Inputs, task: Task) -> dict[str, str]:
    """Return a hash of each data file and model that decides the run's result, by job key."""
    job = inputs.job
    fingerprints = {
        f"data.{split}": " ".join(source.rows.fingerprint for source in sources)
        for split, sources in inputs.sources.items()
    }
    if inputs.corpus:
        fingerprints["data.corpus"] = inputs.corpus.fingerprint
    if job.data.template not in TEMPLATES:  # it is a file
        template = (task.renderer or task.tokenizer).chat_template
        fingerprints["data.template"] = f"{text_hash(str(template)):x}"

    # Frozen weights are in no checkpoint: LoRA's base, a multimodal model's unused towers, and
    # those of `train.freeze`.
    config = task.spec.config
    has_towers = config.get_text_config() is not config and not config.is_encoder_decoder
    has_frozen_weights = job.lora or has_towers or job.train.freeze is not None
    base = inputs.model.root.fingerprint() if has_frozen_weights else None
    if base:
        fingerprints["model"] = base
    fingerprints["model" + SETTINGS] = _of_settings(inputs.model)
    if has_reference(task) or (job.grpo and job.grpo.kl):
        fingerprints[REFERENCE] = _of_weights(inputs.model)
    if inputs.teacher:
        teacher = inputs.teacher
        fingerprints["distill.teacher"] = teacher.commit or teacher.fingerprint() or ""
        fingerprints["distill.teacher" + SETTINGS] = _of_settings(teacher)
        if teacher.base:
            fingerprints["distill.teacher's base"] = _of_weights(teacher.base)
    for key, name in _reward_models(job).items():
        from tunewell.tasks.grpo.learned_reward import locate_reward_model  # It imports torch.

        source = locate_reward_model(name)
        fingerprints[key] = _of_weights(source)
        fingerprints[key + SETTINGS] = _of_settings(source)
    return fingerprints


def media_key(split: str, kind: Media) -> str:
    """Return the key under which a run stores the fingerprint of a split's files of media."""
    return f"data.{split} {kind.plural}"


def media_kind_of(key: str) -> Media | None:
    """Return the kind of media that a fingerprint's key is for, or None for any other key."""
    return next((kind for kind in kinds.KINDS if key.endswith(f" {kind.plural}")), None)


def require_unchanged(inputs: Inputs, now: dict[str, str], expected: dict[str, str]) -> None:
    """Refuse the run if any of the `expected` fingerprints is different `now`."""
    for key, fingerprint in expected.items():
        if now.get(key) != fingerprint:
            raise Refused(
                f"{_describe(inputs, key)} has changed since the run began. "
                "Restore it to resume, or train a new run."
            )


def _describe(inputs: Inputs, key: str) -> str:
    """Name what a fingerprint was taken of, as the subject of a sentence."""
    names = _reward_models(inputs.job)
    for split, sources in inputs.sources.items():
        names[f"data.{split}"] = ", ".join(source.rows.title for source in sources)
    names["data.template"] = str(inputs.job.data.template)
    names["model"] = inputs.model.root.name
    if inputs.corpus:
        names["data.corpus"] = inputs.corpus.title
    if inputs.teacher:
        names["distill.teacher"] = inputs.teacher.name
        names["distill.teacher's base"] = inputs.teacher.root.name

    if key == REFERENCE:
        return f"model ({inputs.model.name}), which is the run's reference model,"
    if kind := media_kind_of(key):
        split = key.removesuffix(f" {kind.plural}")
        return f"{kind.one.capitalize()} of {names.get(split)}"
    if key.endswith(SETTINGS):
        key = key.removesuffix(SETTINGS)
        name = inputs.model.name if key == "model" else names.get(key)
        return f"The configuration or the tokenizer of {key} ({name})"
    return f"{key} ({names.get(key)})"


def _reward_models(job: Job) -> dict[str, str]:
    """Return the reward models' names. The keys hold no path, since a run may be moved."""
    rewards = job.grpo.rewards if job.grpo else []
    return {
        f"grpo.rewards[{index}]": reward
        for index, reward in enumerate(rewards)
        if not BUILT_IN_REWARD.fullmatch(reward) and not code.is_reference(reward)
    }


def _of_weights(source: ModelSource) -> str:
    """Fingerprint a model's weights, and for an adapter those of its base model too."""
    own = source.commit or source.fingerprint() or ""
    if source.base:
        return f"{own} {_of_weights(source.base)}"
    return own


def _of_settings(source: ModelSource) -> str:
    """Fingerprint a local model's configuration and tokenizer. On the Hub a commit pins them."""
    digest = xxhash.xxh3_128()
    for part in (source, source.base):
        if part is None or part.commit:
            continue
        files = {file for pattern in SETTINGS_FILES for file in part.folder.glob(pattern)}
        for file in sorted(filter(Path.is_file, files)):
            digest.update(file.name.encode())
            digest.update(_content(file))
    return digest.hexdigest()


def _content(file: Path) -> bytes:
    """Return a file's bytes, or for a configuration its settings in a fixed form."""
    content = file.read_bytes()
    if file.name.endswith("config.json"):
        with suppress(ValueError, AttributeError):  # loading the model reports a damaged file
            settings = json.loads(content).items()
            kept = {key: value for key, value in settings if key not in INCIDENTAL_KEYS}
            return json.dumps(kept, sort_keys=True).encode()
    return content
