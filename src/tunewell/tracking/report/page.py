"""Renders report.html from one run's folder, or from several to compare them."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tunewell.errors import Refused, plural
from tunewell.judging import comparison
from tunewell.judging.verdict import Verdict
from tunewell.runs import repeats
from tunewell.runs.folder import RunFolder
from tunewell.tracking import public
from tunewell.tracking.report import charts, tables
from tunewell.tracking.report.tables import Section, Table

# The end of the content security policy in head.html.
SIGNATURE = b"""content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">\n<style>"""
MAX_LABELS = 12
MAX_CHARACTERS = 600
STEP_KEYS = (
    "step", "loss", "learning_rate", "grad_norm", "examples", "tokens", "seconds",
    "tokens a second",
)  # fmt: skip
THUMBNAIL = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]+")
FIGURES = (
    "before/", "eval/", "test/", "with_repeats/", "baseline/", "merge/", "train/", "best_step",
    "temperature", "folds/std",
)  # fmt: skip


def render(folders: Sequence[RunFolder], statuses: Sequence[dict[str, Any]]) -> str:
    """Return the HTML report of one run, or of several side by side, given a status for each."""
    return TEMPLATES.get_template("page.html").render(_contents(folders, statuses))


def is_ours(file: Path) -> bool:
    """Whether a file is a page that tunewell has written, judging by how it begins."""
    if file.is_symlink() or not file.is_file():
        return False
    with file.open("rb") as stream:
        return SIGNATURE in stream.read(2**11)


def render_to_share(folder: RunFolder, state: str, *, with_rows: bool) -> str:
    """Returns a run's page for a tracker: without local paths, and with its rows only if asked.

    A failure's reason and the warnings about the data are free text, which may quote both. They
    are always left out.
    """
    status = folder.read_status().replace(state=state, reason=None)
    contents = _contents([folder], [status.to_dict()])
    summary = public.summary(repeats.marked_summary(folder))
    contents["runs"][0]["verdict"] = Verdict.from_summary(summary)
    contents["figures"] = {key: [summary[key]] for key in contents["figures"]}
    contents["settings"] = {
        key: public.setting(key, values) for key, values in contents["settings"].items()
    }
    contents["data"] = {
        key: values for key, values in contents["data"].items() if not key.startswith("warning ")
    }
    for section in contents["sections"]:
        section.tables = [table for table in section.tables if with_rows or not table.quotes_rows]
        for table in section.tables:
            table.rows = public.tables(table.rows)
    contents["omissions"] = "local paths, warnings about the data, and any failure's reason"
    if not with_rows:
        contents["omissions"] += ". Only with track.rows=true does it quote rows, such as mistakes"
    return TEMPLATES.get_template("page.html").render(contents)


def _contents(folders: Sequence[RunFolder], statuses: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the variables of page.html."""
    metrics = [folder.metrics() for folder in folders]
    settings = [comparison.settings_of(folder) for folder in folders]
    runs = [_header(*each) for each in zip(folders, statuses, metrics, settings, strict=True)]
    if len(folders) > 1:
        conclusions, sections = _compared(folders)
    else:
        conclusions = []
        sections = tables.sections(folders[0], settings[0])
    return {
        "runs": runs,
        "comparisons": conclusions,
        "charts": _charts(metrics) + _coverage_chart(folders, settings),
        "figures": _side_by_side([folder.read_summary().select(*FIGURES) for folder in folders]),
        "data": _side_by_side([_data_table(folder) for folder in folders]),
        "settings": _side_by_side(settings),
        "sections": sections,
    }


def _header(
    folder: RunFolder, status: dict[str, Any], lines: list[dict[str, Any]], settings: dict[str, Any]
) -> dict[str, Any]:
    """Returns what the top of the page says of one run. `lines` are those of metrics.jsonl."""
    summary = repeats.marked_summary(folder)
    run = {**status, "name": folder.path.name, "verdict": Verdict.from_summary(summary)}
    if lines:  # The metrics are more recent than the stored status.
        run["step"] = lines[-1]["step"]
    if summary.get("pruned") and run["state"] == "succeeded":
        run["state"] = "pruned"
    keys = {key for entries in (summary, *lines) for key in entries}
    run["origins"] = {
        split: tables.origin_of_rows(split, settings)
        for split in ("eval", "test")
        if f"{split}/loss" in keys
    }
    run["cautions"] = _cautions(folder, summary, run["verdict"])
    return run


def _cautions(folder: RunFolder, summary: dict[str, Any], verdict: Verdict | None) -> list[str]:
    """Return warnings about scores that include trained rows, unless the verdict has them."""
    lines = []
    for split, count in repeats.in_scores(folder).items():
        if verdict is None or verdict.split != split:
            lines.append(
                f"The {split}/… scores are not held out: they include {plural(count, 'row')} "
                "whose input was also trained on."
            )
    facts = folder.read_setup().data or {}
    for split, count in facts.get("overlap", {}).items():
        if verdict is None and count and not facts["rows"][split]:
            lines.append(
                f"There is no held-out {split} score, since the input of every {split} row is "
                f"also trained on. Give other rows in data.{split}."
            )
    return lines + repeats.about_only_scores(summary)


def curves(folder: RunFolder) -> str:
    """Return the HTML of a run's charts alone, to be shown inside another page."""
    return TEMPLATES.get_template("curves.html").render(charts=_charts([folder.metrics()]))


def _charts(metrics: list[list[dict[str, Any]]]) -> list[charts.Chart]:
    """Lay out a chart for each logged metric. `metrics` holds each run's lines of metrics.jsonl."""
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


def _coverage_chart(
    folders: Sequence[RunFolder], settings: list[dict[str, Any]]
) -> list[charts.Chart]:
    """Chart each run's accuracy against the share of rows that it answers, most confident first.

    It uses the test rows if all runs have details for them, and else the evaluation rows. The list
    holds one chart, or none if there are no such curves.
    """
    details = [tables.details_of(folder) for folder in folders]
    split = "test" if all("test" in each for each in details) else "eval"
    series = []
    for each in details:
        points = reversed(each[split].coverage_curve)
        series.append([(100 * point["coverage"], point["accuracy"]) for point in points])
    rows = " and ".join(dict.fromkeys(tables.name_of_rows(split, each) for each in settings))
    chart = charts.chart(f"accuracy by coverage, in %, on the {rows}", series)
    return [chart] if chart else []


def _points(lines: list[dict[str, Any]], key: str) -> list[charts.Point]:
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]


