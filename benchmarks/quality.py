"""How good a model each method gives, and for how many CPU-seconds.

Every method runs in a process of its own, on the same rows, and its CPU-seconds include start-up
and scoring. The last column leaves out a peer's imports, and has only the steps for tunewell.
"""

import argparse
import importlib.util
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measure import Broke, header, row, spread
from quality_sets import SETS, DataSet, labels_of, sample

METHODS = ("tunewell", "tfidf", "frozen", "setfit", "trainer")


class Result(NamedTuple):
    score: float
    cpu_seconds: float
    working_seconds: float


def cpu_seconds(*words: object, source: str | None = None) -> float:
    """Run `python WORDS` to its end. `source` is a folder to import tunewell from."""
    env = dict(os.environ)
    if source:
        env |= {"PYTHONPATH": source, "TUNEWELL_CACHE": env["TUNEWELL_CACHE"] + "-other"}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, *map(str, words)], env=env, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        raise Broke((done.stdout + done.stderr).decode(errors="replace"))
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def ours(folder: Path, data_set: DataSet, keys: list[str], source: str | None = None) -> Result:
    """Train with tunewell. The scored rows are its test rows, so they choose nothing."""
    name = "other" if source else "ours"
    metric = data_set.metric
    job = [
        f"data.train={folder}/train.jsonl", f"data.test={folder}/scored.jsonl",
        f"output={folder}", f"name={name}", "compute.device=cpu",
        *([] if data_set.is_default_metric else [f"eval.metric={metric}"]), *data_set.keys, *keys,
    ]  # fmt: skip
    seconds = cpu_seconds("-m", "tunewell", "train", *job, source=source)
    summary = json.loads((folder / name / "summary.json").read_text())
    # The peers are scored on all rows, also on those that repeat a training row.
    score = summary.get(f"with_repeats/test/{metric}", summary[f"test/{metric}"])
    return Result(score, seconds, summary["train/seconds"])


def theirs(folder: Path, data_set: DataSet, *words: object) -> Result:
    seconds = cpu_seconds(Path(__file__).with_name(data_set.peer), folder, *words)
    found = json.loads((folder / "peer.json").read_text())
    return Result(found["score"], seconds, found["seconds"])


def write_rows(
    folder: Path, data_set: DataSet, size: str, seed: int, asked: argparse.Namespace
) -> tuple[int, int]:
    """Write the training rows and the scored rows, and return how many there are of each."""
    pool, scored = data_set.rows(asked.data, asked.on)
    train = sample(pool, size, seed)
    if not train:
        raise Broke(f"--sizes: {size} gives no rows. For a set without classes, give a number.")
    if {label for each in pool for label in labels_of(each)}.difference(*map(labels_of, train)):
        raise Broke(f"--sizes: {size} rows are too few to have every class. Ask for more.")
    scored = random.Random(0).sample(scored, len(scored))[: asked.rows_to_score]
    for name, rows in (("train", train), ("scored", scored)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return len(train), len(scored)


def results(
    folder: Path, data_set: DataSet, seed: int, asked: argparse.Namespace
) -> dict[str, Result]:
    model = asked.model or data_set.model
    keys = [f"model={model}", f"train.seed={seed}", *asked.set]
    found = {}
    for method in asked.methods:
        if method not in data_set.methods:
            continue
        if method == "tunewell":
            found[method] = ours(folder, data_set, keys)
        elif method == "trainer":
            # Tuning favours the peer: the scored rows choose the rate, and only its run is timed.
            tried = [theirs(folder, data_set, method, model, seed, rate) for rate in asked.rates]
            found[method] = max(tried)
        else:
            found[method] = theirs(folder, data_set, method, model, seed)
    if asked.beside:
        found["the other version"] = ours(folder, data_set, keys, asked.beside)
    return found


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument(
        "--sizes", nargs="+", default=["100", "1000", "all"], help="such as 100, 10/class or all"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--model", help="in place of each set's own")
    parser.add_argument(
        "--on",
        choices=("validation", "test"),
        default="validation",
        help="validation rows are for choosing defaults, and test rows only for reporting",
    )
    parser.add_argument("--rows-to-score", type=int, metavar="N")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for tunewell")
    parser.add_argument("--beside", metavar="SRC", help="another version's src folder")
    parser.add_argument(
        "--rates", nargs="+", type=float, default=[5e-5, 1e-4, 3e-4], help="that Trainer tries"
    )
    return parser.parse_args()


def can_run(name: str, asked: argparse.Namespace) -> bool:
    """Return whether the data folder has a set's files, and say so if it doesn't."""
    try:
        has_rows = all(SETS[name].rows(asked.data, asked.on))
    except FileNotFoundError as error:
        print(f"{name} is left out, since {error.filename} is missing.", file=sys.stderr)
        return False
    if not has_rows:
        print(f"{name} is left out, since {asked.data} has no rows of it.", file=sys.stderr)
    return has_rows


def main() -> None:
    asked = parse()
    if "setfit" in asked.methods and not importlib.util.find_spec("setfit"):
        print("SetFit is left out, since it isn't installed.", file=sys.stderr)
        asked.methods.remove("setfit")
    names = [name for name in asked.only if can_run(name, asked)]
    header(
        "set", "training rows", f"{asked.on} rows", "method", "score, %", "CPU-seconds",
        "seconds of work",
    )  # fmt: skip
    for name in names:
        for size in asked.sizes:
            rounds = []
            for seed in asked.seeds:
                with tempfile.TemporaryDirectory() as scratch:
                    # With an empty cache, no run gains from the one before it.
                    os.environ["TUNEWELL_CACHE"] = f"{scratch}/cache"
                    counts = write_rows(Path(scratch), SETS[name], size, seed, asked)
                    rounds.append(results(Path(scratch), SETS[name], seed, asked))
            for method in rounds[0]:
                scores, *times = zip(*(each[method] for each in rounds), strict=True)
                percent = spread([100 * score for score in scores])
                row(f"{name}, {SETS[name].metric}", *counts, method, percent, *map(spread, times))


if __name__ == "__main__":
    main()
