"""Opens a job's sources, settles their columns and its task, and finds its model."""

from dataclasses import dataclass
from typing import cast

from tunewell.console import say
from tunewell.data import columns
from tunewell.data.columns import Roles
from tunewell.data.rows import Chunk
from tunewell.data.sources import Rows, other_splits
from tunewell.job import defaults
from tunewell.job.schema import Columns, Job, TaskName
from tunewell.models.source import ModelSource, locate


@dataclass
class Inputs:
    job: Job
    rows: dict[str, Rows]
    roles: Roles
    model: ModelSource


def open_inputs(job: Job) -> Inputs:
    job = job.model_copy(deep=True)
    data = job.data
    given = data.columns.roles()
    for split, source in other_splits(data.train).items():
        if getattr(data, split) is None and (split == "test" or data.holdout is None):
            cells = first_chunk(Rows(source, split), {}).cells(given.get("label", ["label"])[0])
            if all(cell == -1 for cell in cells):  # as in benchmarks that keep their answers secret
                say(f"The data set's {source.split} split has no labels, so it is not used.")
            else:
                setattr(data, split, source)
    rows = {split: Rows(source, split, job.train.seed) for split, source in data.sources().items()}

    sample = first_chunk(rows["train"], given)
    if later := columns.perhaps_later(sample, given):
        for name in sorted(later & rows["train"].column_names(columns.names_in(given))):
            sample.columns[name] = [None] * len(sample)
    shape = columns.recognise(sample, job.task, given, data.group_by)
    defaults.require_own_keys(job, shape.task)
    for split in [split for split in rows if split != "corpus"]:
        grouped = {"data.group_by": [data.group_by]} if data.group_by and split == "train" else {}
        require_columns(rows[split], shape.roles | grouped)
    if shape.guessed:
        say(f"Guessed task={shape.task} data.columns={columns.spelled(shape.roles)}")
    job.task = cast(TaskName, shape.task)
    data.columns = Columns.model_validate(shape.roles)

    model = locate(job.model, job.revision)
    job.revision = model.commit or job.revision
    return Inputs(job, rows, shape.roles, model)


def first_chunk(rows: Rows, given: Roles) -> Chunk:
    """The first rows, with every column. Numbered columns tell the reader to expect no header."""
    return next(rows.first_chunks(columns.names_in(given)))


def require_columns(rows: Rows, roles: Roles) -> None:
    """Checks the start of every file, so that a fault in the last doesn't wait for the others."""
    for chunk in rows.first_chunks(columns.names_in(roles)):
        columns.require(chunk, roles, optional=columns.OPTIONAL)
    for note in rows.notes:
        say(note)
