"""Lists the rows that a model got wrong, with their original text, file and line."""

import json
from typing import Any

import numpy as np

from tunewell.data import originals
from tunewell.data.checks import survey
from tunewell.data.examples import Examples
from tunewell.data.media import kinds
from tunewell.data.rows import folded
from tunewell.metrics.evaluation import Evaluation
from tunewell.tasks.base import Task

LISTED = 20  # An evaluation's details list at most this many mistakes.
MOST_CHARACTERS = 2000  # A longer cell of a column that the model doesn't read is cut.


def listed(
    task: Task, examples: Examples, evaluation: Evaluation, limit: int | None = None
) -> list[dict[str, Any]]:
    """List an evaluation's mistakes, the worst first.

    Each has the keys `file`, `line`, `text`, `label` and `predicted`, and the row's other columns.
    """
    cases = evaluation.cases
    if cases is None:
        return []
    worst_first = np.argsort(-cases.badness, kind="stable")[: np.count_nonzero(cases.badness)]
    rows = worst_first[:limit].tolist()
    found = [located(task, examples, cases.positions[row]) | cases.describe(row) for row in rows]
    return with_other_columns(found, examples.subset(cases.positions[rows]))


def with_other_columns(records: list[dict[str, Any]], examples: Examples) -> list[dict[str, Any]]:
    """Add to each example's record the columns of its row that the model doesn't read.

    A column that is named like one of the records' own keys gets the prefix `input_`.
    """
    taken = {"split", *(key for record in records for key in record)}
    rows = originals.columns_of(examples) or [{}] * len(records)
    return [
        record
        | {
            f"input_{name}" if folded(name) in taken else name: _as_json(cell)
            for name, cell in row.items()
        }
        for record, row in zip(records, rows, strict=True)
    ]


def _as_json(cell: Any) -> Any:
    """Convert a cell to a value that JSON can hold, of a bounded size."""
    text = json.dumps(cell, default=kinds.as_text)
    value = json.loads(text, parse_constant=lambda _: None)
    text = value if isinstance(value, str) else text
    return value if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]} [...]"


def located(task: Task, examples: Examples, position: int) -> dict[str, Any]:
    """Return an example's `file`, `line` and `text`. Without lines, `line` is the row's number."""
    file, number = examples.cache.place(examples.ids[position]).values()
    return {"file": file, "line": number, "text": task.input_text(examples, position)}


def details(task: Task, examples: Examples, evaluation: Evaluation) -> dict[str, Any]:
    """Return an evaluation's detail tables, with a further table of its worst mistakes."""
    cases = evaluation.cases
    if cases is None or cases.title is None:
        return evaluation.details
    worst = []
    for row in np.argsort(-cases.badness, kind="stable")[:LISTED].tolist():
        if cases.badness[row]:
            position = cases.positions[row]
            where = survey.where(examples.cache.place(examples.ids[position]))
            shown = originals.preview(examples, position)
            shown["text"] = task.input_text(examples, position)
            worst.append(shown | cases.describe(row) | {"where": where})
    return evaluation.details | {cases.title: worst}


def totals(evaluation: Evaluation) -> dict[str, int]:
    """Return the full length of each table that `details` truncates."""
    cases = evaluation.cases
    if cases is None or cases.title is None:
        return evaluation.totals
    return evaluation.totals | {cases.title: int(np.count_nonzero(cases.badness))}
