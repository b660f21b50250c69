"""Writes each line of a run's metrics, and passes it to the job's callbacks."""

from typing import Any

from tunewell.errors import Failed
from tunewell.job import code
from tunewell.job.schema import Job
from tunewell.runs import endings
from tunewell.runs.folder import RunFolder, finite


class MetricsLog:
    """Appends lines to the run's `metrics.jsonl`, and passes each to the user's callbacks.

    Every worker executes the callbacks' files, but only the main worker writes and calls them.
    """

    def __init__(self, folder: RunFolder, job: Job, is_main: bool) -> None:
        self._folder = folder
        self._is_main = is_main
        self._callbacks = [
            (code.name_of(reference), code.load(reference, "train.callbacks"))
            for reference in job.train.callbacks or ()
        ]

    def add(self, line: dict[str, Any]) -> None:
        if not self._is_main:
            return
        self._folder.add_metrics(line)
        for name, callback in self._callbacks:
            try:
                callback(finite(line))
            except Exception as error:
                cause = f"The callback {name} failed ({code.describe_error(error)})"
                raise Failed(endings.failure(self._folder, cause)) from error
