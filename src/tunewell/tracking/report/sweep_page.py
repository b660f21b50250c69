"""A sweep's page: the score against each key, and the trials."""

import math
from pathlib import Path
from typing import Any

from tunewell.judging.verdict import Verdict
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import SweepRecord
from tunewell.tracking.report import charts
from tunewell.tracking.report.page import TEMPLATES

MAX_LABEL = 14  # characters under a tick


def render(path: Path, record: SweepRecord) -> str:
    summary = RunFolder(path.with_name(record.best)).read_summary().to_dict() if record.best else {}
    return TEMPLATES.get_template("sweep.html").render(
        name=path.name,
        record=record,
        verdict=Verdict.from_summary(summary),
        charts=list(filter(None, (_scatter(record, key) for key in record.space))),
    )


def _scatter(record: SweepRecord, key: str) -> charts.Chart | None:
    candidates = record.space[key]

    def place(value: Any) -> float:
        if isinstance(candidates, list):
            return candidates.index(value)
        return math.log10(value) if "log" in candidates else float(value)

    if isinstance(candidates, list):
        ticks = [(place(value), str(value)[-MAX_LABEL:]) for value in candidates]
    else:
        low, high = next(iter(candidates.values()))
        middle = math.sqrt(low * high) if "log" in candidates else (low + high) / 2
        ticks = [(place(value), f"{value:.3g}") for value in (low, middle, high)]
    series = [
        [
            (place(t.values[key]), t.score)
            for t in record.trials
            if t.state == state and t.score is not None
        ]
        for state in ("succeeded", "pruned")
    ]
    return charts.scatter(f"{record.metric} by {key}", series, ticks)
