"""Infers whether labels are single-label, multi-label or numbers, and parses them accordingly."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tunewell.data.labels import label_cells, label_names, soft_labels
from tunewell.data.labels.label_cells import (
    EMPTY,
    RARE_SEPARATORS,
    SEPARATORS,
    LabelCell,
    as_list,
    was_list,
)
from tunewell.data.labels.label_names import Naming
from tunewell.data.rows import BadRow
from tunewell.errors import Refused, listed, nearest, quoted
from tunewell.job.schema import LabelType

MIN_VALUES = 10  # fewer distinct fractions may well be the names of classes
OUT_OF_SCOPE = -1  # the class index of a single-label row that belongs to no class


class FittedHead(NamedTuple):
    """The weights that a head starts from, when it was fitted on the frozen model's features."""

    head: np.ndarray  # [outputs, features + 1]: the weight, with the bias as its last column
    centre: np.ndarray | None = None  # [features]: what is subtracted from a text's mean token
    is_clear: bool = False  # whether the frozen features tell the labels apart well


@dataclass
class Targets:
    """The label space of a model: its kind, its class names, and how labels are parsed into it."""

    kind: str = "none"  # single, multiple, number, tags, or none for a task without labels
    naming: Naming = field(default_factory=list)
    separator: str | None = None
    out_of_scope: str | None = None  # the label of rows that belong to no class
    priors: list[float] | None = None  # the outputs from which a new head starts
    fitted_head: FittedHead | None = None
    # The results of `eval.calibrate` and `eval.threshold`. All are saved with the model.
    temperature: float = 1.0
    thresholds: list[float] | None = None  # a confidence for each class
    least_logit: float | None = None  # A text whose highest logit is lower is out of scope.
    # What else the training rows decide about how outputs are read, by the names in the head's
    # `settings`. They are saved in the model's config.
    settings: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        """The name of each of the model's outputs."""
        return ["score"] if self.kind == "number" else label_names.names_of(self.naming)

    @cached_property
    def class_by_tag(self) -> dict[str, int]:
        """A tagger's class index for each way in which a file may write a tag."""
        classes = {name: index for index, name in enumerate(self.names)}
        if isinstance(self.naming, dict):
            classes |= {str(number): classes[name] for name, number in self.naming.items()}
        return classes

    def value_of(self, label: Any) -> Any:
        """Return an example's label as a user knows it: a name, names, a number or None."""
        if self.kind == "single":
            return self.out_of_scope if label == OUT_OF_SCOPE else self.names[label]
        if self.kind == "multiple":
            return [self.names[index] for index in np.flatnonzero(label)]
        return float(label) if self.kind == "number" else None

    def text_of(self, label: Any) -> str:
        """Return an example's label as one text, to be shown."""
        value = self.value_of(label)
        if self.kind == "number":
            return f"{value:g}"
        return ", ".join(value) if self.kind == "multiple" else value or ""

    def meanings(self, cells: list[LabelCell]) -> tuple[np.ndarray, dict[int, BadRow]]:
        """Parse each distinct label cell, and return the labels and any errors by cell index.

        A label is a class index or `OUT_OF_SCOPE`, a number, or a multi-hot vector.
        """
        texts = spell(cells, self.naming)
        if self.kind == "none":
            return np.zeros(max(1, len(texts)), np.int64), {}
        if self.kind == "tags":
            return self._tags(texts)
        if self.kind != "number" and soft_labels.are_soft(texts, self.naming):
            probs, soft_faults = soft_labels.meanings(texts, self.naming, self.kind)
            return probs.argmax(1) if self.kind == "single" else probs >= 0.5, soft_faults
        if self.kind == "multiple":
            return self._flags(texts)
        meanings: list[Any]
        if self.kind == "number":
            meanings = label_cells.numbers_of(texts)
        else:
            names = set(self.names)
            texts = [text if text in names else unwrap(text) for text in texts]
            meanings = label_names.classes_of(texts, self.naming)
            for index, text in enumerate(texts):
                if self.out_of_scope and is_label(text, self.out_of_scope):
                    meanings[index] = OUT_OF_SCOPE
        faults = {i: value for i, value in enumerate(meanings) if isinstance(value, BadRow)}
        for index in faults:
            meanings[index] = 0
            if not texts[index]:
                faults[index] = EMPTY
            elif was_list(texts[index]):
                faults[index] = BadRow("the label is a list", "Set data.label_type=multiple")
        return np.array(meanings, np.float32 if self.kind == "number" else np.int64), faults

    def soft_meanings(self, cells: list[LabelCell]) -> np.ndarray | None:
        """Return the cells' probabilities, [cells, classes], or None if they hold none."""
        texts = spell(cells, self.naming)
        if self.kind in ("single", "multiple") and soft_labels.are_soft(texts, self.naming):
            return soft_labels.meanings(texts, self.naming, self.kind)[0]
        return None

    def _tags(self, texts: list[str]) -> tuple[np.ndarray, dict[int, BadRow]]:
        """Return a multi-hot array of each cell's tags, [cells, tags], and errors by cell index."""
        flags = np.zeros((len(texts), len(self.names)), bool)
        faults = {}
        for index, text in enumerate(texts):
            tags = as_list(text) or []
            unknown = [tag for tag in tags if tag not in self.class_by_tag]
            if unknown:
                cause = f"the tag {quoted(unknown[0])} is not one of {listed(self.names, 6)}"
                faults[index] = BadRow(cause, "Correct it, list all tags in data.labels")
            elif not tags:
                faults[index] = EMPTY
            else:
                flags[index, [self.class_by_tag[tag] for tag in tags]] = True
        return flags, faults

    def _flags(self, texts: list[str]) -> tuple[np.ndarray, dict[int, BadRow]]:
        """Return multi-label cells as a multi-hot array, [cells, classes], and errors by index."""
        cells = _items(texts, self.separator, self.names)
        parts = list({part for cell in cells for part in cell})
        class_of = dict(zip(parts, label_names.classes_of(parts, self.naming), strict=True))
        if _are_flags(texts):  # In a multi-hot list, positions are classes, whatever their names.
            class_of = {str(place): place for place in range(len(self.naming))} | {
                part: BadRow(f"the list has over {len(self.naming)} flags, one for each class")
                for part in parts
                if int(part) >= len(self.naming)
            }
        flags = np.zeros((len(texts), len(self.naming)), bool)
        faults = {}
        for index, cell in enumerate(cells):
            for found in map(class_of.__getitem__, cell):
                if isinstance(found, BadRow):
                    faults[index] = found
                else:
                    flags[index, found] = True
        return flags, faults


