"""Settles what to run on what, and which columns to read. Needs no torch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from tunewell.console import say
from tunewell.data import columns, piped
from tunewell.data.columns import Roles
from tunewell.data.rows import Chunk, folded
from tunewell.data.sources import Rows
from tunewell.errors import Refused
from tunewell.job import loading
from tunewell.job.schema import Columns, Job
from tunewell.models.source import ModelSource, locate
from tunewell.prepare.inputs import first_chunk, require_columns
from tunewell.runs.folder import find, is_run

# What a run's job still decides once it is trained. Its template and prefixes are in its model.
INHERITED: dict[str, Any] = {
    "task": True,
    "trust_remote_code": True,
    "data": {"labels", "label_type", "loss_on", "max_length"},
    "lora": {"quantize"},
    "train": {"beta"},
    "eval": {"threshold", "samples"},
    "compute": {"precision"},
}
CHANGEABLE = ("task", "revision", "trust_remote_code", "compute", "data.columns", "data.labels",
              "data.template", "data.loss_on", "data.max_length", "data.on_too_long",
              "data.on_bad_row", "data.corpus", "data.query_prefix", "data.passage_prefix",
              "eval.threshold", "eval.samples", "lora.quantize")  # fmt: skip
TARGETS = {"classify": "label", "sft": "response"}
ANSWERS = ("label", "score", "response", "chosen", "rejected")
SIDES = {"query": "anchor", "passage": "positive"}
Purpose = Literal["eval", "predict", "chat"]


@dataclass
class Request:
    job: Job  # whose `data.train` is the new rows
    model: ModelSource
    trained: Job | None

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.job.data.train, "test")

    @cached_property
    def sample(self) -> Chunk:
        return first_chunk(self.rows, self.job.data.columns.roles())

    @property
    def _trained_roles(self) -> Roles:
        return self.trained.data.columns.roles() if self.trained else {}

    def roles(self, task: str, purpose: Purpose) -> Roles:
        """The roles that the request names, else the run's if the file has them, else a guess."""
        if purpose == "chat":
            return {"messages": ["messages"]}
        given, roles, answered = (
            self.job.data.columns.roles(),
            self._trained_roles,
            purpose == "eval",
        )
        if not answered:
            implicit = (
                {"messages": roles["chosen"]}
                if {"chosen", "prompt"} & set(roles) == {"chosen"}
                else {}
            )
            roles = {role: names for role, names in roles.items() if role not in ANSWERS} | implicit
        elif self.trained and self.trained.task != task:
            roles = {}
        if given or not self._has(roles):
            roles = self._guess(task, given, answered)
        return self._settled(roles)

    def side_roles(self, side: str | None, *, matters: bool) -> Roles:
        """The one text of each row that is to be embedded, in the role of its side."""
        given = self.job.data.columns.roles()
        named = {role: [role] for role in SIDES.values()} | self._trained_roles
        found = {
            name: roles[role]
            for name, role in SIDES.items()
            for roles in [given or named]
            if role in roles and self._has({role: roles[role]})
        }
        if side is None and found:
            side = next(iter(found))
            say(f"Embedding {', '.join(found[side])} as the {side} side. --side changes that.")
        elif side is None and matters:
            raise Refused(
                "This model has different prefixes for queries and for passages. "
                "Say which these are, with --side query or --side passage."
            )
        side = side or "query"
        names = found.get(side) or given.get("text") or columns.texts_in(self.sample, None, "DATA")
        return self._settled({SIDES[side]: names})

    def _has(self, roles: Roles) -> bool:
        needed = [n for role, names in roles.items() if role not in columns.OPTIONAL for n in names]
        sample = self.sample
        if (
            needed
            and all(name.isdecimal() for name in needed)
            and not self.job.data.columns.roles()
        ):
            if list(sample.columns) == ["text"] and "\t" not in str(sample.cells("text")[0]):
                return False  # bare lines, whose commas separate nothing
            sample = first_chunk(self.rows, roles)
        return bool(needed) and all(folded(name) in sample.columns for name in needed)

    def _settled(self, roles: Roles) -> Roles:
        require_columns(self.rows, roles)
        self.job.data.columns = Columns.model_validate(roles)
        return roles

    def _guess(self, task: str, given: Roles, answered: bool) -> Roles:
        sample = self.sample
        if answered:
            return columns.recognise(sample, task, given).roles
        if not set(ANSWERS) & set(given):
            # Rows to predict need no answer, so one is put in for the shapes to be recognised.
            stand_in = replace(sample, columns=sample.columns | {"?": [""] * len(sample)})
            if task == "classify" and "text_pair" in self._trained_roles:
                target = "score"  # beside which a query and a passage count as a pair
            else:
                target = TARGETS[task]
            with suppress(Refused):
                roles = columns.recognise(stand_in, task, given | {target: ["?"]}).roles
                return {role: names for role, names in roles.items() if role != target}
        roles = columns.recognise(sample, task, given).roles
        if "text" in roles and {"prompt", "chosen"} & set(self._trained_roles):
            return {"prompt": roles["text"]}  # a file of bare prompts
        return {role: names for role, names in roles.items() if role not in ANSWERS}


def open_request(
    run: str, source: Any, overrides: Sequence[str], output: Path, scratch: Path | None = None
) -> Request:
    """`source` is None for a chat, and "-" for standard input, which is copied to `scratch`."""
    keys: dict[str, Any] = {"model": run}
    trained = None
    if Path(run).is_file():
        raise Refused(f"{run} is a file. The run comes first, and then the data.")
    is_model = not is_run(Path(run)) and (Path(run).is_dir() or "/" in run)
    if is_run(output / run) or not is_model:
        folder = find(run, output)
        if folder.read("setup").get("merge", {}).get("trained", True):
            trained = loading.load(folder.job)
            keys = trained.model_dump(include=INHERITED, exclude_none=True)
            if "merge" in folder.read("setup"):  # its model is whole
                keys.pop("lora", None)
        keys["model"] = str(folder.path)
    loading.require_only(overrides, CHANGEABLE, "for eval, predict or chat")
    if source == "-" and scratch:
        source = piped.spool(
            scratch, columns.names_in(trained.data.columns.roles()) if trained else []
        )
    keys["data"] = keys.get("data", {}) | {"train": "unused" if source is None else source}
    job = loading.load(None, keys, *overrides)
    if source is not None:  # a fault in the data is refused before a model is fetched
        first_chunk(Rows(job.data.train, "test"), job.data.columns.roles())
    return Request(job, locate(job.model, job.revision), trained)
