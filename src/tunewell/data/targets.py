"""What label cells stand for: one class, several classes, or a number."""

import ast
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tunewell.data import labels
from tunewell.data.labels import Naming
from tunewell.data.rows import BadRow, as_text
from tunewell.errors import Refused, listed, nearest, quoted
from tunewell.job.schema import LabelType

SEPARATORS = ",;|"
MIN_VALUES = 10  # fewer distinct fractions may well be the names of classes
EMPTY = BadRow("the label is empty", "Fill it in")
_LIST = "\x1e"  # opens the text of a cell that was a list
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def text_of(cell: Any) -> str:
    """A label cell as the token cache keeps it."""
    if isinstance(cell, list):
        return _LIST + json.dumps([as_text(item, "label").strip() for item in cell])
    return as_text(cell, "label").strip()


def may_be_several(text: str) -> bool:
    return text.startswith((_LIST, "[")) or any(sign in text for sign in SEPARATORS)


@dataclass
class Targets:
    kind: str = "none"  # single, multiple, number, or none for a task without labels
    naming: Naming = field(default_factory=list)
    separator: str | None = None
    priors: list[float] | None = None  # the outputs from which a new head starts

    @cached_property
    def names(self) -> list[str]:
        """Of the model's outputs."""
        return ["score"] if self.kind == "number" else labels.names_of(self.naming)

    def value_of(self, label: Any) -> Any:
        """An example's label as a user knows it: a name, a list of names, a number or None."""
        if self.kind == "single":
            return self.names[label]
        if self.kind == "multiple":
            return [self.names[index] for index in np.flatnonzero(label)]
        return float(label) if self.kind == "number" else None

    def text_of(self, label: Any) -> str:
        value = self.value_of(label)
        if self.kind == "number":
            return f"{value:g}"
        return ", ".join(value) if self.kind == "multiple" else value or ""

    def meanings(self, texts: list[str]) -> tuple[np.ndarray, dict[int, BadRow]]:
        """What each distinct cell stands for, and why some stand for nothing."""
        if self.kind == "none":
            return np.zeros(max(1, len(texts)), np.int64), {}
        if self.kind == "multiple":
            return self._flags(texts)
        meanings: list[Any]
        if self.kind == "number":
            meanings = [_number(text) for text in texts]
        else:
            meanings = labels.classes_of(texts, self.naming)
        faults = {i: value for i, value in enumerate(meanings) if isinstance(value, BadRow)}
        for index in faults:
            meanings[index] = 0
            if not texts[index]:
                faults[index] = EMPTY
            elif texts[index].startswith(_LIST):
                faults[index] = BadRow("the label is a list", "Set data.label_type=multiple")
        return np.array(meanings, np.float32 if self.kind == "number" else np.int64), faults

    def _flags(self, texts: list[str]) -> tuple[np.ndarray, dict[int, BadRow]]:
        cells = _items(texts, self.separator, self.names)
        parts = list({part for cell in cells for part in cell})
        class_of = dict(zip(parts, labels.classes_of(parts, self.naming), strict=True))
        if _are_flags(texts):  # whose places are the classes, whatever their names
            class_of = {str(place): place for place in range(len(self.naming))} | {
                part: BadRow(f"the list has over {len(self.naming)} flags, one for each class")
                for part in parts
                if int(part) >= len(self.naming)
            }
        flags, faults = np.zeros((len(texts), len(self.naming)), bool), {}
        for index, cell in enumerate(cells):
            for found in map(class_of.__getitem__, cell):
                if isinstance(found, BadRow):
                    faults[index] = found
                else:
                    flags[index, found] = True
        return flags, faults


def guess_kind(texts: list[str], rows: int, given: Naming | None) -> LabelType:
    """From the training rows' distinct cells."""
    cells = [text for text in texts if text]
    if any(text.startswith(_LIST) for text in cells):
        return "multiple"
    known = {*given, *map(str, range(len(given)))} if given else set()
    if isinstance(given, dict):
        known |= set(map(str, given.values()))
    if cells and set(cells) <= known:
        return "single"
    if cells and all(_as_list(text) is not None for text in cells):
        return "multiple"
    if not given and cells and all(_NUMBER.fullmatch(text) for text in cells):
        varied = len(cells) > min(MIN_VALUES, rows / 2)
        return "number" if varied and any(float(text) % 1 for text in cells) else "single"
    split = _items(cells, _separator(cells), list(given or ()))
    parts = {part for cell in split for part in cell}
    known = known or set(cells)
    # Names such as "Food, drink" fall into parts that occur nowhere else.
    recur = len(parts) < len(cells) or any(len(c) > 1 and set(c) <= known for c in split)
    return "multiple" if recur and any(len(cell) > 1 for cell in split) else "single"


