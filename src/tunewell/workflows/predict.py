"""Implements the `predict` command. Torch is imported only once the arguments are checked."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunewell.console import say, short_path
from tunewell.errors import Refused, plural
from tunewell.inference import tables
from tunewell.inference.model import open_rows
from tunewell.inference.options import Options
from tunewell.inference.request import open_request


def predict(
    run: str,
    data: Any,
    overrides: Sequence[str],
    options: Options,
    to: str | os.PathLike[str] | None,
    output: Path,
    on_result: Callable[[dict[str, Any]], object],
) -> None:
    """Run a model on `data`, and call `on_result` with each row's result as soon as it is ready.

    With `to`, also write the results to that file.
    """
    if to and options.keep:
        raise Refused("--keep would have no effect: --to writes every column. Leave it out.")
    request = open_request(run, overrides, output, "predict")
    with open_rows(request, data) as new:
        if to:
            tables.require_writable(Path(to), [new.rows])
        from tunewell.inference import prediction
        from tunewell.inference.predictor import Predictor

        def results() -> Iterator[dict[str, Any]]:
            for result in prediction.predict(Predictor(request, claims_process=True), new, options):
                on_result(result)
                yield result

        if to:
            count = tables.write(Path(to), results(), new)
            say(f"Wrote {plural(count, 'row')} to {short_path(Path(to))}")
        else:
            for _ in results():
                pass
