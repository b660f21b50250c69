"""Fills the page from one run's folder, or from several to compare them."""

import re
from collections.abc import Sequence
from typing import Any

import jinja2

from tunewell.errors import Refused, plural
from tunewell.judging import comparison
from tunewell.judging.verdict import Verdict
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import Row
from tunewell.tracking.report import charts

MAX_ROWS = 30
MAX_LABELS = 12
MAX_CHARACTERS = 600
STEP_KEYS = (
    "step", "loss", "learning_rate", "grad_norm", "examples", "tokens", "seconds",
    "tokens a second",
)  # fmt: skip
THUMBNAIL = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]+")
FIGURES = ("before/", "eval/", "test/", "merge/", "train/", "best_step", "temperature")


def render(folders: Sequence[RunFolder], statuses: Sequence[dict[str, Any]]) -> str:
    """Returns the page for one run, or for several side by side. Each has one of `statuses`."""
    metrics = [folder.metrics() for folder in folders]
    runs = []
    for folder, status, lines in zip(folders, statuses, metrics, strict=True):
        run = {**status, "name": folder.path.name}
        run["verdict"] = Verdict.from_summary(folder.read_summary().to_dict())
        if lines:  # which are ahead of the status
            run["step"] = lines[-1]["step"]
        runs.append(run)
    conclusions, details = (
        _compared(folders) if len(folders) > 1 else ([], _detail_tables(folders[0]))
    )
    return TEMPLATES.get_template("page.html").render(
        runs=runs,
        comparisons=conclusions,
        charts=_charts(metrics) + _coverage_chart(folders),
        figures=_side_by_side([folder.read_summary().select(*FIGURES) for folder in folders]),
        data=_side_by_side([_data_table(folder) for folder in folders]),
        settings=_side_by_side([comparison.settings_of(folder) for folder in folders]),
        details=details,
        max_rows=MAX_ROWS,
    )


def curves(folder: RunFolder) -> str:
    """Returns only the charts, to stand inside another page."""
    return TEMPLATES.get_template("curves.html").render(charts=_charts([folder.metrics()]))


def _charts(metrics: list[list[dict[str, Any]]]) -> list[charts.Chart]:
    """`metrics` has each run's lines."""
    all_lines = [line for lines in metrics for line in lines]
    for line in all_lines:
        if line.get("seconds"):
            line["tokens a second"] = line["tokens"] / line["seconds"]
    scores = dict.fromkeys(key for line in all_lines for key in line if key.startswith("eval/"))

    drawn = []
    steps = [line for line in all_lines if "loss" in line]
    tasks_own = dict.fromkeys(key for line in steps for key in line if key not in STEP_KEYS)
    for key in ("loss", *tasks_own, *scores, "learning_rate", "grad_norm", "tokens a second"):
        chart = charts.chart(key, [_points(lines, key) for lines in metrics])
        if chart:
            drawn.append(chart)
    return drawn


def _coverage_chart(folders: Sequence[RunFolder]) -> list[charts.Chart]:
    series = [
        [
            (100 * point["coverage"], point["accuracy"])
            for point in reversed(folder.read_evaluation().coverage_curve)
        ]
        for folder in folders
    ]
    chart = charts.chart("accuracy by coverage, in %", series)
    return [chart] if chart else []


def _points(lines: list[dict[str, Any]], key: str) -> list[charts.Point]:
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]


