"""Skips the rows that an annotator has rejected, in the exports of Prodigy and Label Studio."""

from collections.abc import Callable, Iterator
from typing import Any

from tunewell.data.labels.label_cells import flag_of
from tunewell.data.labels.spans import NOT_ANNOTATED, finished_annotations, lists_annotations
from tunewell.data.rows import Chunk, Pointless, Remark
from tunewell.data.sources.formats import SourceFile

_PRODIGYS_COLUMNS = frozenset({"_input_hash", "_task_hash", "_view_id", "spans", "accept"})
_ANSWERS = ("accept", "reject", "ignore")
_ANNOTATION_COLUMNS = ("annotations", "completions")  # Label Studio's, since and before 1.0
_ONE_SUGGESTION = Remark(
    "Prodigy has asked about a single entity, and all other words are learned as none",
    "Complete these rows with ner.silver-to-gold",
)

Read = Callable[[], Iterator[Chunk]]  # reads the file from its start, with every column


def is_prodigys(sample: Chunk) -> bool:
    """Return whether rows come from Prodigy, whose `answer` is accept, reject or ignore."""
    if not _PRODIGYS_COLUMNS & sample.columns.keys():
        return False
    answers = [cell for cell in sample.cells("answer") if cell]
    return bool(answers) and all(answer in _ANSWERS for answer in answers)


def is_label_studios(sample: Chunk) -> bool:
    """Return whether rows come from Label Studio, whose annotations may have been cancelled."""
    cells = (cell for name in _ANNOTATION_COLUMNS for cell in sample.cells(name))
    is_flat = {"was_cancelled", "annotation_id"} <= sample.columns.keys()
    return is_flat or any(map(lists_annotations, cells))


def without_cancelled(read: Read, source_file: SourceFile) -> Iterator[Chunk]:
    """Removes Label Studio's cancelled annotations, and skips the rows that have no other."""
    in_use = source_file.kept_columns or _ANNOTATION_COLUMNS
    for chunk in read():
        skipped = list(map(flag_of, chunk.cells("was_cancelled")))
        for name in chunk.columns.keys() & _ANNOTATION_COLUMNS & set(in_use):
            cells = chunk.columns[name] = chunk.cells(name)
            for position, cell in enumerate(cells):
                if cell == [] or lists_annotations(cell):
                    cells[position] = finished_annotations(cell)
                    skipped[position] = skipped[position] or not cells[position]
        for position, is_skipped in enumerate(skipped):
            if is_skipped:
                chunk.faults.setdefault(position, Pointless(NOT_ANNOTATED))
        yield chunk


def accepted_in_prodigy(read: Read, source_file: SourceFile) -> Iterator[Chunk]:
    """Skips the rows that were rejected or ignored, and gives a text's classes as `label`."""
    learns_answers = "answer" in source_file.wanted
    if "only label" not in source_file.learned:
        source_file.learned["only label"] = _only_label(read)
    only_label = None if learns_answers else source_file.learned["only label"]
    if only_label:
        source_file.note(
            f"every row asks about the label {only_label}, so the rejected ones have the label "
            f"NOT_{only_label}."
        )
    for chunk in read():
        answers = chunk.cells("answer")
        if not learns_answers:
            chunk.columns.pop("answer", None)
        if only_label:
            labels = {"accept": only_label, "reject": f"NOT_{only_label}"}
            chunk.columns["label"] = [labels.get(str(answer)) for answer in answers]
        elif "accept" in chunk.columns and "accept" not in source_file.wanted:
            chunk.columns.setdefault("label", chunk.columns.pop("accept"))
        for position, (answer, view) in enumerate(
            zip(answers, chunk.cells("_view_id"), strict=True)
        ):
            if answer == "ignore":
                chunk.faults.setdefault(position, Pointless("the annotator has ignored the row"))
            elif answer == "reject" and not (learns_answers or only_label):
                chunk.faults.setdefault(position, Pointless("the annotator has rejected the row"))
            elif view == "ner" and "spans" in source_file.wanted:
                chunk.remark(position, _ONE_SUGGESTION)
        yield chunk


def _only_label(read: Read) -> str | None:
    """Return the label that every row of a yes-or-no task asks about, or None in other tasks.

    In such a task, a rejected row is a negative example.
    """
    first: Any = None
    has_rejected = False
    for chunk in read():
        for label, answer in zip(chunk.cells("label"), chunk.cells("answer"), strict=True):
            if answer in ("accept", "reject"):
                first = first or label
                if not isinstance(label, str) or label != first:
                    return None
                has_rejected |= answer == "reject"
    return first if has_rejected else None
