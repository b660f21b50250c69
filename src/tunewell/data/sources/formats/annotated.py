"""Recognises tables that annotation tools have exported, in any file format, and converts them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tunewell.data.rows import Chunk, is_filled
from tunewell.data.sources.formats import FormatReader, SourceFile, verdicts, word_rows


def read(reader: FormatReader, source_file: SourceFile, *, has_lines: bool) -> Iterator[Chunk]:
    """Read a table, joining rows of words into sentences and skipping rejected annotations.

    `has_lines` says whether `reader` leaves out blank rows, as the CSV and Excel readers do.
    """
    key = f"layout for {source_file.roles}"
    if key not in source_file.learned:
        source_file.learned[key] = _find_layout(reader, source_file, has_lines)
    layout = source_file.learned[key]
    if layout is None:
        return reader(source_file)
    read_all = partial(_with_every_column, reader, source_file)
    if isinstance(layout, word_rows.RowLayout):
        return word_rows.sentences(read_all(), source_file, layout, has_lines=has_lines)
    if layout == "Prodigy":
        chunks = verdicts.accepted_in_prodigy(read_all, source_file)
    else:
        chunks = verdicts.without_cancelled(read_all, source_file)
    return (_with_columns(chunk, source_file.kept_columns) for chunk in chunks)


def _find_layout(
    reader: FormatReader, source_file: SourceFile, has_lines: bool
) -> word_rows.RowLayout | str | None:
    """Returns the layout of a table of words, or the name of the tool that has written the file."""
    trial = replace(source_file, notes={}, remarks=[], spellings={})
    sample = next(_with_every_column(reader, trial), None)
    if sample is None:
        return None
    if not source_file.is_predicted:  # At inference, rejected rows get a result too.
        if verdicts.is_prodigys(sample):
            return "Prodigy"
        if verdicts.is_label_studios(sample):
            return "Label Studio"
    return word_rows.find_layout(sample, source_file, has_lines=has_lines)


def _with_every_column(reader: FormatReader, source_file: SourceFile) -> Iterator[Chunk]:
    """Read the file with all its columns, and keep its reading progress up to date."""
    whole = replace(source_file, every_column=True, remarks=[])
    for chunk in reader(whole):
        source_file.share_read = whole.share_read
        yield chunk


def _with_columns(chunk: Chunk, kept: frozenset[str]) -> Chunk:
    """Keep only the `kept` columns, or all if it is empty, and list the others as unread."""
    if not kept:
        return chunk
    others = [name for name in chunk.columns if name not in kept]
    unread = [name for name in others if any(map(is_filled, chunk.cells(name)))]
    columns = {name: cells for name, cells in chunk.columns.items() if name in kept}
    return replace(chunk, columns=columns, unread=unread)
