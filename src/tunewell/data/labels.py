"""The classes of a run, and which class a label cell means."""

import json
import re
from pathlib import Path

from tunewell.data.formats import SourceFile, delimited
from tunewell.data.formats.text import open_text
from tunewell.data.rows import BadRow
from tunewell.errors import Refused, first_line, listed, quoted

# A list names its classes by position; a mapping gives each name its number in the data.
Naming = list[str] | dict[str, int]
_INTEGER = re.compile(r"[+-]?\d{1,18}")


def from_data(texts: list[str]) -> list[str]:
    """The classes that the training rows use, in an order that doesn't depend on the rows'."""
    texts = [text for text in texts if text != "-1"]
    if all(_INTEGER.fullmatch(text) for text in texts):
        return sorted(texts, key=lambda text: (int(text), text))
    return sorted(texts)


def for_cells(naming: Naming, texts: list[str]) -> Naming:
    """A list of names becomes a mapping where the cells hold positions in it, not the names."""
    if isinstance(naming, dict):
        return naming
    strangers = set(texts) - {*naming, "-1"}
    positions = {str(index) for index in range(len(naming))}
    ambiguous = any(_INTEGER.fullmatch(name) for name in naming) and set(texts) - {*positions, "-1"}
    if strangers & positions and not ambiguous:
        return {name: index for index, name in enumerate(naming)}
    return naming


def names_of(naming: Naming) -> list[str]:
    return sorted(naming, key=naming.__getitem__) if isinstance(naming, dict) else naming


def classes_of(texts: list[str], naming: Naming) -> list[int | BadRow]:
    """The class number of each distinct label cell, or why it has none."""
    names = names_of(naming)
    lookup = {name: index for index, name in enumerate(names)}
    if isinstance(naming, dict):
        lookup |= {str(naming[name]): index for index, name in enumerate(names)}
    return [lookup[text] if text in lookup else _unknown(text, names) for text in texts]


def _unknown(text: str, names: list[str]) -> BadRow:
    if text == "-1":
        return BadRow(
            "the label is -1, which often means unlabelled",
            "If it is a class, list it with the others in data.labels",
        )
    numbered = _INTEGER.fullmatch(text) and not any(_INTEGER.fullmatch(name) for name in names)
    return BadRow(
        f"the label {quoted(text)} is not one of the classes ({listed(names, 6)})",
        "A list in data.labels counts from 0; for other numbers give a name-to-number mapping"
        if numbered
        else "Correct it, add training rows for it",
    )


def from_file(path: Path) -> Naming:
    """A JSON list or mapping, a table of numbers and names, or one name on each line."""
    source_file = SourceFile(path, str(path))
    try:
        with open_text(source_file) as stream:
            content = stream.read(2**24)
        if path.suffix.lower() == ".json":
            pairs = _json_pairs(json.loads(content))
        elif path.suffix.lower() in (".csv", ".tsv"):
            source_file.wanted = frozenset({"1", "2"})
            rows = [
                row
                for c in delimited.read(source_file)
                for row in zip(*c.columns.values(), strict=True)
            ]
            pairs = [(a, b) for a, b in rows if _INTEGER.fullmatch(a) or _INTEGER.fullmatch(b)]
            if len(pairs) < len(rows) - 1:
                raise ValueError("each row after the header needs a number")
        else:
            return _checked([name.strip() for name in content.strip().splitlines()], path)
        if all(_INTEGER.fullmatch(second) for _, second in pairs):
            naming = {name.strip(): int(number) for name, number in pairs}
        else:
            naming = {name.strip(): int(number) for number, name in pairs}
        _checked([name for name, _ in pairs], path)
        _checked([name for _, name in pairs], path)
        return naming
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Refused(
            f"data.labels: {path} can't be read ({first_line(error)}). Give one name on each line, "
            "a table of numbers and names, JSON, or a list such as [art, biology]."
        ) from None


def _json_pairs(value: object) -> list[tuple[str, str]]:
    items = value.items() if isinstance(value, dict) else ((n, i) for i, n in enumerate(value))  # type: ignore[arg-type,var-annotated]
    return [(str(first), str(second)) for first, second in items]


def _checked(names: list[str], path: Path) -> list[str]:
    if not names or "" in names or len(set(names)) < len(names):
        raise Refused(f"data.labels: {path} has an empty or repeated entry. Give each class once.")
    return names
