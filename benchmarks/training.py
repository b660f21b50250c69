"""Training speed and peak memory: tunewell on its defaults beside the tuned peer."""

import argparse
import json
import tempfile
from pathlib import Path

from measure import header, peak_gib, row
from workloads import UNTIMED_STEPS, WORKLOADS, Workload

PEERS = {"classify": "Trainer", "sft": "TRL", "embed": "sentence-transformers", "dpo": "TRL"}


def rate(work: Workload, seconds: list[float]) -> float:
    timed = seconds[UNTIMED_STEPS:]
    return work.batch * len(timed) / sum(timed)


def ours(work: Workload, data: Path, folder: Path) -> tuple[float, float]:
    peak = peak_gib("-m", "tunewell", "train", *work.job(data, folder))
    lines = [json.loads(line) for line in (folder / "ours/metrics.jsonl").read_text().splitlines()]
    if [line["examples"] for line in lines] != [work.batch] * work.steps:
        raise SystemExit("tunewell left rows out, so the two did not do the same work.")
    return rate(work, [line["seconds"] for line in lines]), peak


def theirs(name: str, rows: Path, folder: Path) -> tuple[float, float]:
    peak = peak_gib(Path(__file__).with_name("peer.py"), name, rows, folder)
    return rate(WORKLOADS[name], json.loads((folder / "seconds.json").read_text())), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    header(
        "workload",
        "peer",
        "examples/s: tunewell",
        "peer",
        "ratio",
        "GiB: tunewell",
        "peer",
        "ratio",
    )
    for name in arguments.only:
        work = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as scratch:
            rows = Path(scratch, "rows.jsonl")
            own, cells = ours(work, arguments.data, Path(scratch)), []
            for mine, peers in zip(own, theirs(name, rows, Path(scratch)), strict=True):
                cells += [f"{mine:.2f}", f"{peers:.2f}", f"{mine / peers:.2f}"]
        row(f"`{name}`", PEERS[work.task], *cells)


if __name__ == "__main__":
    main()