def _detail_tables(folder: RunFolder) -> dict[str, list[Row]]:
    """Returns the tables that the run's task has filled, by their titles."""
    summary = folder.read_summary().to_dict()
    evaluation = folder.read_evaluation()
    baseline = folder.read_baseline()
    untuned_answers = {}
    if baseline:
        untuned_answers = {row["prompt"]: row["text"] for row in baseline.samples}

    tables = {
        "Before and after": [
            {"metric": key, "before": summary[f"before/{key}"], "after": after}
            for key, after in summary.items()
            if f"before/{key}" in summary
        ],
        "Student and teacher": [
            {
                "figure": key.replace("_", " "),
                "student": summary.get(f"student/{key}", summary.get(key)),
                "teacher": summary[f"teacher/{key}"],
            }
            for key in (k.removeprefix("teacher/") for k in summary if k.startswith("teacher/"))
        ],
        "Confusions": evaluation.confusions,
        "Classes, the weakest first": sorted(evaluation.per_class, key=lambda row: row["f1"]),
        "Most confident errors": evaluation.confident_errors,
        "Queries that failed": evaluation.failed_queries,
        "Answering only above a threshold": evaluation.coverage_curve[::2],
        "Sample answers": [
            {
                "prompt": row["prompt"],
                **({"expected": row["expected"]} if "expected" in row else {}),
                "before": untuned_answers.get(row["prompt"]),
                "after": row["text"],
                **{key: row[key] for key in row if key not in ("prompt", "expected", "text")},
            }
            for row in evaluation.samples
        ],
    }
    return {title: rows for title, rows in tables.items() if rows}


def _compared(folders: Sequence[RunFolder]) -> tuple[list[list[str]], dict[str, list[Row]]]:
    """Sets each later run against the first. Returns the conclusions, and titled tables."""
    conclusions, tables = [], {}
    first, *others = folders
    for other in others:
        try:
            result = comparison.of_runs(first, other)
        except Refused as refusal:
            conclusions.append(["These runs can't be compared row by row.", str(refusal)])
            continue
        *figures, conclusion = result["conclusion"][:3]
        conclusions.append([conclusion, *figures, *result["conclusion"][3:]])
        names = {"a": f"A: {first.path.name}", "b": f"B: {other.path.name}"}
        name = other.path.name
        for title, rows in {
            f"Keys that differ in {name}": [
                {"key": k, "a": a, "b": b} for k, (a, b) in result["keys"].items()
            ],
            f"Classes whose F1 changed in {name}": result["classes"],
            f"Better in {name}: {plural(result['rows_better'], 'row')}": result["better"],
            f"Worse in {name}: {plural(result['rows_worse'], 'row')}": result["worse"],
        }.items():
            if rows:
                tables[title] = [
                    {names.get(key, key): cell for key, cell in row.items()} for row in rows
                ]
    return conclusions, tables


def _data_table(folder: RunFolder) -> dict[str, Any]:
    facts = folder.read_setup().data or {}
    table = {}
    for split, count in facts.get("rows", {}).items():
        table[f"rows to {split}"] = count
    for statistic, tokens in facts.get("lengths", {}).items():
        table[f"length, {statistic}"] = tokens
    for key in ("skipped", "truncated", "duplicates"):
        if key in facts:
            table[key] = facts[key]

    counts = facts.get("label_counts", {})
    labels = sorted(counts, key=counts.get, reverse=True)
    if len(labels) > MAX_LABELS:  # the commonest and the rarest stand for all
        half = MAX_LABELS // 2
        labels = labels[:half] + labels[-half:]
    for label in labels:
        table[f"label {label}"] = counts[label]

    for number, warning in enumerate(facts.get("warnings", ()), 1):
        table[f"warning {number}"] = warning
    return table


def _side_by_side(tables: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Returns each run's value for every key that any of them has."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return {key: [table.get(key) for table in tables] for key in keys}


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    if (isinstance(value, float) and abs(value) >= 1000) or (type(value) is int and value >= 10**6):
        words = f"{value:,.0f}"
    elif isinstance(value, float):
        words = f"{value:.4g}"
    elif isinstance(value, list):
        words = ", ".join(str(item) for item in value)
    else:
        words = str(value)
    words = words.encode(errors="backslashreplace").decode()  # a path may not be valid UTF-8
    if len(words) > MAX_CHARACTERS:
        return f"{words[:MAX_CHARACTERS]} [...]"
    return words


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tunewell", "tracking/report"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["shown"] = _format_value
TEMPLATES.tests["thumbnail"] = lambda value: isinstance(value, str) and THUMBNAIL.fullmatch(value)
TEMPLATES.globals["size"] = charts
