"""Tokenizes a split's rows into the token cache, and selects the examples that can be used."""

import uuid
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.data import cache, columns
from tunewell.data.checks import survey, unread
from tunewell.data.checks.remarks import Tally
from tunewell.data.encoding import EncodedChunk
from tunewell.data.examples import Examples
from tunewell.data.labels.targets import Targets
from tunewell.data.media import references
from tunewell.data.rows import BadRow, Chunk, folded
from tunewell.data.sources.stream import Rows
from tunewell.errors import Refused
from tunewell.job import code
from tunewell.prepare.changed_text import ChangedText, text_columns
from tunewell.prepare.first_rows import first_chunk, report_notes, require_columns
from tunewell.prepare.sources import OpenSource
from tunewell.tasks.base import Task

Skipped = list[dict[str, Any]]  # each row's file, line and reason


def tokenize(sources: list[tuple[Task, Rows]], *, grouped: bool = False) -> cache.Cache:
    """Tokenize a split's rows into the token cache, unless they are cached, and return the cache.

    Args:
        sources: The rows of each source, with the task that reads its columns.
        grouped: Whether `data.group_by` applies.
    """
    filled = cache.open_or_fill([_recipe(task, rows, grouped) for task, rows in sources])
    sources[0][0].spec.is_shown_media |= filled.has_media
    return filled


def _recipe(task: Task, rows: Rows, grouped: bool) -> cache.Recipe:
    """Bundle a source's rows with the function that tokenizes them and the cache's key."""
    data = task.job.data
    spec = task.spec
    key: dict[str, Any] = {
        "task": _identity(str(task.job.task)),
        "settings": task.cache_key(),
        "tokenizer": spec.tokenizer_fingerprint(),
        "template": task.renderer.chat_template if task.renderer else None,
        "model": [spec.config.model_type, spec.needed_rows],
    }
    if spec.media:  # Paths of media are relative to the data files' folders.
        key["folders"] = [str(references.folder_for(path)) for path, _ in rows.files]
        key["processor"] = spec.source.processor_settings()
        if rows.source.title:  # In rows from Python, they are relative to the working folder.
            key["folders"] = str(Path.cwd())
    changed_text = (
        ChangedText(task.tokenizer, writes=task.head.is_generative, renderer=task.renderer)
        if task.tokenizer is not None
        else None
    )

    def encode(chunk: Chunk) -> EncodedChunk:
        encoded = task.encode_chunk(chunk)
        if changed_text:
            changed_text.check(chunk, text_columns(task.roles), encoded)
        return encoded

    return cache.Recipe(
        rows,
        encode,
        task.wanted,
        task.field_types,
        key,
        label_column=task.roles["label"][0] if len(task.roles.get("label", ())) == 1 else None,
        group_by=data.group_by if grouped else None,
        skip_bad_rows=data.on_bad_row == "skip",
        refuse_too_long=data.on_too_long == "refuse",
        roles=task.roles,
        every_column=task.reads_every_column,
    )


def reading_warnings(task: Task, source: OpenSource, tally: Tally) -> list[str]:
    """Return warnings about a source's doubtful rows, and its unread columns that may matter."""
    needless = {*source.needless, *map(folded, task.job.eval.slices or ())}
    about_columns = unread.warnings(
        [name for name in tally.unread if name not in needless],
        source.roles,
        task.head.column_topics,
        task.detector.fits,
        task.job.data.ignore_columns or [],
        source.key,
    )
    messages = [f"{source.rows.title}: {message}" for message in about_columns]
    return messages + tally.warnings(source.rows.file_titles)


def _identity(task: str) -> str:
    """Return the string that identifies a task in the cache's key.

    A user's task is identified by a fingerprint of its code. Without a file to fingerprint it gets
    a random id, so that its cache is never reused.
    """
    if not code.is_reference(task):
        return task
    return f"{code.fingerprint(task, 'task') or uuid.uuid4()}:{code.name_of(task)}"


def usable_examples(
    source: cache.Cache,
    targets: Targets,
    on_bad_row: str,
    skipped: Skipped,
    *,
    has_teacher: bool = False,
) -> Examples:
    """Return the cache's examples that have a valid label, and add all other rows to `skipped`.

    An invalid label is refused instead if `on_bad_row` says so. With a teacher, an example needs no
    label.
    """
    left_out = list(source.skipped())
    meanings, faults = targets.meanings(source.label_cells)
    is_unlabelled = np.zeros(len(source), bool)
    if has_teacher and targets.kind != "none":
        is_unlabelled = _without_label(source, faults)
    is_usable = is_unlabelled | ~np.isin(source.columns["labels"], list(faults))
    for example in np.flatnonzero(~is_usable).tolist():
        fault = faults[source.columns["labels"][example]]
        place = source.place(example)
        if on_bad_row == "refuse":
            raise cache.refusal(survey.where(place), fault)
        left_out.append(place | {"reason": fault.cause})
    usable_counts = np.bincount(source.columns["sources"][is_usable], minlength=len(source.sources))
    for rows, count in zip(source.sources, usable_counts, strict=True):
        if not count:
            own = [row for row in left_out if row["file"] in rows.file_titles]
            why = f" At {survey.where(own[0])}, {own[0]['reason']}." if own else ""
            raise Refused(
                f"{rows.title} has no usable row.{why} Correct the rows, or raise data.max_length."
            )
    skipped += left_out
    examples = Examples(source, np.flatnonzero(is_usable), meanings)
    examples.soft_meanings = targets.soft_meanings(source.label_cells)
    examples.unlabelled_ids = is_unlabelled
    return examples


def _without_label(source: cache.Cache, faults: dict[int, BadRow]) -> np.ndarray:
    """Flag the examples whose label is empty or -1, or whose file has no such column."""
    blanks = [index for index in faults if source.label_cells[index].text in ("", "-1")]
    has_column = [columns.without_answers(r.roles) != r.roles for r in source.recipes]
    return (
        np.isin(source.columns["labels"], blanks) | ~np.array(has_column)[source.columns["sources"]]
    )


def read_corpus(task: Task, rows: Rows, skipped: Skipped) -> Examples:
    """Tokenize `data.corpus`, the passages that retrieval searches, and return them as examples.

    They are read from the column that the source names, that was trained on, or of a usual name.
    """
    role = "positive"
    given = rows.source.columns.roles() if rows.source.columns else {}
    names = columns.names_in(given) or columns.find_texts(
        first_chunk(rows, {}), task.roles.get(role), "data.corpus.columns"
    )
    require_columns(rows, {role: names})
    report_notes(rows)
    passages = tokenize([(type(task)(task.spec, task.job, {role: names}), rows)])
    return usable_examples(passages, Targets(), task.job.data.on_bad_row, skipped)
