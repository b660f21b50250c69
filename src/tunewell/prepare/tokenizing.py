"""One source's way through a task and the token cache, to its examples."""

import uuid
from typing import Any

import numpy as np

from tunewell.data import cache, columns, survey
from tunewell.data.examples import Examples
from tunewell.data.sources import Rows
from tunewell.data.targets import Targets
from tunewell.errors import Refused
from tunewell.job import code
from tunewell.job.schema import Columns
from tunewell.prepare.inputs import first_chunk, require_columns
from tunewell.tasks.base import Task

Skipped = list[dict[str, Any]]  # each row's file, line and reason


def tokenize(task: Task, rows: Rows, fingerprint: str, *, grouped: bool = False) -> cache.Cache:
    """Fills the source's cache, unless it is there. `grouped`: with `data.group_by`."""
    data, spec = task.job.data, task.spec
    key = {
        "task": _identity(str(task.job.task)),
        "settings": task.cache_key(),
        "tokenizer": spec.tokenizer_fingerprint(),
        "model": [spec.config.model_type, spec.needed_rows],
    }
    recipe = cache.Recipe(
        task.encode_chunk,
        task.wanted,
        task.field_types,
        key,
        group_by=data.group_by if grouped else None,
        skip_bad_rows=data.on_bad_row == "skip",
        refuse_too_long=data.on_too_long == "refuse",
    )
    return cache.open_or_fill(rows, fingerprint, recipe)


def _identity(task: str) -> str:
    """A user's task goes by its code. One without a file may change, so it is never reused."""
    if not code.is_reference(task):
        return task
    return f"{code.fingerprint(task, 'task') or uuid.uuid4()}:{code.name_of(task)}"


def usable_examples(
    source: cache.Cache, title: str, targets: Targets, on_bad_row: str, skipped: Skipped
) -> Examples:
    """The cache's examples whose label has a meaning. Adds all the rows left out to `skipped`."""
    left_out = list(source.skipped())
    meanings, faults = targets.meanings(source.label_texts)
    is_usable = ~np.isin(source.columns["labels"], list(faults))
    for example in np.flatnonzero(~is_usable).tolist():
        fault, place = faults[source.columns["labels"][example]], source.place(example)
        if on_bad_row == "refuse":
            raise cache.refusal(survey.where(place), fault)
        left_out.append(place | {"reason": fault.cause})
    if not is_usable.any():
        why = f" At {survey.where(left_out[0])}, {left_out[0]['reason']}." if left_out else ""
        raise Refused(
            f"{title} has no usable row.{why} Correct the rows, or raise data.max_length."
        )
    skipped += left_out
    return Examples(source, np.flatnonzero(is_usable), meanings)


def read_corpus(task: Task, rows: Rows, skipped: Skipped) -> Examples:
    """Reads `data.corpus`: passages alone, in the column trained on or in one of a usual name."""
    job, role = task.job.model_copy(deep=True), task.sides["passage"]
    sample = first_chunk(rows, {})
    roles = {role: columns.find_texts(sample, task.roles.get(role), "data.corpus")}
    require_columns(rows, roles)
    job.data.columns = Columns.model_validate(roles)
    passages = tokenize(type(task)(task.spec, job, roles), rows, rows.fingerprint())
    return usable_examples(passages, rows.title, Targets(), job.data.on_bad_row, skipped)
