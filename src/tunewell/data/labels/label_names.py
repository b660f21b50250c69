"""Finds the classes of a run, and the class that each label cell means."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunewell.data.rows import BadRow
from tunewell.data.sources.formats import SourceFile, delimited
from tunewell.data.sources.formats.text import open_text
from tunewell.errors import Refused, first_line, listed, quoted

# A list names its classes by position; a mapping gives each name its number in the data.
Naming = list[str] | dict[str, int]
_INTEGER = re.compile(r"[+-]?\d{1,18}")


def from_data(texts: list[str]) -> list[str]:
    """Return the class names among the distinct label cells, sorted, and without -1.

    The order doesn't depend on that of the rows. Whole numbers are sorted by value.
    """
    # pandas writes 1 as 1.0 in a column that has a gap, so two files may differ in that.
    known = set(texts)
    texts = [t for t in texts if t != "-1" and not (_is_float(t) and _plain(t) in known)]
    if all(_INTEGER.fullmatch(text) for text in texts):
        return sorted(texts, key=lambda text: (int(text), text))
    return sorted(texts)


def for_cells(naming: Naming, texts: list[str]) -> Naming:
    """Turn a list of names into a mapping, if the cells hold positions in it and not names."""
    if isinstance(naming, dict):
        return naming
    cells = {text if text in naming else _plain(text) for text in texts} - {"-1"}
    positions = {str(index) for index in range(len(naming))}
    holds_positions = bool((cells - set(naming)) & positions)
    # Where names are numbers too, a cell that is no position shows that the cells hold names.
    has_numeric_names = any(_INTEGER.fullmatch(name) for name in naming)
    holds_names = has_numeric_names and not cells <= positions
    if holds_positions and not holds_names:
        return {name: index for index, name in enumerate(naming)}
    return naming


def names_of(naming: Naming) -> list[str]:
    """Return the classes' names, in the order of the model's outputs."""
    if isinstance(naming, dict):
        return sorted(naming, key=lambda name: naming[name])
    return naming


def classes_of(texts: list[str], naming: Naming) -> list[int | BadRow]:
    """Return the class index of each distinct label cell, or a `BadRow` for an unknown label."""
    names = names_of(naming)
    lookup = {name: index for index, name in enumerate(names)}
    if isinstance(naming, dict):
        lookup |= {str(naming[name]): index for index, name in enumerate(names)}
    alike = _by_plain_spelling(lookup)
    classes = [lookup.get(text, alike.get(_plain(text))) for text in texts]
    return [_unknown(t, names) if c is None else c for t, c in zip(texts, classes, strict=True)]


def rows_by_name(new: list[str], old: list[str]) -> dict[int, int]:
    """Map the index of each `new` class to its index among the `old`, if it is one of those.

    Names that differ only in case count as the same.
    """
    places = enumerate(classes_of(new, old))
    return {row: place for row, place in places if isinstance(place, int)}


def translation(class_names: Sequence[str], naming: Naming) -> dict[str, str]:
    """Map the numbers of a `datasets.ClassLabel` to labels for the same classes in `naming`.

    The result is empty if the two share no name, since `naming` then just renames the numbers.
    """
    names = names_of(naming)
    shared = rows_by_name(list(class_names), names)
    if not shared:
        return {}
    cells = {str(number): name for number, name in enumerate(class_names)}
    for number, place in shared.items():
        name = names[place]
        # Under a mapping, a cell that is a number is never taken for a name.
        if isinstance(naming, dict) and _INTEGER.fullmatch(name):
            name = str(naming[name])
        cells[str(number)] = name
    return cells


def _is_float(text: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d+\.0", text))


def _plain(text: str) -> str:
    """Normalise a label, so that its case and a trailing ".0" don't matter."""
    return text.removesuffix(".0") if _is_float(text) else text.casefold()


def _by_plain_spelling(classes: dict[str, int]) -> dict[str, int]:
    """Key the classes by their normalised names, without those that two classes share."""
    counts = Counter(map(_plain, classes))
    return {_plain(name): index for name, index in classes.items() if counts[_plain(name)] == 1}


def _unknown(text: str, names: list[str]) -> BadRow:
    """Build the error for a label that is not one of the classes."""
    if text == "-1":
        return BadRow(
            "the label is -1, which often means unlabelled",
            "If it is a class, list it with the others in data.labels",
        )
    fix = "Correct it, add training rows for it"
    if _INTEGER.fullmatch(text) and not any(_INTEGER.fullmatch(name) for name in names):
        fix = "A list in data.labels counts from 0; for other numbers give a name-to-number mapping"
    return BadRow(f"the label {quoted(text)} is not one of the classes ({listed(names, 6)})", fix)


def from_file(path: Path) -> Naming:
    """Read classes from a JSON list or mapping, a table of numbers and names, or a name a line."""
    source_file = SourceFile(path, str(path))
    try:
        with open_text(source_file) as stream:
            content = stream.read(2**24)
        if path.suffix.lower() == ".json":
            return _mapping(_json_pairs(json.loads(content)), path)
        if path.suffix.lower() in (".csv", ".tsv"):
            return _mapping(_table_pairs(source_file), path)
        names = [name.strip() for name in content.strip().splitlines()]
        _require_distinct(names, path)
        return names
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Refused(
            f"data.labels: {path} can't be read ({first_line(error)}). Give one name on each line, "
            "a table of numbers and names, JSON, or a list such as [art, biology]."
        ) from None


def _json_pairs(value: Any) -> list[tuple[str, str]]:
    if isinstance(value, dict):
        return [(str(first), str(second)) for first, second in value.items()]
    return [(str(name), str(number)) for number, name in enumerate(value)]


def _table_pairs(source_file: SourceFile) -> list[tuple[str, str]]:
    """Read the two cells of each row in a table of class names and numbers."""
    source_file.wanted = frozenset({"1", "2"})
    source_file.every_column = True
    rows: list[tuple[str, ...]] = []
    for chunk in delimited.read(source_file):
        rows += zip(*chunk.columns.values(), strict=True)
    pairs = [
        (first, second)
        for first, second in rows
        if _INTEGER.fullmatch(first) or _INTEGER.fullmatch(second)
    ]
    if len(pairs) < len(rows) - 1:
        raise ValueError("each row after the header needs a number")
    return pairs


def _mapping(pairs: list[tuple[str, str]], path: Path) -> dict[str, int]:
    """Map names to numbers, whichever of the two comes first in the pairs."""
    if not all(_INTEGER.fullmatch(second) for _, second in pairs):
        pairs = [(name, number) for number, name in pairs]
    naming = {name.strip(): int(number) for name, number in pairs}
    _require_distinct([name for name, _ in pairs], path)
    _require_distinct([number for _, number in pairs], path)
    return naming


def _require_distinct(entries: list[str], path: Path) -> None:
    if not entries or "" in entries or len(set(entries)) < len(entries):
        raise Refused(f"data.labels: {path} has an empty or repeated entry. Give each class once.")
