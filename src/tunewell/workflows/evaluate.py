"""Implements the commands `eval` and `compare`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewell.errors import Refused
from tunewell.inference import tables
from tunewell.inference.model import open_rows
from tunewell.inference.request import open_request
from tunewell.job import loading
from tunewell.judging import comparison
from tunewell.runs.folder import find, look_up
from tunewell.workflows.status import current_status

if TYPE_CHECKING:
    from tunewell.inference.scoring import Scored


def evaluate(
    run: str, data: Any, overrides: Sequence[str], output: Path, details: bool, errors: Path | None
) -> dict[str, Any]:
    """Score a model on `data` and return its metrics. With `errors`, write its mistakes there."""
    with _scored(run, data, overrides, output, errors) as scored:
        if errors:
            tables.write_records(errors, scored.mistakes())
        return scored.result(details)


def compare(
    first: str, second: str, data: Any, overrides: Sequence[str], output: Path
) -> dict[str, Any]:
    """Compare two models row by row on `data`, or on their runs' stored results if it is None."""
    asked = [word.partition("=")[2] for word in overrides if word.startswith("eval.metric=")]
    metric = asked[-1].removeprefix("eval/") if asked else None
    if any(word.startswith("eval.slices") for word in overrides):
        raise Refused("compare has no slices. Give eval.slices to `tunewell eval`, for each model.")
    if data is None:
        loading.require_only(overrides, ("eval.metric",), "without DATA, since no model is run")
        folders = find(first, output), find(second, output)
        for folder in folders:
            state = current_status(folder).state  # This also syncs a remote run's local copy.
            if state != "succeeded":
                raise Refused(
                    f"The run {folder.path.name} has no result yet: it is {state}. Resume it, "
                    "or wait."
                )
        return comparison.of_runs(*folders, metric)
    if isinstance(data, str) and data == "-":
        raise Refused("compare reads DATA twice, so it can't be standard input. Give a file.")

    data = list(data) if isinstance(data, Iterator) else data
    recorded = []
    for run in (first, second):
        with _scored(run, data, overrides, output, allows_missing_labels=True) as scored:
            recorded.append(scored.outcomes())
    a, b = (look_up(run, output) for run in (first, second))
    names = a.path.name if a else first, b.path.name if b else second
    result = comparison.compare(recorded[0], recorded[1], names, metric)
    return result | {"keys": comparison.differing_keys(a, b) if a and b else {}}


@contextmanager
def _scored(
    run: str,
    data: Any,
    overrides: Sequence[str],
    output: Path,
    errors: Path | None = None,
    *,
    allows_missing_labels: bool = False,
) -> Iterator["Scored"]:
    """Evaluate a model on `data`, and yield the outcome.

    The rows can still be read within the block, even if they were passed from Python.
    """
    request = open_request(run, overrides, output, "eval")
    with open_rows(request, data) as new:
        if errors:
            tables.require_writable(errors, [new.rows], "--errors")
        from tunewell.inference import scoring
        from tunewell.inference.predictor import Predictor

        predictor = Predictor(request, claims_process=True)
        yield scoring.evaluate(predictor, new, allows_missing_labels=allows_missing_labels)
