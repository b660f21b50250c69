"""Lists a stored job's "effects": all that it would do beyond training or running a model.

Examples are executing code, reading files outside the run, and uploading. `consent` decides which
of them are allowed.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewell.data.encoding import text_hash
from tunewell.job import code, secrets, stored, text
from tunewell.job.paths import names_model
from tunewell.job.schema import SOURCES, Job
from tunewell.runs import moves
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import SlurmJob

# The top-level keys that hold only data, but for the code and the files that they may name.
# Any other key counts as an effect, so that a new one is safe until it is listed here.
PLAIN_KEYS = {
    "version", "name", "output", "task", "model", "revision", "data", "lora", "distill", "grpo",
    "train", "eval", "save", "compute", "trial",
}  # fmt: skip
# These only say how much of a cluster is used, or how a run is filed in a tracker.
PLAIN_SETTINGS = {
    "slurm.nodes", "slurm.gpus_per_node", "slurm.cpus_per_node", "slurm.memory", "slurm.time",
    "slurm.requeues", "slurm.save_ahead", "ray.nodes", "ray.gpus_per_node", "ray.cpus_per_node",
    "ray.restarts", "track.tensorboard", "track.experiment",
    "env.OMP_NUM_THREADS", "env.MKL_NUM_THREADS", "env.CUDA_VISIBLE_DEVICES", "env.NCCL_DEBUG",
    "env.TOKENIZERS_PARALLELISM", "env.PYTORCH_CUDA_ALLOC_CONF", "env.PYTORCH_ALLOC_CONF",
}  # fmt: skip
# What a setting does, by its key or else by its section.
ACTIONS = {
    "env": "set this environment variable",
    "slurm.setup": "run these shell lines",
    "slurm.container": "start this container",
    "slurm": "give Slurm this setting",
    "ray.cluster": "send the job and your tokens to this cluster",
    "ray.pass_env": "send these variables of your shell to the cluster",
    "ray": "give Ray this setting",
    "track.registered_name": "register the model under this name",
    "track.rows": "send the run's rows to MLflow",
    "track": "send the run to this tracker, with your login",
    "hub": "upload the model to the Hub, with your token",
}
REMOTE_FOLDER = "the folder in ray.json"
MERGE_ORDER = "the merge in setup.json"
ALL_BUT_DATA = (*(key for key in Job.model_fields if key != "data"), REMOTE_FOLDER, MERGE_ORDER)


@dataclass(frozen=True)
class Effect:
    """One side effect that a stored run asks for, and that needs the user's approval.

    Args:
        key: The job key that asks for it, or else its place in the run's folder.
        value: The key's value.
        action: What would be done, as in "run these shell lines".
    """

    key: str
    value: Any
    action: str

    def is_under(self, *sections: str) -> bool:
        """Return whether the effect's key is one of `sections`, or lies inside one of them."""
        return any(f"{self.key}.".startswith(f"{section}.") for section in sections)

    def __str__(self) -> str:
        value = secrets.hide_setting(self.key, self.value)
        return f"{self.action} ({self.key}: {value!r})"


def of(job: Job, folder: RunFolder) -> list[Effect]:
    """Return the side effects that a job, and the other files in its run's folder, ask for."""
    return [*_code(job), *_settings(job), *_files(job, folder), *of_records(job, folder)]


def is_harmless(effect: Effect, job: Job, folder: RunFolder) -> bool:
    """Return whether a side effect needs no approval from the user.

    That holds if it would change nothing, or would only read data that the run's sender had too.
    """
    section, _, name = effect.key.partition(".")
    if section == "env":
        return os.environ.get(name) == effect.value
    if section != "data":
        return False
    if not any(map(stored.exists, effect.value)):
        return True
    if name == "template":
        return _is_template(Path(effect.value[0]), folder)
    return name in SOURCES and moves.is_vouched_for(job, name, folder)


def _is_template(file: Path, folder: RunFolder) -> bool:
    """Return whether a file is a chat template, by its suffix or by the run's recorded hash.

    The recorded hash also covers `data.template_args`, so the file alone can't always match it.
    """
    if file.suffix in (".jinja", ".jinja2", ".j2"):
        return True
    with suppress(OSError, UnicodeError):
        fingerprint = f"{text_hash(file.read_text(encoding='utf-8-sig')):x}"
        return fingerprint == moves.fingerprints_of(folder).get("data.template")
    return False


def _code(job: Job) -> Iterator[Effect]:
    for key, reference in code.references_in(job):
        if code.names_file(reference):
            yield Effect(key, reference, "execute this code")
    if job.trust_remote_code:
        models = [job.model]
        if job.distill:
            models.append(job.distill.teacher)
        if job.grpo:
            models += filter(names_model, job.grpo.rewards)
        yield Effect("trust_remote_code", ", ".join(models), "execute these models' own code")


def _settings(job: Job) -> Iterator[Effect]:
    if job.slurm:
        yield Effect("slurm", True, "submit a job to Slurm")
    settings = job.model_dump(exclude={*PLAIN_KEYS, "trust_remote_code"}, exclude_defaults=True)
    for key, value in text.flat(settings):
        is_off = value is False and key.startswith("track.")
        if key not in PLAIN_SETTINGS and not is_off:
            parts = key.split(".")
            action = ACTIONS.get(".".join(parts[:2])) or ACTIONS.get(parts[0], "apply this setting")
            yield Effect(key, value, action)


def _files(job: Job, folder: RunFolder) -> Iterator[Effect]:
    paths: dict[str, list[Any]] = {"template": [job.data.template], "labels": [job.data.labels]}
    for split in SOURCES:
        paths[split] = [path for source in job.data.sources(split) for path in source.path]
    action = "read data that has changed since the run began, or that has no fingerprint"
    run = os.path.normpath(folder.path.absolute())
    for name, values in paths.items():
        files = [Path(value) for value in values if isinstance(value, str)]
        outside = [str(f) for f in files if f.is_absolute() and not f.is_relative_to(run)]
        if outside:
            yield Effect(f"data.{name}", outside, action)


def of_remote_folder(path: str) -> Effect:
    """Return the side effect of resuming a run whose real folder is `path` on a Ray cluster."""
    return Effect(REMOTE_FOLDER, path, "run the job that lies in this folder of the cluster")


def of_slurm_job(slurm_job: SlurmJob) -> Effect:
    """Return the side effect of cancelling the Slurm job that a run's slurm.json names."""
    return Effect("slurm.json", [slurm_job.job_id, slurm_job.cluster], "cancel this Slurm job")


def of_records(job: Job, folder: RunFolder) -> Iterator[Effect]:
    """Yield the side effects that a run's files other than job.yaml would have with this job."""
    remote_path = folder.remote_path()
    if remote_path and job.ray:
        yield of_remote_folder(str(remote_path))
    order = folder.read_setup().merge_order
    if order and job.ray:
        yield Effect(MERGE_ORDER, order.overrides, "merge with these settings")
    settings = folder.path / "wandb" / "settings"  # This file may name another server.
    if job.track.wandb and os.path.lexists(settings):
        yield Effect("track.wandb.settings", str(settings), "have W&B read these settings")
