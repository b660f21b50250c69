"""The rows to evaluate or to predict, and which of their columns are read. Needs no torch."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunewell import tasks
from tunewell.console import say
from tunewell.data import columns
from tunewell.data.columns import Roles
from tunewell.data.rows import folded
from tunewell.data.sources import FORMATS, Rows
from tunewell.errors import Refused
from tunewell.job.loading import HUB_ID
from tunewell.job.schema import Job
from tunewell.prepare.inputs import first_chunk, require_columns
from tunewell.tasks.guessing import recognise

SAVED_DATA_SET_FILES = ("dataset_info.json", "dataset_dict.json")
STAND_IN = "?"  # the name of a column that the file doesn't have


class NewRows:
    """The roles are the job's; else the run's, if the file has those columns; else a guess."""

    def __init__(self, job: Job, trained: Job | None) -> None:
        """Refuses a file that can't be read. `job.data.train` is its source."""
        self.job = job
        self.rows = Rows(job.data.train, "test")
        self._given = job.data.columns.roles()
        self.sample = first_chunk(self.rows, self._given)
        self._trained_task = trained.task if trained else None
        self._trained = trained.data.columns.roles() if trained else {}

    def roles_to_evaluate(self, task: str) -> Roles:
        roles = self._trained if task == self._trained_task else {}
        if self._given or not self._has(roles):
            roles = recognise(self.sample, task, self._given).roles
        return self._checked(roles)

    def roles_to_predict(self, task: str, predicting_task: str) -> Roles:
        """`predicting_task` is the one that runs a model of `task`, which is mostly that itself."""
        roles = columns.without_answers(self._trained)
        if task == self._trained_task:
            roles = tasks.find(task).input_roles(self._trained)
        if self._given or not self._has(roles):
            roles = self._guess_inputs(predicting_task)
        return self._checked(roles)

    def roles_of_side(self, task: str, side: str | None, sides_differ: bool) -> Roles:
        """For an embedding model: the one text of each row, in the role of its side."""
        sides = tasks.find(task).sides
        candidates = self._given or ({role: [role] for role in sides.values()} | self._trained)
        present = {
            name: candidates[role]
            for name, role in sides.items()
            if role in candidates and self._has({role: candidates[role]})
        }
        if side is None and present:
            side = next(iter(present))
            say(f"Embedding {', '.join(present[side])} as the {side} side. --side changes that.")
        elif side is None and sides_differ:
            raise Refused(
                "This model has different prefixes for queries and for passages. "
                "Say which these are, with --side query or --side passage."
            )
        side = side or next(iter(sides))
        names = present.get(side) or self._given.get("text")
        return self._checked({sides[side]: names or columns.find_texts(self.sample, None, "DATA")})

    def _checked(self, roles: Roles) -> Roles:
        require_columns(self.rows, roles)
        return roles

    def _has(self, roles: Roles) -> bool:
        """Whether the file has the columns of these roles."""
        required = {r: names for r, names in roles.items() if r not in columns.OPTIONAL_ROLES}
        names, sample = columns.names_in(required), self.sample
        if not names:
            return False
        if not self._given and all(name.isdecimal() for name in names):  # a table without a header
            if list(sample.columns) == ["text"] and "\t" not in str(sample.cells("text")[0]):
                return False  # bare lines, whose commas separate nothing
            sample = first_chunk(self.rows, roles)
        return all(folded(name) in sample.columns for name in names)

    def _guess_inputs(self, task: str) -> Roles:
        answer = tasks.find(task).answer_role(self._trained)
        if answer and columns.without_answers(self._given) == self._given:
            # Shapes are recognised with their answer, so an empty one is put in.
            with_answer = self.sample.columns | {STAND_IN: [""] * len(self.sample)}
            sample = replace(self.sample, columns=with_answer)
            with suppress(Refused):
                roles = recognise(sample, task, self._given | {answer: [STAND_IN]}).roles
                return columns.without_answers(roles)
        roles = recognise(self.sample, task, self._given).roles
        if "text" in roles and {"prompt", "messages", "chosen"} & set(self._trained):
            return {"prompt": roles["text"]}  # bare prompts, for a model that was taught to answer
        return columns.without_answers(roles)


def texts_as_rows(data: Any) -> Any:
    """Turns a plain string, or a list of them, into rows. Names of data stay as they are."""
    values = [data] if isinstance(data, str) else data
    if hasattr(values, "tolist") and getattr(values, "ndim", None) == 1:  # an array, or a Series
        values = values.tolist()
    if not isinstance(values, list | tuple) or not all(isinstance(v, str) for v in values):
        return data
    if all(map(_names_data, values)):
        return data
    return [{"text": value} for value in values]


def _names_data(value: str) -> bool:
    """Whether it is a file, a saved data set or a Hub id, or looks as if it was meant as one."""
    path = Path(value)
    with suppress(OSError, ValueError):  # a text may be too long for a path
        if path.is_file() or any((path / name).is_file() for name in SAVED_DATA_SET_FILES):
            return True
    if any(character.isspace() for character in value):
        return False
    is_hub_id = "/" in value and HUB_ID.fullmatch(value) is not None
    return is_hub_id or Path(value.removesuffix(".gz")).suffix.lower() in FORMATS
