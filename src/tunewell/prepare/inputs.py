"""Opens a job's sources, settles their columns and its task, and finds its model."""

from dataclasses import dataclass

from tunewell import tasks
from tunewell.console import say
from tunewell.data import columns
from tunewell.data.columns import Roles
from tunewell.data.rows import Chunk
from tunewell.data.sources import Rows, other_splits
from tunewell.job import code
from tunewell.job.schema import Columns, Data, Job
from tunewell.models.source import ModelSource, locate
from tunewell.tasks.base import Task
from tunewell.tasks.guessing import recognise


@dataclass
class Inputs:
    job: Job
    rows: dict[str, Rows]
    roles: Roles
    model: ModelSource
    task_class: type[Task]


def open_inputs(job: Job) -> Inputs:
    """Returns a copy of the job with its task, its columns and its model's commit filled in."""
    job = job.model_copy(deep=True)
    data = job.data
    given = data.columns.roles()
    _adopt_splits(data)
    rows = {split: Rows(source, split, job.train.seed) for split, source in data.sources().items()}

    sample = first_chunk(rows["train"], given)
    missing = columns.missing_optional(sample, given)
    if missing:
        for name in sorted(missing & rows["train"].column_names(columns.names_in(given))):
            sample.columns[name] = [None] * len(sample)
    guess = recognise(sample, job.task, given, data.group_by)
    tasks.require_own_keys(job, guess.task)
    for split, split_rows in rows.items():
        if split == "train" and data.group_by:
            require_columns(split_rows, guess.roles | {"data.group_by": [data.group_by]})
        elif split != "corpus":
            require_columns(split_rows, guess.roles)
    if job.task is None or guess.roles != given:
        roles = columns.format_roles(guess.roles)
        say(f"Guessed task={code.name_of(guess.task)} data.columns={roles}")
    job.task = guess.task
    data.columns = Columns.model_validate(guess.roles)

    model = locate(job.model, job.revision)
    job.revision = model.commit or job.revision
    return Inputs(job, rows, guess.roles, model, tasks.find(guess.task))


def _adopt_splits(data: Data) -> None:
    """Uses a data set's own validation and test splits, where the job names no others."""
    label = data.columns.roles().get("label", ["label"])[0]
    for split, source in other_splits(data.train).items():
        if getattr(data, split) is None and (split == "test" or data.holdout is None):
            cells = first_chunk(Rows(source, split), {}).cells(label)
            if all(cell == -1 for cell in cells):  # as in benchmarks that keep their answers secret
                say(f"The data set's {source.split} split has no labels, so it is not used.")
            else:
                setattr(data, split, source)


def first_chunk(rows: Rows, given: Roles) -> Chunk:
    """The first rows, with every column. Numbered columns tell the reader to expect no header."""
    return next(rows.first_chunks(columns.names_in(given)))


def require_columns(rows: Rows, roles: Roles) -> None:
    """Checks the start of every file, so that a fault in the last doesn't wait for the others."""
    for chunk in rows.first_chunks(columns.names_in(roles)):
        columns.require(chunk, roles, optional=columns.OPTIONAL_ROLES)
    for note in rows.notes:
        say(note)
