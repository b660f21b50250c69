"""Settles what to run on what, and which columns to read. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunewell.data import columns
from tunewell.data.columns import Roles
from tunewell.data.rows import Chunk, folded
from tunewell.data.sources import Rows
from tunewell.errors import Refused
from tunewell.job import loading
from tunewell.job.schema import Columns, Job
from tunewell.models.source import ModelSource, locate
from tunewell.prepare.inputs import first_chunk, require_columns
from tunewell.runs.folder import find, is_run

# What a run's job still decides once it is trained. Its template is saved with its tokenizer.
INHERITED: dict[str, Any] = {
    "task": True,
    "trust_remote_code": True,
    "data": {"labels", "loss_on", "max_length"},
    "compute": {"precision"},
}
CHANGEABLE = ("task", "revision", "trust_remote_code", "compute", "data.columns", "data.labels",
              "data.template", "data.loss_on", "data.max_length", "data.on_too_long",
              "data.on_bad_row")  # fmt: skip
TARGETS = {"classify": "label", "sft": "response"}


@dataclass
class Request:
    job: Job  # whose `data.train` is the new rows
    model: ModelSource
    rows: Rows
    trained_roles: Roles
    sample: Chunk

    def roles(self, task: str, *, answered: bool) -> Roles:
        """The roles that the request names, else the run's if the file has them, else a guess."""
        given, target = self.job.data.columns.roles(), TARGETS[task]
        roles = {r: n for r, n in self.trained_roles.items() if answered or r != target}
        needed = [n for role, names in roles.items() if role not in columns.OPTIONAL for n in names]
        sample = self.sample if given else first_chunk(self.rows, _numbered(roles))
        if given or not roles or not all(folded(name) in sample.columns for name in needed):
            roles = self._guess(task, given, answered)
        require_columns(self.rows, roles)
        self.job.data.columns = Columns.model_validate(roles)
        return roles

    def _guess(self, task: str, given: Roles, answered: bool) -> Roles:
        target, sample = TARGETS[task], self.sample
        if not answered and target not in given:
            # Rows to predict need no answer, so one is put in for the shapes to be recognised.
            stand_in = replace(sample, columns=sample.columns | {"?": [""] * len(sample)})
            try:
                roles = columns.recognise(stand_in, task, given | {target: ["?"]}).roles
                return {role: names for role, names in roles.items() if role != target}
            except Refused:
                pass
        roles = columns.recognise(sample, task, given).roles
        if not answered and "text" in roles and "prompt" in self.trained_roles:
            return {"prompt": roles["text"]}  # a file of bare prompts
        return {role: names for role, names in roles.items() if answered or role != target}


def _numbered(roles: Roles) -> Roles:
    return roles if all(name.isdecimal() for name in columns.names_in(roles)) else {}


def open_request(run: str, source: Any, overrides: Sequence[str], output: Path) -> Request:
    keys: dict[str, Any] = {"model": run}
    trained_roles: Roles = {}
    is_model = not is_run(Path(run)) and (Path(run).is_dir() or "/" in run)
    if is_run(output / run) or not is_model:
        folder = find(run, output)
        trained = loading.load(folder.job)
        keys = trained.model_dump(include=INHERITED, exclude_none=True) | {
            "model": str(folder.path)
        }
        trained_roles = trained.data.columns.roles()
    loading.require_only(overrides, CHANGEABLE, "for eval or predict")
    keys["data"] = keys.get("data", {}) | {"train": source}
    job = loading.load(None, keys, *overrides)
    rows = Rows(job.data.train, "test")
    sample = first_chunk(rows, job.data.columns.roles())
    return Request(job, locate(job.model, job.revision), rows, trained_roles, sample)
