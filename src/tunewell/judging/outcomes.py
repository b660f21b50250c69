"""Records how a model did on each row, as JSON, so that runs are compared without their models."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tunewell.data import originals
from tunewell.data.checks import survey
from tunewell.data.encoding import Cells, text_hash
from tunewell.data.examples import Examples
from tunewell.data.labels import label_names
from tunewell.judging import copies
from tunewell.metrics.evaluation import Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.tasks.base import Task

Outcomes = dict[str, Any]
MAX_CHARACTERS = 300  # Stored texts are cut to this length.


def record(
    task: Task, examples: Examples, evaluation: Evaluation, was_trained_on: np.ndarray
) -> Outcomes:
    """Return an evaluation's scores and predictions for each row, as plain JSON data.

    `was_trained_on` flags each example whose input the model has trained on.
    """
    keys = _numbered(_content_keys(examples))
    scores = {
        name: {
            "formula": rows.formula,
            "higher_is_better": task.metrics.get(name, True),
            "positions": rows.positions.tolist(),
            "columns": {key: _stored(values) for key, values in rows.columns.items()},
        }
        for name, rows in evaluation.row_scores.items()
    }
    cases = []
    for row, position in enumerate(evaluation.cases.positions.tolist() if evaluation.cases else ()):
        assert evaluation.cases is not None
        described = evaluation.cases.describe(row)
        cases.append({
            "position": position,
            "where": survey.where(examples.cache.place(examples.ids[position])),
            "text": task.input_text(examples, position)[:MAX_CHARACTERS],
            "label": str(described["label"])[:MAX_CHARACTERS],
            "predicted": str(described["predicted"])[:MAX_CHARACTERS],
            "badness": float(evaluation.cases.badness[row]),
        })  # fmt: skip
    per_class = evaluation.details.get("per_class", [])
    missing = evaluation.details.get("missing_labels")
    return ({"missing_labels": missing} if missing else {}) | {
        "metric": task.metric.name,
        "keys": keys,
        "trained_on": np.flatnonzero(was_trained_on).tolist(),  # by position
        "originals": copies.originals_of(examples).tolist(),
        "scores": scores,
        "cases": cases,
        "per_class": per_class,
    }


def with_missing_labels(own: Outcomes, labels: list[str], other: Outcomes) -> Outcomes:
    """Return a single-label classifier's results, with rows whose label it lacks added as wrong.

    `own` and `labels` are its results and its labels. The added rows come from `other`, another
    model's results. Which wrong answer it would give is unknown, so accuracy is the only score that
    remains.
    """
    keys = set(own["keys"])
    cases = [case for case in other["cases"] if other["keys"][case["position"]] not in keys]
    known = label_names.rows_by_name([case["label"] for case in cases], labels)
    cases = [case for index, case in enumerate(cases) if index not in known]
    if not cases or "accuracy" not in own["scores"]:
        return own
    theirs = [case["position"] for case in cases]
    added = list(range(len(own["keys"]), len(own["keys"]) + len(cases)))
    missing = sorted({case["label"] for case in cases})
    accuracy = own["scores"]["accuracy"]
    values = accuracy["columns"]["values"] + [False] * len(cases)
    accuracy = accuracy | {
        "positions": accuracy["positions"] + added,
        "columns": {"values": values},
    }
    own_originals = originals_in(own)
    added_originals = originals_in(other)[theirs] + own_originals.max() + 1
    wrong = [
        case | {"position": position, "predicted": "(it lacks this label)", "badness": 1.0}
        for case, position in zip(cases, added, strict=True)
    ]
    return own | {
        "keys": own["keys"] + [other["keys"][position] for position in theirs],
        "originals": [*own_originals.tolist(), *added_originals.tolist()],
        "scores": {"accuracy": accuracy},
        "cases": own["cases"] + wrong,
        "per_class": [],  # It would lack the mistakes on the added rows.
        "missing_labels": {"labels": missing, "positions": added},
    }


def trained_on(outcomes: Outcomes, positions: np.ndarray) -> np.ndarray:
    """Return a mask over `positions` of the examples that the model has trained on."""
    return np.isin(positions, outcomes.get("trained_on", []))


def originals_in(outcomes: Outcomes) -> np.ndarray:
    """Return a number for each recorded example, which is the same for duplicates."""
    if "originals" in outcomes:
        return np.array(outcomes["originals"])
    keys = outcomes["keys"]
    if outcomes["cases"]:  # Otherwise equal keys may be the parts of one long document.
        keys = [key.partition(".")[0] for key in keys]
    return np.unique(keys, return_inverse=True)[1]


def row_scores(outcomes: Outcomes, metric: str) -> tuple[RowScores, list[str]]:
    """Return a metric's recorded per-row values, and a key for each row.

    Any other run on the same data gives a row the same key, so two runs' rows can be paired.
    """
    stored = outcomes["scores"][metric]
    columns = {name: _restored(values) for name, values in stored["columns"].items()}
    rows = RowScores(stored["formula"], columns, np.array(stored["positions"]))
    return rows, _numbered(outcomes["keys"][position] for position in stored["positions"])


def cases_by_key(outcomes: Outcomes) -> dict[str, dict[str, Any]]:
    """Return the recorded predictions, under keys that match those of other runs on the data."""
    keys = _numbered(outcomes["keys"][case["position"]] for case in outcomes["cases"])
    return dict(zip(keys, outcomes["cases"], strict=True))


def _content_keys(examples: Examples) -> Iterator[str]:
    """Yields a key for each example that is the same under any tokenizer and in any file."""
    by_row: dict[int, str] = {}  # A long document gives many examples, and is hashed only once.
    for position, row in enumerate(examples.column("rows").tolist()):
        cells = originals.cells_of(examples, position)
        if cells is None:
            yield f"{examples.cache.columns['texts'][examples.ids[position]]:x}"
            continue
        if row not in by_row or examples.cache.has_media:
            by_row[row] = _hash_row(cells, examples, position)
        yield by_row[row]


def _hash_row(cells: Cells, examples: Examples, position: int) -> str:
    """Hash a row's cells, whatever their columns' names and order."""
    # Media files are hashed by their content, not by their names.
    if kind := examples.cache.media_kind:
        cells = cells | {
            kind.role: [file.digest for file in examples.cache.media(examples.ids[position])]
        }
    texts = sorted(
        json.dumps(cell, default=str).strip('"') for role in cells.values() for cell in role
    )
    return f"{text_hash(repr(texts)):x}"


def _numbered(keys: Iterable[str]) -> list[str]:
    """Make keys unique by appending a count of their earlier occurrences: `a.0`, `a.1`."""
    seen: Counter[str] = Counter()
    numbered = []
    for key in keys:
        numbered.append(f"{key}.{seen[key]}")
        seen[key] += 1
    return numbered


def _stored(values: np.ndarray) -> Any:
    """Convert an array to JSON data. A boolean matrix is mostly false, so it is stored sparsely."""
    if values.ndim == 2 and values.dtype == bool:
        return {"shape": values.shape, "true": np.flatnonzero(values).tolist()}
    return values.tolist()


def _restored(stored: Any) -> np.ndarray:
    """Rebuild the array that `_stored` converted to JSON data."""
    if not isinstance(stored, dict):
        return np.array(stored)
    flags = np.zeros(stored["shape"], bool)
    flags.flat[stored["true"]] = True
    return flags