def spell(cells: list[LabelCell], naming: Naming | None) -> list[str]:
    """Return the cells' texts, with a ClassLabel's numbers translated to those of `naming`."""
    translations = {
        names: label_names.translation(names, naming or [])
        for names in {c.class_names for c in cells}
    }
    texts = []
    for text, class_names in cells:
        known = translations[class_names]
        if known and was_list(text):
            text = label_cells.list_text([known.get(item, item) for item in as_list(text) or ()])
        texts.append(known.get(text, text))
    return texts


def guess_kind(texts: list[str], rows: int, given: Naming | None) -> LabelType:
    """Guess from the distinct cells whether labels are single, multi-label or numbers."""
    cells = [text for text in texts if text]
    if soft_labels.are_soft(cells, given):
        return "single" if soft_labels.kind_of(cells) == "single" else "multiple"
    if any(map(was_list, cells)):
        return "multiple"
    known = {*given, *map(str, range(len(given)))} if given else set()
    if isinstance(given, dict):
        known |= set(map(str, given.values()))
    if cells and set(cells) <= known:
        return "single"
    lists = [as_list(text) for text in cells]
    if cells and (None not in lists or any(items and len(items) > 1 for items in lists)):
        return "multiple"
    if not given and cells and _are_numbers(cells):
        varied = len(cells) > min(MIN_VALUES, rows / 2)
        values = [value for value in label_cells.numbers_of(cells) if isinstance(value, float)]
        is_continuous = varied and any(value % 1 for value in values)
        return "number" if is_continuous and not _are_codes(cells) else "single"
    split = _items(cells, _separator(cells, SEPARATORS) or _rare_separator(cells, "#"), given or [])
    parts = {part for cell in split for part in cell}
    known = known or set(cells)
    # Names such as "Food, drink" fall into parts that occur nowhere else.
    recur = len(parts) < len(cells) or any(len(c) > 1 and set(c) <= known for c in split)
    return "multiple" if recur and any(len(cell) > 1 for cell in split) else "single"


def have_one_each(texts: list[str]) -> bool:
    """Return whether every cell is a list of one, as annotation tools export a single choice."""
    return all(len(as_list(text) or []) == 1 for text in texts)


def may_be_decimals(texts: list[str]) -> bool:
    """Return whether cells such as 3,5 could be fractions as well as pairs of classes."""
    return all(re.fullmatch(r"(\d+(,\d+)?)?", text) for text in texts)


def _are_numbers(cells: list[str]) -> bool:
    """Return whether all cells are numbers, and those with a comma are no pairs of classes."""
    if any(isinstance(number, BadRow) for number in label_cells.numbers_of(cells)):
        return False
    pairs = [cell.split(",") for cell in cells if "," in cell]
    if not pairs or not may_be_decimals(cells):
        return all(len(pair) == 2 for pair in pairs)
    # Classes are not repeated within a cell, and those that stand second also stand first.
    if any(first == second or re.match(r"0\d", second) for first, second in pairs):
        return True
    firsts = {cell.split(",")[0] for cell in cells}
    seconds = {second for _, second in pairs}
    return len(cells) > MIN_VALUES and len(seconds & firsts) < len(seconds) / 2


