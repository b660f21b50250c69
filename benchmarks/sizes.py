"""Small files that could take gigabytes or minutes: each is planned, or refused by a limit."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measure import header, row
from workloads import DISTILBERT

LANGUAGE_MODEL = "distilbert/distilgpt2"
WORDS = ["water", "time", "people", "work", "light", "small", "good", "long", "new", "old"]


def long_text() -> str:
    return " ".join(random.Random(0).choices(WORDS, k=2_800_000))[:15_000_000]


def json_lines(rows: list[dict], *keys: str) -> list[str]:
    Path("a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return ["data.train=a.jsonl", *keys]


def labelled(count: int) -> list[dict]:
    return [{"text": f"day {n}", "label": n % 2} for n in range(count)]


def own_keys() -> list[str]:
    rows = enumerate(labelled(2048))
    return json_lines([each | {f"k{n}_{k}": 1 for k in range(50)} for n, each in rows])


def job_file(text: str) -> list[str]:
    Path("job.yaml").write_text(text)
    return ["job.yaml", *json_lines(labelled(100))]


def workbook() -> list[str]:
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["text", "label"])
    for number, each in enumerate(labelled(20_000), 2):
        book.active.append(list(each.values()))
        book.active[f"XFD{number}"].number_format = "0.00"
    book.save("a.xlsx")
    return ["data.train=a.xlsx"]


def wide_table() -> list[str]:
    names = ",".join(f"c{n}" for n in range(100_000))
    Path("a.csv").write_text(f"text,label,{names}\n" + f"hot,a{',1' * 100_000}\n" * 20)
    return ["data.train=a.csv"]


CASES: dict[str, Callable[[], list[str]]] = {
    "100 short rows, for comparison": lambda: json_lines(labelled(100)),
    "2,048 JSON rows with 50 keys of their own": own_keys,
    "A YAML string of 1 MB, aliased 20,000 times": lambda: job_file(
        f"name: &a {'a' * 10**6}\ndata: {{labels: [{'*a,' * 20_000}]}}"
    ),
    "A YAML list of 3.8 MB": lambda: job_file(f"data: {{labels: [{'a,' * 1_900_000}]}}"),
    "One row of 15 MB, to classify": lambda: json_lines(
        [*labelled(4), {"text": long_text(), "label": 0}]
    ),
    "The same, as a reply": lambda: json_lines(
        [{"prompt": "Say", "completion": long_text()}], f"model={LANGUAGE_MODEL}"
    ),
    "The same, as a document that is split": lambda: json_lines(
        [{"text": long_text()}], f"model={LANGUAGE_MODEL}"
    ),
    "An xlsx of 20,000 rows with empty cells in column XFD": workbook,
    "100,000 columns": wide_table,
}


def plan(words: list[str]) -> tuple[float, float, int]:
    """Returns the command's seconds, its peak GiB and its exit status."""
    command = [sys.executable, "-m", "tunewell", "plan", "--no-measure", f"model={DISTILBERT}"]
    started = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([*command, *words], stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    return time.perf_counter() - started, usage.ru_maxrss / 2**20, os.waitstatus_to_exitcode(status)


def main() -> None:
    header("input", "seconds", "GiB", "ends")
    for title, write in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            os.environ["TUNEWELL_CACHE"] = scratch
            seconds, gib, status = plan(write())
        ending = {0: "planned", 2: "refused"}.get(status, "FAILED")
        row(title, f"{seconds:.1f}", f"{gib:.2f}", ending)


if __name__ == "__main__":
    main()
