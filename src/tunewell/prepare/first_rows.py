"""Reads the first rows of a source, which is enough to guess and to check its columns."""

from collections.abc import Collection

from tunewell.console import say, warn
from tunewell.data import columns
from tunewell.data.columns import Roles
from tunewell.data.rows import Chunk
from tunewell.data.sources.stream import Rows


def first_chunk(rows: Rows, given: Roles) -> Chunk:
    """Read the first rows, with all their columns.

    `given` are the roles that the job sets. If their columns are numbers, no header is expected.
    """
    rows.roles = given
    return next(rows.first_chunks(columns.names_in(given)))


def require_columns(rows: Rows, roles: Roles, optional: Collection[str] | None = None) -> None:
    """Refuse a source unless each of its files begins with the columns of `roles`.

    All files are checked now, so that a fault in the last one isn't found only after the others
    have been tokenized. The roles in `optional` may be missing; by default, those that are usually
    optional.
    """
    rows.roles = roles
    if optional is None:
        optional = columns.optional_among(roles)
    for chunk in rows.first_chunks(columns.names_in(roles)):
        columns.require(chunk, roles, optional=optional)


def report_notes(rows: Rows) -> None:
    """Print how the files were interpreted, as a warning where the reader had to guess."""
    for note, is_doubtful in rows.notes.items():
        report = warn if is_doubtful else say
        report(note)
