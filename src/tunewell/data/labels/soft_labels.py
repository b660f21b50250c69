"""Labels that are probabilities: a list with one for each class, or an object of them by name."""

import json
from typing import Any

import numpy as np

from tunewell.data.labels import label_cells, label_names
from tunewell.data.labels.label_names import Naming
from tunewell.data.rows import BadRow

ROUNDING = 0.02  # The sum of a row's probabilities may differ from 1 by this much.


def parse(text: str) -> dict[str, float] | list[float] | None:
    """Return a label cell's probabilities, or None if it holds something else."""
    if label_cells.was_soft(text):
        return dict(json.loads(text[1:]))
    numbers: list[Any] = label_cells.numbers_of(label_cells.as_list(text) or [])
    are_shares = all(isinstance(number, float) and 0 <= number <= 1 for number in numbers)
    return numbers if len(numbers) > 1 and are_shares else None


def are_soft(texts: list[str], naming: Naming | None) -> bool:
    """Return whether a column's distinct cells hold probabilities, and not just 0 and 1."""
    if any(map(label_cells.was_soft, texts)):
        return True
    lists = [label_cells.as_list(text) for text in texts if text][:1000]
    if not lists or any(
        items is None or set(items) <= set(naming or ()) - {"0", "1"} for items in lists
    ):
        return False  # The items are class names, or the job lists them as such.
    parsed = [parse(text) for text in texts if text]
    shares = [row for row in parsed if isinstance(row, list)]
    return 2 * len(shares) > len(parsed) and any(0 < p < 1 for row in shares for p in row)


def kind_of(texts: list[str]) -> str:
    """Return "single" if most rows' probabilities add up to 1, and otherwise "multiple"."""
    rows = [row.values() if isinstance(row, dict) else row for row in map(parse, texts) if row]
    whole = sum(abs(sum(row) - 1) <= ROUNDING for row in rows)
    return "single" if whole >= 0.8 * len(rows) else "multiple"


def names_in(texts: list[str]) -> list[str]:
    """Return the class names that cells of probabilities use. Lists give numbered classes."""
    names: dict[str, None] = {}
    for text in filter(None, texts):
        row = parse(text)
        if isinstance(row, list):
            return [str(place) for place in range(len(row))]
        names |= dict.fromkeys(row or _certain_names(text))
    return label_names.from_data(list(names))


def _certain_names(text: str) -> list[str]:
    """Return the labels of a cell that gives no probabilities."""
    names = label_cells.as_list(text)
    return [text] if names is None else names


def meanings(texts: list[str], naming: Naming, kind: str) -> tuple[np.ndarray, dict[int, BadRow]]:
    """Parse label cells into probabilities, [cells, classes], and any errors by cell index."""
    probs = np.zeros((len(texts), len(naming)), np.float32)
    faults = {}
    for index, text in enumerate(texts):
        try:
            probs[index] = _probabilities(text, naming, kind)
        except BadRow as fault:
            faults[index] = fault
    return probs, faults


def _probabilities(text: str, naming: Naming, kind: str) -> np.ndarray:
    """Return one cell's probability for each class, or raise `BadRow`."""
    if not text:
        raise label_cells.EMPTY
    row = parse(text) or dict.fromkeys(_certain_names(text), 1.0)
    probs = np.zeros(len(naming))
    if isinstance(row, list):
        if len(row) != len(naming):
            cause = f"the label has {len(row)} probabilities for {len(naming)} classes"
            raise BadRow(cause, "Give one for each")
        probs[:] = row
    else:
        for found, prob in zip(
            label_names.classes_of(list(row), naming), row.values(), strict=True
        ):
            if isinstance(found, BadRow):
                raise found
            probs[found] = prob
    if kind == "multiple":
        return probs
    if abs(probs.sum() - 1) > max(ROUNDING, 0.005 * len(probs)):
        raise BadRow(f"the label's probabilities add up to {probs.sum():.3g}", "Make it 1")
    return probs / probs.sum()