def settle(kind: str, texts: list[str], given: Naming | None) -> Targets:
    """The classes are those given, or those that the cells use."""
    if kind == "number":
        return Targets(kind)
    separator = None
    names = [text for text in texts if text and not text.startswith(_LIST)]
    if kind == "multiple":
        separator = _separator(texts)
        cells = _items(texts, separator, list(given or ()))
        names = list(dict.fromkeys(part for cell in cells for part in cell))
        if _are_flags(texts):
            names = [str(place) for place in range(len(_as_list(texts[0]) or ()))]
    naming = labels.for_cells(given, names) if given else labels.from_data(names)
    return Targets(kind, naming, separator)


def class_weights(asked: str | dict[str, float], names: list[str], rows: np.ndarray) -> list[float]:
    """A weight for each class. With several labels a row, it weighs the rows that have it."""
    if isinstance(asked, dict):
        unknown = [name for name in asked if name not in names]
        if unknown:
            name = unknown[0]
            raise Refused(
                f"train.class_weights: there is no label {quoted(name)}.{nearest(name, names)} "
                f"Choose from {listed(names)}."
            )
        return [asked.get(name, 1.0) for name in names]
    counts = label_counts(rows, len(names))
    if rows.ndim == 2:
        return (np.maximum(len(rows) - counts, 1) / np.maximum(counts, 1)).tolist()
    return (len(rows) / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()


def label_counts(rows: np.ndarray, classes: int) -> np.ndarray:
    return rows.sum(0) if rows.ndim == 2 else np.bincount(rows, minlength=classes)


def strata(rows: np.ndarray) -> np.ndarray:
    """What a holdout takes an even share of: a row's class, or the rarest of its classes."""
    if rows.ndim == 1:
        return rows if rows.dtype.kind == "i" else np.zeros(len(rows), np.int64)
    rarest_first = np.argsort(rows.sum(0), kind="stable")
    return np.where(rows.any(1), rows[:, rarest_first].argmax(1), rows.shape[1])


def _number(text: str) -> float | BadRow:
    if _NUMBER.fullmatch(text) and abs(float(text)) < 1e18:
        return float(text)
    return BadRow(f"the score {quoted(text)} is not a number", "Write one such as 3.5")


def _as_list(text: str) -> list[str] | None:
    """A list, also as pandas writes one into a CSV file."""
    if text.startswith(_LIST):
        return list(json.loads(text[1:]))
    if text[:1] + text[-1:] != "[]" or len(text) > 100_000:
        return None
    if re.fullmatch(r"\[[\d\s.]*\]", text):  # NumPy prints no commas
        return [re.sub(r"\.0*$", "", word) for word in text[1:-1].split()]
    try:
        return [as_text(item, "label").strip() for item in ast.literal_eval(text)]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, BadRow):
        return None


def _separator(texts: list[str]) -> str | None:
    plain = [text for text in texts if _as_list(text) is None]
    counts = {sign: sum(sign in text for text in plain) for sign in reversed(SEPARATORS)}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _are_flags(texts: list[str]) -> bool:
    """Lists such as [0, 1, 1], as transformers takes several labels."""
    lists = [_as_list(text) or [] for text in texts]
    return (
        len({len(items) for items in lists}) == 1
        and all(re.fullmatch(r"[01](\.0*)?|true|false", item) for each in lists for item in each)
        and len(lists[0]) > 1
    )


def _items(texts: list[str], separator: str | None, names: list[str]) -> list[list[str]]:
    """Each cell's labels. A known name is never split."""
    whole, flags, cells = set(names), _are_flags(texts), []
    for text in texts:
        items = [text] if text in whole else _as_list(text)
        if items is None:
            items = text.split(separator) if separator else [text]
        if flags:
            items = [str(place) for place, item in enumerate(items) if item[0] in "1t"]
        cells.append([item.strip() for item in items if item.strip()])
    return cells
