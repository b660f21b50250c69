"""Checks the columns of `eval.slices`, and keeps them from being guessed as a model's input."""

from collections.abc import Callable, Sequence

from tunewell.data import columns
from tunewell.data.cache import Cache
from tunewell.data.columns import Roles
from tunewell.data.rows import Chunk, folded
from tunewell.errors import Refused
from tunewell.tasks.base import Task
from tunewell.tasks.detect.guessing import Guess
from tunewell.tasks.evaluating import why_no_row_scores


def guess_around(slices: Sequence[str], given: Roles, guess: Callable[[list[str]], Guess]) -> Guess:
    """Guess a file's roles so that a column to slice by may be the answer, but is no input.

    It is an input only if the job says so in `given`, or if the file can't be read without it.
    `guess` takes the columns that are to play no role.
    """
    names = [folded(name) for name in slices]
    try:
        first = guess([])
    except Refused:
        if not names:
            raise
        return guess([name for name in names if name not in columns.LABELS])
    inputs = columns.without_answers(first.roles)
    guessed = columns.names_in({role: own for role, own in inputs.items() if role not in given})
    misread = [name for name in names if name in map(folded, guessed)]
    try:
        return guess(misread) if misread else first
    except Refused:
        return first


def require_scorable(task: Task, caches: Sequence[Cache], names: Sequence[str]) -> None:
    """Refuse slices if the metric has no value for each row, or a cache's file lacks a column."""
    cause = why_no_row_scores(task)
    if cause:
        raise Refused(f"eval.slices can't be scored, since {cause}, or remove the key.")
    for cache in caches:
        for chunk, name in missing(cache, names):
            columns.require(chunk, {"eval.slices": [name]})


def missing(cache: Cache, names: Sequence[str]) -> list[tuple[Chunk, str]]:
    """List each of the columns that a file of the cache lacks, with that file's first rows."""
    found = []
    for recipe in cache.recipes:
        for chunk in recipe.rows.first_chunks([*recipe.columns, *names]):
            for name in names:
                # In JSON, only later rows may have the column.
                if not (chunk.has(name) or any(later.has(name) for later in chunk.whole_file())):
                    found.append((chunk, name))
    return found
