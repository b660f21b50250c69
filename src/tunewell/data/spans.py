"""Entities by their characters, as Doccano, Label Studio, Prodigy and spaCy export them."""

import ast
import json
from contextlib import suppress
from typing import Any, NamedTuple

from tunewell.data.rows import BadRow, Pointless, as_text
from tunewell.errors import quoted

_FIX = "Give each span as [start, end, label]"


class Span(NamedTuple):
    start: int
    end: int
    label: str


def parse_cell(cell: Any) -> Any:
    """In a table, a list is a text: JSON, or as Python prints it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def holds_spans(cell: Any) -> bool:
    try:
        return bool([_fields(item) for item in _items(parse_cell(cell))])
    except BadRow:
        return False


def spans_of(cell: Any, text: str, *, lists_annotators: bool = False) -> list[Span]:
    """Returns the distinct spans in the text's order, without the white space at their ends.

    With `lists_annotators`, an empty cell means that nobody has looked at the text yet.
    """
    cell = parse_cell(cell)
    if lists_annotators and not cell:
        raise Pointless("the text has not been annotated")
    spans = set()
    for item in _items(cell):
        start, end, label, marked = _fields(item)
        if marked is not None and text[start:end].strip() != marked.strip():
            start, end = _from_utf16(text, start, end, marked)
        if not 0 <= start < end <= len(text):
            cause = f"the span from {start} to {end} is not within the {len(text):,} characters"
            raise BadRow(cause, "Count from 0, up to the character after its last")
        inside = text[start:end]
        if inside.isspace():
            raise BadRow(f"the span from {start} to {end} holds only white space")
        start += len(inside) - len(inside.lstrip())
        spans.add(Span(start, start + len(inside.strip()), label))
    return sorted(spans)


def _items(cell: Any) -> list[Any]:
    if isinstance(cell, dict) and "entities" in cell:
        cell = cell["entities"]
    if cell is None or cell == "" or cell != cell:  # which only NaN doesn't equal
        return []
    if isinstance(cell, dict) and isinstance(cell.get("start"), list):  # as `datasets` stores them
        return [
            dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=False)
        ]
    if not isinstance(cell, list | tuple):
        raise BadRow(f"the spans are {quoted(cell)}, not a list", _FIX)
    if cell and all(isinstance(item, dict) and "result" in item for item in cell):
        return _label_studios(list(cell))
    return list(cell)


def _label_studios(annotations: list[dict[str, Any]]) -> list[Any]:
    """The spans of the annotation that is marked as the truth, or else of the latest."""
    done = [each for each in annotations if not each.get("was_cancelled")]
    if not done:
        raise Pointless("the text has not been annotated")
    chosen = next((each for each in done if each.get("ground_truth")), done[-1])
    values = [each.get("value") for each in chosen["result"] or () if isinstance(each, dict)]
    return [value for value in values if isinstance(value, dict) and "labels" in value]


def _fields(item: Any) -> tuple[int, int, str, str | None]:
    """A span's start, end and label, and the marked text if it is given."""
    start = end = label = marked = None
    if isinstance(item, list | tuple) and len(item) == 3:
        start, end, label = item
    elif isinstance(item, dict):
        start, end = (
            _first_of(item, (name, f"{name}_offset", f"{name}_char")) for name in ("start", "end")
        )
        label = _first_of(item, ("label", "labels", "type", "entity_group", "entity"))
        marked = item.get("text")
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if not (_is_offset(start) and _is_offset(end) and isinstance(label, str | int)) or label == "":
        raise BadRow(f"{quoted(item)} is not a span with one label", _FIX)
    marked = marked if isinstance(marked, str) else None
    return int(str(start)), int(str(end)), as_text(label, "label").strip(), marked


def _first_of(item: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((item[name] for name in names if item.get(name) is not None), None)


def _is_offset(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value.isdecimal())


def _from_utf16(text: str, start: int, end: int, marked: str) -> tuple[int, int]:
    """Tools that run in a browser count an emoji as two characters."""
    units = text.encode("utf-16-le")
    first, last = (len(units[: 2 * at].decode("utf-16-le", "replace")) for at in (start, end))
    if text[first:last].strip() == marked.strip():
        return first, last
    if text[start:end].replace("\n", "\\n").strip() == marked.strip():  # as Label Studio has it
        return start, end
    cause = f"the span {quoted(marked)} is said to lie where the text has {quoted(text[start:end])}"
    raise BadRow(cause, "Export the text as it was annotated")
