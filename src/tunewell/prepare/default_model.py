"""Chooses the model of a job that names none, by its task, its language and its hardware."""

from tunewell.console import say
from tunewell.data import english
from tunewell.data.sources.hub import RATE_LIMIT_ADVICE
from tunewell.errors import Refused
from tunewell.job import code
from tunewell.job.schema import Compute, Job
from tunewell.job.slurm_gpus import gpus_of
from tunewell.models.loading.source import ModelSource, locate
from tunewell.prepare.sources import OpenSource
from tunewell.tasks import default_models
from tunewell.tasks.base import Task
from tunewell.tasks.default_models import Defaults

# The roles whose cells hold the words that the model reads or writes.
TEXT_ROLES = (
    "text", "text_pair", "prompt", "context", "response", "messages", "anchor", "positive",
    "chosen", "tokens", "question",
)  # fmt: skip
# From this share of texts in other languages, a source needs a multilingual model.
FOREIGN_SHARE = 0.1


def choose(job: Job, task: type[Task], sources: list[OpenSource], on: str | None) -> ModelSource:
    """Write the default model into the job, say why it was chosen, and find its files.

    Args:
        job: A job without a model.
        task: The class that will train.
        sources: The training sources.
        on: The accelerators that `plan` is asked about, if any.
    """
    defaults = _defaults(job, task, sources)
    reasons = [defaults.purpose]
    models = defaults.english
    if defaults.multilingual:
        is_english = all(map(_is_english, sources))
        models = defaults.english if is_english else defaults.multilingual
        reasons.append("in English" if is_english else "in other languages than English")
    job.model = models.small
    if models.small != models.large:
        is_fast, place = (True, f"on {on}") if on else _hardware(job)
        job.model = models.large if is_fast else models.small
        reasons.append(place)
    say(f"Chose model={job.model}, the default for {' '.join(reasons)}.")
    try:
        return locate(job.model)
    except Refused as refusal:
        if RATE_LIMIT_ADVICE in str(refusal):
            raise
        raise Refused(
            f"The job names no model, and its default, {job.model}, is not in the Hub's cache and "
            f"could not be downloaded. Run `hf download {job.model}` with a network, or give a "
            "model's folder as model=FOLDER."
        ) from refusal


def _defaults(job: Job, task: type[Task], sources: list[OpenSource]) -> Defaults:
    """Return the default models for a job, or refuse one that only suits a particular model."""
    roles = {role: names for source in sources for role, names in source.roles.items()}
    defaults = default_models.for_task(task, roles)
    if job.has_resolved_data:
        why = "this run has begun with one. Restore the key in its job.yaml"
    elif job.revision != "main":
        why = "revision belongs to one. Add model=NAME, or remove revision"
    elif "input_ids" in roles:
        why = "token ids suit only one tokenizer. Name its model with model=NAME"
    elif job.data.source_language or job.data.target_language:
        why = "each translation model spells languages in its own way. Add model=NAME"
    elif job.distill and task.head.is_generative:
        why = "a student must have its teacher's tokenizer. Name one with model=NAME"
    elif defaults is None:
        why = f"{code.name_of(str(job.task))} has none for such rows. Add model=NAME"
    else:
        return defaults
    raise Refused(f"model is missing, and no default can be chosen: {why}.")


def _is_english(source: OpenSource) -> bool:
    """Return whether nearly all of a source's texts are in English."""
    names = [name for role in TEXT_ROLES for name in source.roles.get(role, ())]
    if not names:
        return True
    wanted = [name for names_of_role in source.roles.values() for name in names_of_role]
    texts = english.sample_texts(source.rows.chunks(wanted), names)
    return english.foreign_share(texts) < FOREIGN_SHARE


def _hardware(job: Job) -> tuple[bool, str]:
    """Return whether a job will train on a GPU or a TPU, and words that say where it will.

    Only the kind of device counts, so that any number of workers trains the same model. A job for a
    cluster is judged by what it asks for, since this machine may be of another kind.
    """
    device: str = "xla" if job.compute.engine == "xla" else job.compute.device
    if device == "auto" and job.submitted_to:
        gpus = gpus_of(job.slurm).number if job.slurm else job.ray and job.ray.gpus_per_node
        if not gpus:
            return False, f"on a cluster, without {job.submitted_to}.gpus_per_node"
        device = "cuda"
    elif device == "auto":
        device = _device_here(job)
    places = {"cpu": "on a CPU", "mps": "on a Mac", "cuda": "on a GPU", "xla": "on a TPU"}
    return device in ("cuda", "xla"), places[device]


def _device_here(job: Job) -> str:
    """Return the device that one worker would take on this machine, under the job's `env`."""
    from tunewell.hardware import devices, gpus  # They import torch.

    if gpus.needs_new_process(job.env):
        return "cuda" if gpus.count_under(job.env) else "cpu"
    return devices.device_of(Compute())
