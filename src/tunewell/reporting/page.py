"""Fills the page from one run's folder, or from several to compare them."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jinja2

from tunewell.errors import first_line
from tunewell.job import text
from tunewell.progress import log
from tunewell.reporting import charts
from tunewell.runs.folder import RunFolder
from tunewell.storage import write_text

SECONDS_BETWEEN = 20
MOST_ROWS = 30
FIGURES = ("before/", "eval/", "test/", "merge/", "train/", "best_step")


def render(folders: Sequence[RunFolder], statuses: Sequence[dict[str, Any]]) -> str:
    metrics = [folder.metrics() for folder in folders]
    summaries = [folder.read("summary") for folder in folders]
    figures = [{k: v for k, v in each.items() if k.startswith(FIGURES)} for each in summaries]
    jobs = [dict(text.flat(text.parse(f.job.read_bytes(), str(f.job)))) for f in folders]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["shown"] = _shown
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    details = folders[0].read("evaluation") if len(folders) == 1 else {}
    return environment.from_string(template).render(
        runs=[
            status | {"name": folder.path.name} | ({"step": lines[-1]["step"]} if lines else {})
            for folder, status, lines in zip(folders, statuses, metrics, strict=True)
        ],
        charts=[chart for chart in _charts(metrics) if chart],
        size=charts,
        figures=_side_by_side(figures),
        data=_side_by_side([_data(folder.read("setup").get("data", {})) for folder in folders]),
        settings=_side_by_side(jobs),
        details={key: rows for key, rows in details.items() if rows and isinstance(rows, list)},
        most=MOST_ROWS,
    )


def write(folder: RunFolder, state: str | None = None) -> None:
    """For the run's own writer, whom a report must never cost the run."""
    try:
        status = folder.read("status") | ({"state": state} if state else {})
        write_text(folder.report, render([folder], [status]))
    except Exception as error:
        with suppress(OSError):  # the disk may be what failed
            log(f"report.html was not written: {first_line(error)}.")


@contextmanager
def kept_current(folder: RunFolder) -> Iterator[None]:
    ended = threading.Event()

    def rewrite() -> None:
        pause = 2.0
        while not ended.wait(pause):
            started = time.thread_time()
            write(folder)
            pause = max(SECONDS_BETWEEN, 500 * (time.thread_time() - started))

    thread = threading.Thread(target=rewrite, daemon=True)
    thread.start()
    state = "failed"
    try:
        yield
        state = "succeeded"
    except KeyboardInterrupt:
        state = "interrupted"
        raise
    finally:
        ended.set()
        thread.join()
        write(folder, state)


def _charts(metrics: list[list[dict[str, Any]]]) -> Iterator[charts.Chart | None]:
    for line in (line for lines in metrics for line in lines if line.get("seconds")):
        line["tokens a second"] = line["tokens"] / line["seconds"]
    scores = [key for lines in metrics for line in lines for key in line if "/" in key]
    for key in ("loss", *dict.fromkeys(scores), "learning_rate", "grad_norm", "tokens a second"):
        series = [[(n["step"], n[key]) for n in ls if n.get(key) is not None] for ls in metrics]
        yield charts.chart(key, series)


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
    words = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    words = words.encode(errors="backslashreplace").decode()
    return words if len(words) <= 600 else f"{words[:600]} [...]"
