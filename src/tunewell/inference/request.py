"""Resolves which model a command such as `eval` or `predict` runs, and how, without torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewell.console import say
from tunewell.errors import Refused
from tunewell.job import code, loading
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.runs import consent
from tunewell.runs.consent import NO_DATA
from tunewell.runs.folder import RunFolder, find, look_up
from tunewell.tasks import registry

# These keys of a run's job still apply at inference. Its template and prefixes are in its model.
INHERITED: dict[str, Any] = {
    "task": True,
    "data": {
        "labels", "label_type", "label_separator", "loss_on", "max_length", "max_target_length",
        "ignore_columns", "max_image_size", "out_of_scope",
    },
    "lora": {"quantize"},
    "grpo": True,
    "train": {"beta", "gamma", "loss", "mask_rate"},
    "eval": {"threshold", "samples", "turns", "beams"},
    "compute": {"precision"},
}  # fmt: skip
# The keys that each command reads. It refuses any other.
_MODEL_KEYS = (
    "task", "model", "revision", "trust_remote_code", "lora.quantize", "compute.device",
    "compute.precision", "compute.micro_batch_tokens", "eval.beams", "data.source_language",
    "data.target_language",
)  # fmt: skip
_TEXT_KEYS = (
    "data.template", "data.max_length", "data.query_prefix", "data.passage_prefix",
    "data.prompt_prefix", "eval.threshold", "data.max_image_size", "data.image_args",
    "data.pixel_ranges", "eval.abstain",
)  # fmt: skip
_ROW_KEYS = (
    "data.columns",
    "data.ignore_columns",
    "data.on_too_long",
    "data.on_bad_row",
    *_TEXT_KEYS,
)
_SCORING_KEYS = (
    "data.labels", "data.label_separator", "data.loss_on", "data.corpus", "eval.metric",
    "eval.samples", "eval.turns", "data.max_target_length", "grpo", "eval.slices",
    "data.out_of_scope",
)  # fmt: skip
KEYS = {
    "eval": (*_MODEL_KEYS, *_ROW_KEYS, *_SCORING_KEYS),
    "predict": (*_MODEL_KEYS, *_ROW_KEYS),
    "load": (*_MODEL_KEYS, *_ROW_KEYS),
    "chat": (*_MODEL_KEYS, "data.template"),
    "serve": (*_MODEL_KEYS, *_TEXT_KEYS),
    "export": ("task", "model", "revision", "trust_remote_code"),
}
# These overrides are accepted, since they ask for what happens anyway.
_HARMLESS = ("compute.workers=1", "compute.workers=auto", "compute.engine=native")


@dataclass
class Request:
    """The model that a command such as `eval` or `predict` runs, and its settings."""

    job: Job  # without data
    trained: Job | None  # the job that made the model, if that is a run's
    command: str  # one of `KEYS`
    overrides: Sequence[str]
    base: str | None  # where an adapter's base model now is
    folder: RunFolder | None = None

    @property
    def is_scoring(self) -> bool:
        return self.command == "eval"

    def job_for(self, source: Any, overrides: Sequence[str] = ()) -> Job:
        """Return a copy of the job with the overrides applied and `source` as `data.train`."""
        loading.require_only(overrides, _ROW_KEYS, "for a model that is loaded")
        keys = self.job.model_dump(exclude_none=True)
        keys["data"]["train"] = source
        job = loading.load(None, keys, *overrides)
        if self.trained and self.is_scoring and self.trained.data.sources("train")[0].each:
            job.data.sources("train")[0].each = self.trained.data.sources("train")[0].each
        return job


def open_request(run: str, overrides: Sequence[str], output: Path, command: str) -> Request:
    """Find the model that a command names, and combine its run's settings with the overrides.

    `run` is a run's name or folder, a model's folder, or a Hub id. `output` is the folder in which
    runs are looked up by name. An override that `command` would ignore is refused.
    """
    folder = look_up(run, output)
    if folder is None and Path(run).is_file():
        raise Refused(f"{run} is a file. The run comes first, and then the data.")
    if folder is None and not Path(run).is_dir() and "/" not in run:
        folder = find(run, output)  # This raises the error for an unknown run.
    occasion = f"for {command}, which would ignore it"
    loading.require_only(overrides, KEYS[command], occasion, harmless=_HARMLESS)
    keys: dict[str, Any] = {}
    trained = None
    if folder and not folder.read_setup().is_foreign_merge:
        # Which of its code is needed shows only once the overrides are applied.
        trained = consent.job_of(folder, *consent.answers_in(overrides), needs=["data.labels"])
        keys = _inherited(folder, trained, overrides, command == "eval")
    keys["model"] = str(folder.path) if folder else run
    job = loading.load(None, keys, NO_DATA, *overrides)
    own_model = loading.load(None, {"model": keys["model"]}, NO_DATA).model
    base = job.model if any(word.startswith("model=") for word in overrides) else None
    job.model = own_model
    registry.require_known(job.task)
    if folder and trained and job.task == trained.task:
        untrusted = [key for key, each in code.references_in(job) if code.is_withheld(each)]
        if untrusted:
            consent.job_of(folder, needs=untrusted)  # This refuses the untrusted code.
    if job.revision != "main" and Path(job.model).is_absolute():
        raise useless("revision", "the model is a folder, and not on the Hub")
    return Request(job, trained, command, overrides, base, folder)


def _inherited(
    folder: RunFolder, trained: Job, overrides: Sequence[str], evaluating: bool
) -> dict[str, Any]:
    """Return the settings of a run's training job that still apply when its model is used."""
    keys = trained.model_dump(include=INHERITED, exclude_none=True)
    if not evaluating:  # Only evaluation calls the rewards.
        keys.pop("grpo", None)
    if folder.kind == "merge":  # A merged model has no adapter.
        keys.pop("lora", None)
    keys["trust_remote_code"] = trained.trust_remote_code
    if trained.data.on_too_long != "split":  # a document is scored as the run scored it
        keys["data"]["on_too_long"] = "truncate"
    metric = trained.eval.metric
    asked = loading.load(None, {"model": "unused"}, NO_DATA, keys, *overrides)
    # Another task has other metrics, and without samples there are no answers to score.
    keeps_metric = asked.task == trained.task and (asked.eval.samples or not trained.eval.samples)
    if evaluating and metric and keeps_metric and not code.is_reference(metric):
        keys["eval"]["metric"] = metric
    if evaluating and metric and code.names_file(metric):
        if consent.is_given(overrides):
            keys["eval"]["metric"] = metric
        elif not any(override.startswith("eval.metric=") for override in overrides):
            say(
                f"The run's own metric, {code.name_of(metric)}, is left out, since it is code: "
                f"{metric.replace(code.WITHHELD, '')}. Read it, and if you trust it, add "
                f"{consent.KEY}=true."
            )
    return keys