def _are_codes(cells: list[str]) -> bool:
    """Return whether numbers look like codes, as 001.1 does, or 10.1 beside 10.10."""
    if any(re.match(r"0\d", cell) for cell in cells):
        return True
    fractions = [cell for cell in cells if re.fullmatch(r"\d+\.\d*[1-9]0*", cell)]
    return len({cell.rstrip("0") for cell in fractions}) < len(fractions)


def infer(kind: str, texts: list[str], given: Naming | None, separator: str | None) -> Targets:
    """Build the label space of one kind, from the `given` classes or else those in the cells."""
    if kind == "number":
        return Targets(kind)
    if kind == "tags":
        names = [tag for text in texts for tag in as_list(text) or ()]
    elif soft_labels.are_soft(texts, given):
        return Targets(kind, given or soft_labels.names_in(texts))
    elif kind == "multiple":
        separator = separator or _separator(texts, SEPARATORS)
        separator = separator or _rare_separator(texts, RARE_SEPARATORS, given)
        cells = _items(texts, separator, given or [])
        names = [part for cell in cells for part in cell]
        if _are_flags(texts):
            names = [str(place) for place in range(len(as_list(texts[0]) or ()))]
    else:
        names = [name for name in map(unwrap, texts) if name and not was_list(name)]
    names = list(dict.fromkeys(names))
    naming = label_names.for_cells(given, names) if given else label_names.from_data(names)
    return Targets(kind, naming, separator)


def class_weights(asked: str | dict[str, float], names: list[str], rows: np.ndarray) -> list[float]:
    """Return a loss weight for each class: the one asked for, or one that balances the classes.

    In a multi-label task the weight applies to the rows that have the class.
    """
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
    """Count the rows of each class, given class indices or [rows, classes] flags."""
    if rows.ndim == 2:
        return rows.sum(0)
    return np.bincount(rows[rows != OUT_OF_SCOPE], minlength=classes)


def strata(rows: np.ndarray) -> np.ndarray:
    """Return each row's stratum for the holdout: its class, or the rarest of its classes."""
    if rows.ndim == 1:
        return rows if rows.dtype.kind == "i" else np.zeros(len(rows), np.int64)
    rarest_first = np.argsort(rows.sum(0), kind="stable")
    return np.where(rows.any(1), rows[:, rarest_first].argmax(1), rows.shape[1])


def is_label(text: str, label: str) -> bool:
    """Return whether a single-label cell holds this label, whatever its case."""
    return bool(label_names.rows_by_name([text, unwrap(text)], [label]))


def unwrap(text: str) -> str:
    """Return the one label of a list that has only one. Any other text is returned as it is."""
    items = as_list(text)
    return items[0] if items and len(items) == 1 else text


def _separator(texts: list[str], signs: str) -> str | None:
    """Return the one of the `signs` that occurs in the most cells, or None if none occurs."""
    plain = [text for text in texts if as_list(text) is None]
    counts = {sign: sum(sign in text for text in plain) for sign in reversed(signs)}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _rare_separator(texts: list[str], signs: str, given: Naming | None = None) -> str | None:
    """Return the first sign that splits cells into parts which recur, unlike the C of C#."""
    for sign in signs:
        cells = [[part.strip() for part in text.split(sign)] for text in set(texts) if text]
        counts = Counter(part for cell in cells for part in set(cell))
        counts.update(list(given or []))
        if any(len(cell) > 1 and all(p and counts[p] > 1 for p in cell) for cell in cells):
            return sign
    return None


def _are_flags(texts: list[str]) -> bool:
    """Return whether all cells are multi-hot lists of one length, such as [0, 1, 1]."""
    lists = [as_list(text) or [] for text in texts]
    return (
        len({len(items) for items in lists}) == 1
        and all(re.fullmatch(r"[01](\.0*)?|true|false", item) for each in lists for item in each)
        and len(lists[0]) > 1
    )


def _items(texts: list[str], separator: str | None, naming: Naming) -> list[list[str]]:
    """Split each cell into its labels. The name of a known class is never split."""
    whole = set(naming)
    flags = _are_flags(texts)
    cells = []
    for text in texts:
        items = [text] if text in whole else as_list(text)
        if items is None and re.fullmatch(r"\[.+\]|\{.+\}", text):  # one name, without quotes
            items = [text[1:-1]]
        if items is None:
            items = text.split(separator) if separator else [text]
        if flags:
            items = [str(place) for place, item in enumerate(items) if item[0] in "1t"]
        cells.append([item.strip() for item in items if item.strip()])
    return cells
