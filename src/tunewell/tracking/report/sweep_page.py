"""Renders a sweep's report: its trials, and a plot of the score against each searched key."""

import math
from pathlib import Path
from typing import Any

from tunewell.files import write_text
from tunewell.judging.comparison import settings_of
from tunewell.judging.verdict import Verdict, figure
from tunewell.runs import repeats
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import SweepRecord, SweepTrial
from tunewell.tracking.report import charts, spare, tables
from tunewell.tracking.report.page import TEMPLATES

MAX_LABEL = 14  # characters under a tick


def write(path: Path, record: SweepRecord, state: str, reason: str | None = None) -> None:
    """Writes the page into the sweep's folder.

    Args:
        path: The sweep's folder.
        record: Its trials.
        state: running, succeeded, failed or interrupted.
        reason: Why it has failed.
    """
    if state == "running":
        spare.write(path, _render(path, record, "interrupted", None))
    write_text(path / "report.html", _render(path, record, state, reason))


def _render(path: Path, record: SweepRecord, state: str, reason: str | None) -> str:
    winner = None
    if state == "succeeded":
        winner = _winner(path, record)
    return TEMPLATES.get_template("sweep.html").render(
        name=path.name,
        record=record,
        state=state,
        reason=reason,
        states=[_state_of(path, trial, state) for trial in record.trials],
        rows=_scored_rows(path, record),
        winner=winner,
        charts=list(filter(None, (_scatter(record, key) for key in record.space))),
    )


def _winner(path: Path, record: SweepRecord) -> dict[str, Any]:
    """Return the best trial's evaluation score, and its verdict, which may be on the test rows."""
    summary = repeats.marked_summary(RunFolder(path.with_name(str(record.best))))
    score = summary.get(f"eval/{record.metric}")
    return {
        "score": None if score is None else figure(score),
        "verdict": Verdict.from_summary(summary),
    }


def _scored_rows(path: Path, record: SweepRecord) -> str:
    """Return a phrase that names the rows on which the trials are ranked."""
    for trial in record.trials:
        run = RunFolder(path.with_name(trial.run))
        if trial.score is not None and run.job.exists():
            return tables.origin_of_rows("eval", settings_of(run))
    return "the evaluation rows"


def _state_of(path: Path, trial: SweepTrial, sweep_state: str) -> str:
    """Return the state to show for a trial, correcting "running" if the sweep has stopped."""
    if trial.state != "running" or sweep_state == "running":
        return trial.state
    if RunFolder(path.with_name(trial.run)).is_submitted:
        return "left to its cluster: see its own page"
    return "interrupted"


def _scatter(record: SweepRecord, key: str) -> charts.Chart | None:
    """Plot the trials' scores against their values of one searched key."""
    candidates = record.space[key]
    if isinstance(candidates, list) and all(isinstance(each, int | float) for each in candidates):
        candidates = sorted(candidates)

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
    return charts.scatter(f"eval/{record.metric} by {key}", series, ticks)
