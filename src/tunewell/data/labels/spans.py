"""Reads entities given by character offsets, as Doccano, Label Studio, Prodigy and spaCy do."""

import ast
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tunewell.data.labels import offsets
from tunewell.data.labels.offsets import Counting, Decision, Text, Written
from tunewell.data.rows import BadRow, Chunk, Pointless, Remark, as_text, joined
from tunewell.errors import quoted

NOT_ANNOTATED = "the text has not been annotated"
_FIX = "Give each span as [start, end, label]"


class Span(NamedTuple):
    """A labelled entity, which covers the characters `text[start:end]`."""

    start: int
    end: int
    label: str


def parse_cell(cell: Any) -> Any:
    """Parse a table's cell that holds a list or an object, as JSON or as Python prints it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def holds_spans(cell: Any) -> bool:
    """Return whether a cell holds at least one span, and nothing else."""
    try:
        return bool([_fields(item) for item in _items(parse_cell(cell))])
    except BadRow:
        return False


def spans_of(
    cell: Any, content: str, decide: Callable[[], Decision]
) -> tuple[list[Span], list[Remark]]:
    """Return a row's distinct spans in the text's order, and what is doubtful about them.

    Args:
        cell: The spans, as the file has them.
        content: The row's text.
        decide: Says what the file's offsets count. It is called only where that matters.
    """
    text = Text(content)
    remarks = []
    written = _written(cell)
    if len(written) < len(_items(parse_cell(cell))):
        fix = "Check that no other label belongs there"
        remarks.append(Remark("a span is left out, as the annotator has rejected it", fix))
    counting = Counting.CHARACTERS
    unmarked = [span for span in written if span.marked is None]
    if any(len({text.entity(span, way) for way in text.countings}) > 1 for span in unmarked):
        counting, doubts = _counting_of_row(text, unmarked, decide())
        remarks += doubts
    return sorted({_in_characters(text, span, counting) for span in written}), remarks


def decide_counting(chunk: Chunk, roles: dict[str, list[str]]) -> Decision:
    """Infer the unit of the span offsets, such as UTF-16, in the file that a chunk is from."""

    def rows() -> Iterator[tuple[str, list[Written]]]:
        for part in chunk.whole_file():
            for position, cells in enumerate(part.rows(roles)):
                if position not in part.faults:
                    with suppress(BadRow):  # It is raised again when the row is encoded.
                        yield joined(cells["text"], "text"), _written(cells["spans"][0])

    first = next(chunk.whole_file())
    is_doccanos = "comments" in first.columns or "start_offset" in str(first.rows(roles)[:100])
    return offsets.decide(rows(), Counting.UTF16 if is_doccanos else Counting.CHARACTERS)


def _counting_of_row(
    text: Text, spans: list[Written], decision: Decision
) -> tuple[Counting, list[Remark]]:
    """Return the unit of one row's span offsets, and a remark if that is in doubt.

    It is the file's unit, unless the row plainly uses UTF-16 units in a file of characters, or the
    reverse. That happens where spans that were made in Python are corrected in a browser.
    """
    chosen = decision.counting
    other = Counting.UTF16 if chosen is Counting.CHARACTERS else Counting.CHARACTERS
    spans = [span for span in spans if text.entity(span, chosen) != text.entity(span, other)]
    own, others = (sum(text.misfits(span, way) for span in spans) for way in (chosen, other))
    fits_only_other = own > offsets.CUTS_WORD and not others
    if fits_only_other and chosen in (Counting.CHARACTERS, Counting.UTF16):
        return other, []
    if decision.is_certain or not spans or others > own:
        return chosen, []
    remark = Remark(
        "the file doesn't show whether offsets count an emoji as one character or, as Doccano "
        f"does, as two. They are read as {chosen.value}",
        'If the entities are shifted, give each span its text, as in {"start": 3, "end": 7, '
        '"label": "CITY", "text": "Oslo"}',
        (*offsets.TWO_UNITS.findall(text.text)[:1], text.entity(spans[0], chosen) or ""),
    )
    return chosen, [remark]


def _in_characters(text: Text, span: Written, counting: Counting) -> Span:
    """Convert a span's offsets to characters, and trim the white space at its ends.

    If the file gives the span's text, that decides the unit of the offsets.
    """
    start, end, label, marked = span
    if marked is not None:
        fitting = next((way for way in text.countings if text.has_marked_text(span, way)), None)
        if fitting is None:
            found = quoted(text.text[start:end])
            cause = f"the span {quoted(marked)} is said to lie where the text has {found}"
            raise BadRow(cause, "Export the text as it was annotated")
        counting = fitting
    place = text.locate(span, counting)
    if place is None and counting is not Counting.CHARACTERS:
        cause = f"the span from {start} to {end} doesn't fit the text in {counting.value}"
        raise BadRow(cause, "Count as the file's other spans do")
    if place is None:
        cause = f"the span from {start} to {end} is not within the {len(text.text):,} characters"
        raise BadRow(cause, "Count from 0, up to the character after its last")
    inside = text.text[slice(*place)]
    if inside.isspace():
        raise BadRow(f"the span from {start} to {end} holds only white space")
    start = place[0] + len(inside) - len(inside.lstrip())
    return Span(start, start + len(inside.strip()), label)


def _written(cell: Any) -> list[Written]:
    """Return a cell's spans, without those that were turned down in Prodigy."""
    return [
        _fields(item)
        for item in _items(parse_cell(cell))
        if not (isinstance(item, dict) and item.get("answer") in ("reject", "ignore"))
    ]


def _items(cell: Any) -> list[Any]:
    """List a cell's spans as the file has them, in whichever tool's layout."""
    if isinstance(cell, dict) and "entities" in cell:
        cell = cell["entities"]
    if cell is None or cell == "" or cell != cell:  # Only NaN differs from itself.
        return []
    if isinstance(cell, dict) and isinstance(cell.get("start"), list):  # as `datasets` stores them
        return [
            dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=False)
        ]
    if not isinstance(cell, list | tuple):
        raise BadRow(f"the spans are {quoted(cell)}, not a list", _FIX)
    if lists_annotations(cell):
        return _label_studios(list(cell))
    return list(cell)


def lists_annotations(cell: Any) -> bool:
    """Return whether a cell is Label Studio's list of what each annotator has made of a row."""
    is_list = isinstance(cell, list) and bool(cell)
    return is_list and all(isinstance(item, dict) and "result" in item for item in cell)


def finished_annotations(annotations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return those of Label Studio's annotations that were not cancelled."""
    return [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]


def _label_studios(annotations: list[dict[str, Any]]) -> list[Any]:
    """Return the spans of Label Studio's ground-truth annotation, or else of its latest."""
    done = finished_annotations(annotations)
    if not done:
        raise Pointless(NOT_ANNOTATED)
    chosen = next((each for each in done if each.get("ground_truth")), done[-1])
    values = [each.get("value") for each in chosen["result"] or () if isinstance(each, dict)]
    return [value for value in values if isinstance(value, dict) and "labels" in value]


def _fields(item: Any) -> Written:
    """Read a span's start, end, label and any marked text, or raise `BadRow`."""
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
    return Written(int(str(start)), int(str(end)), as_text(label, "label").strip(), marked)


def _first_of(item: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((item[name] for name in names if item.get(name) is not None), None)


def _is_offset(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value.isdecimal())
