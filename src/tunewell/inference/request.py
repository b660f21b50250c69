"""Settles which model `eval`, `predict`, `chat` or `load` is to run, and how. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewell import tasks
from tunewell.console import say
from tunewell.errors import Refused
from tunewell.job import code, loading
from tunewell.job.schema import Job
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder, find, is_run

# What a run's job still decides once it is trained. Its template and prefixes are in its model.
INHERITED: dict[str, Any] = {
    "task": True,
    "data": {"labels", "label_type", "loss_on", "max_length"},
    "lora": {"quantize"},
    "train": {"beta"},
    "eval": {"threshold", "samples"},
    "compute": {"precision"},
}
CHANGEABLE_FOR_EACH_FILE = (
    "data.columns", "data.labels", "data.template", "data.loss_on", "data.max_length",
    "data.on_too_long", "data.on_bad_row", "data.corpus", "data.query_prefix",
    "data.passage_prefix", "eval.metric", "eval.threshold", "eval.samples",
)  # fmt: skip
CHANGEABLE = (
    "task", "revision", "trust_remote_code", "compute", "lora.quantize", *CHANGEABLE_FOR_EACH_FILE
)  # fmt: skip
NO_DATA = {"data": {"train": "unused"}}


@dataclass
class Request:
    job: Job  # without data
    trained: Job | None  # the job that made the model, if that is a run's

    def job_for(self, source: Any, overrides: Sequence[str] = ()) -> Job:
        """A copy of the job whose `data.train` is the new rows."""
        loading.require_only(overrides, CHANGEABLE_FOR_EACH_FILE, "for a model that is loaded")
        keys = self.job.model_dump(exclude_none=True)
        keys["data"]["train"] = source
        return loading.load(None, keys, *overrides)


def open_request(
    run: str, overrides: Sequence[str], output: Path, *, evaluating: bool = False
) -> Request:
    """`run` is a run's name or folder, a model's folder, or a Hub id."""
    if Path(run).is_file():
        raise Refused(f"{run} is a file. The run comes first, and then the data.")
    is_model = not is_run(Path(run)) and (Path(run).is_dir() or "/" in run)
    folder = None if is_model and not is_run(output / run) else find(run, output)
    loading.require_only(overrides, CHANGEABLE, "for eval, predict or chat")
    keys: dict[str, Any] = {}
    trained = None
    if folder and not folder.read_setup().is_foreign_merge:
        trained = loading.load(folder.job)
        keys = _inherited(folder, trained, overrides, evaluating)
    keys["model"] = str(folder.path) if folder else run
    job = loading.load(None, keys, NO_DATA, *overrides)
    tasks.require_known(job.task)
    if folder and trained and job.task == trained.task:
        consent.require(folder, consent.files_of(trained, ["task"]), overrides)
    return Request(job, trained)


def _inherited(
    folder: RunFolder, trained: Job, overrides: Sequence[str], evaluating: bool
) -> dict[str, Any]:
    keys = trained.model_dump(include=INHERITED, exclude_none=True)
    if folder.kind == "merge":  # its model is whole
        keys.pop("lora", None)
    keys["trust_remote_code"] = consent.trusts_model_code(folder, trained, overrides)
    metric = trained.eval.metric
    if evaluating and metric and code.names_file(metric):
        if consent.is_given(overrides):
            keys["eval"]["metric"] = metric
        elif not any(override.startswith("eval.metric=") for override in overrides):
            say(
                f"The run's own metric, {code.name_of(metric)}, is left out, since it is code: "
                f"{metric}. Read it, and if you trust it, add {consent.KEY}=true."
            )
    return keys
