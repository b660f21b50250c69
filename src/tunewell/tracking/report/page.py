"""Fills the page from one run's folder, or from several to compare them."""

from collections.abc import Sequence
from typing import Any

import jinja2

from tunewell.job import text
from tunewell.runs.folder import RunFolder
from tunewell.tracking.report import charts

MAX_ROWS = 30
FIGURES = ("before/", "eval/", "test/", "merge/", "train/", "best_step")


def render(folders: Sequence[RunFolder], statuses: Sequence[dict[str, Any]]) -> str:
    metrics = [folder.metrics() for folder in folders]
    summaries = [folder.read("summary") for folder in folders]
    figures = [{k: v for k, v in each.items() if k.startswith(FIGURES)} for each in summaries]
    jobs = [dict(text.flat(text.parse(f.job.read_bytes(), str(f.job)))) for f in folders]
    return _TEMPLATES.get_template("page.html").render(
        runs=[
            status | {"name": folder.path.name} | ({"step": lines[-1]["step"]} if lines else {})
            for folder, status, lines in zip(folders, statuses, metrics, strict=True)
        ],
        charts=_charts(metrics),
        figures=_side_by_side(figures),
        data=_side_by_side([_data(folder.read("setup").get("data", {})) for folder in folders]),
        settings=_side_by_side(jobs),
        details=_details(folders[0], summaries[0]) if len(folders) == 1 else {},
        most=MAX_ROWS,
    )


def curves(folder: RunFolder) -> str:
    """Only the charts, to stand inside another page."""
    return _TEMPLATES.get_template("curves.html").render(charts=_charts([folder.metrics()]))


def _charts(metrics: list[list[dict[str, Any]]]) -> list[charts.Chart]:
    for line in (line for lines in metrics for line in lines if line.get("seconds")):
        line["tokens a second"] = line["tokens"] / line["seconds"]
    scores = [key for lines in metrics for line in lines for key in line if key.startswith("eval/")]
    found = []
    for key in ("loss", *dict.fromkeys(scores), "learning_rate", "grad_norm", "tokens a second"):
        series = [[(n["step"], n[key]) for n in ls if n.get(key) is not None] for ls in metrics]
        found.append(charts.chart(key, series))
    return [chart for chart in found if chart]


def _details(folder: RunFolder, summary: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """The tables that the task calls for."""
    found = folder.read("evaluation")
    untuned = {row["prompt"]: row["text"] for row in folder.read("before").get("samples", ())}
    tables = {
        "before and after": [
            {"metric": key, "before": summary[f"before/{key}"], "after": after}
            for key, after in summary.items()
            if f"before/{key}" in summary
        ],
        "confusions": found.get("confusions"),
        "classes, the weakest first": sorted(found.get("per_class", ()), key=lambda row: row["f1"]),
        "most confident errors": found.get("confident_errors"),
        "sample answers": [
            {"prompt": row["prompt"], "expected": row["expected"]}
            | {"before": untuned.get(row["prompt"]), "after": row["text"]}
            for row in found.get("samples", ())
        ],
    }
    return {title: rows for title, rows in tables.items() if rows}


def _data(facts: dict[str, Any]) -> dict[str, Any]:
    """The rarest and the commonest labels stand for all."""
    counts = sorted(facts.get("label_counts", {}).items(), key=lambda item: -item[1])
    counts = counts if len(counts) <= 12 else counts[:6] + counts[-6:]
    return {
        **{f"rows to {split}": count for split, count in facts.get("rows", {}).items()},
        **{f"length, {which}": tokens for which, tokens in facts.get("lengths", {}).items()},
        **{key: facts[key] for key in ("skipped", "truncated", "duplicates") if key in facts},
        **{f"label {name}": count for name, count in counts},
        **{f"warning {n}": words for n, words in enumerate(facts.get("warnings", ()), 1)},
    }


def _side_by_side(tables: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [table.get(key) for table in tables] for table in tables for key in table}


def _shown(value: Any) -> str:
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    if isinstance(value, float) and abs(value) >= 1000:
        value = f"{value:,.0f}"
    words = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    words = words.encode(errors="backslashreplace").decode()
    return words if len(words) <= 600 else f"{words[:600]} [...]"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tunewell", "tracking/report"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["shown"] = _shown
_TEMPLATES.globals["size"] = charts
