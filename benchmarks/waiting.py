"""How long a command keeps its user waiting, beside what importing and loading alone take."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from measure import header, row, spread
from workloads import WORKLOADS

LOAD = """
import sys, transformers as t
for each in (t.AutoTokenizer, t.AutoModelForSequenceClassification):
    each.from_pretrained(sys.argv[1], local_files_only=True)
print("Loaded", flush=True)
"""


def seconds_until(mark: str, words: list[str], source: str | None) -> float:
    """Until a line of the output holds the mark. `source` is a folder to import tunewell from."""
    env = dict(os.environ)
    if source:  # with a cache of its own, or each version would discard what the other measured
        env |= {"PYTHONPATH": source, "TUNEWELL_CACHE": str(Path(source, ".cache"))}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *words], env=env, text=True, **output) as process:
        next(line for line in process.stdout or () if mark in line)
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


def waits(data: Path, source: str | None) -> dict[str, float]:
    work, seconds = replace(WORKLOADS["intents"], batch=10, steps=10), {}
    with tempfile.TemporaryDirectory() as scratch:
        job, run = [*work.job(data, Path(scratch)), "train.steps=1"], Path(scratch, "ours")
        commands = {
            "`plan --no-measure`": ("median", ["plan", *job[:-1], "--no-measure"]),
            "`plan`": ("median", ["plan", *job[:-1]]),
            "`train`, to its first step": ("Training: step 1/", ["train", *job]),
            "`predict`, to its first line": ('"label"', ["predict", run, f"{scratch}/rows.jsonl"]),
        }
        for title, (mark, words) in commands.items():
            seconds[title] = seconds_until(mark, ["-m", "tunewell", *map(str, words)], source)
        first_step = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    seconds["`train`, to its first step"] -= first_step["seconds"]
    plain = seconds_until("Loaded", ["-c", LOAD, work.model], None)
    return seconds | {"transformers alone, to a loaded model": plain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--beside", metavar="SRC", help="another version's src folder")
    parser.add_argument("--repeats", type=int, default=3)
    asked = parser.parse_args()
    sources = [None, asked.beside] if asked.beside else [None]
    rounds = [[waits(asked.data, each) for each in sources] for _ in range(asked.repeats + 1)]
    header("100 rows and DistilBERT", "seconds", *["the other version's"] * bool(asked.beside))
    for title in rounds[0][0]:  # the first round has only warmed the caches
        row(title, *(spread([r[n][title] for r in rounds[1:]]) for n in range(len(sources))))


if __name__ == "__main__":
    main()
