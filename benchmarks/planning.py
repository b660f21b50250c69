"""How close `plan` comes to a run of three epochs, and how long it takes itself."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import header, peak_gib, row
from workloads import WORKLOADS

NAMES = ["intents", "abstracts", "dolly", "pairs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=NAMES)
    parser.add_argument("--epochs", type=float, default=3)
    arguments = parser.parse_args()
    header("workload", "seconds: run", "estimate", "plan itself", "GiB: run", "estimate")
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            job = WORKLOADS[name].job(arguments.data, Path(scratch))
            job += [f"train.epochs={arguments.epochs}"]
            started = time.perf_counter()
            words = [sys.executable, "-m", "tunewell", "plan", *job, "--json"]
            estimate = json.loads(subprocess.check_output(words, stderr=subprocess.DEVNULL))[
                "estimate"
            ]
            planned = time.perf_counter()
            peak = peak_gib("-m", "tunewell", "train", *job)
            seconds = time.perf_counter() - planned
        row(
            f"`{name}`",
            f"{seconds:.0f}",
            f"{estimate['seconds']:.0f} ({estimate['seconds'] / seconds - 1:+.0%})",
            f"{planned - started:.0f} ({(planned - started) / seconds:.0%})",
            f"{peak:.2f}",
            f"{estimate['peak_gib']:.2f} ({estimate['peak_gib'] / peak - 1:+.0%})",
        )


if __name__ == "__main__":
    main()