def _compared(folders: Sequence[RunFolder]) -> tuple[list[list[str]], list[Section]]:
    """Compare each later run with the first, and return the conclusions and each pair's tables."""
    conclusions = []
    sections = []
    first, *others = folders
    for other in others:
        try:
            result = comparison.of_runs(first, other)
        except Refused as refusal:
            conclusions.append(["These runs can't be compared row by row.", str(refusal)])
            continue
        *cells, conclusion = result["conclusion"][:3]
        conclusions.append([conclusion, *cells, *result["conclusion"][3:]])
        name = other.path.name
        keys = [{"key": key, "a": a, "b": b} for key, (a, b) in result["keys"].items()]
        found = [
            Table(f"Keys that differ in {name}", keys, rest="are marked under Settings"),
            Table(
                f"Classes whose F1 changed in {name}",
                result["classes"],
                rest="are in the output of `tunewell compare --json`",
            ),
        ]
        for change in ("better", "worse"):
            total = result[f"rows_{change}"]
            title = f"{change.capitalize()} in {name}: {plural(total, 'row')}"
            found.append(Table(title, result[change], total, "are in the runs' errors.jsonl"))
        names = {"a": f"A: {first.path.name}", "b": f"B: {name}"}
        for table in found:
            table.rows = [
                {names.get(key, key): cell for key, cell in row.items()} for row in table.rows
            ]
        # The first line of the conclusion names the rows on which the two were compared.
        sections.append(Section(cells[0], [table for table in found if table.rows]))
    return conclusions, sections


def _data_table(folder: RunFolder) -> dict[str, Any]:
    """Return the report's table about a run's data: row counts, lengths, labels and warnings."""
    facts = folder.read_setup().data or {}
    summary = folder.read_summary()
    table = {}
    for split, count in facts.get("rows", {}).items():
        table[f"rows to {split}"] = count
        repeated = facts.get("overlap", {}).get(split)
        if repeated and (not count or summary.select(f"with_repeats/{split}/")):
            table[f"rows to {split}"] = f"{count:,}, without {repeated:,} that are also trained on"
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
    if len(labels) < len(counts):
        table["other labels"] = f"{len(counts) - len(labels):,} more are counted in setup.json"

    for number, warning in enumerate(facts.get("warnings", ()), 1):
        table[f"warning {number}"] = warning
    return table


def _side_by_side(tables: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Returns each run's value for every key that any of them has."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return {key: [table.get(key) for table in tables] for key in keys}


def _format_value(value: Any, limit: int = MAX_CHARACTERS) -> str:
    if value is None:
        return ""
    if (isinstance(value, float) and 1000 <= abs(value) < 1e15) or (
        type(value) is int and value >= 10**6
    ):
        words = f"{value:,.0f}"
    elif isinstance(value, float):
        words = f"{value:.4g}"
    elif isinstance(value, list):
        words = ", ".join(str(item) for item in value)
    else:
        words = str(value)
    words = words.encode(errors="backslashreplace").decode()  # a path may not be valid UTF-8
    if len(words) > limit:
        return f"{words[:limit]} [...]"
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
TEMPLATES.globals["now"] = lambda: time.strftime("%Y-%m-%d %H:%M:%S %Z")
