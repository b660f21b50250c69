"""Training speed and peak memory: tunewell on its defaults beside the peers."""

import argparse
from pathlib import Path

import limit
from contest import ours, precisions, theirs
from measure import Broke, header, row, spread
from workloads import WORKLOADS


def tunings(name: str) -> list[str]:
    """Each in the faster precision, and the first also in the other."""
    (fast, slow), known = precisions(), WORKLOADS[name].tunings
    return [words.strip() for words in (*(f"{fast} {k}" for k in known), f"{slow} {known[0]}")]


def search(name: str, data: Path, seconds: float) -> str:
    """Prints the peer's defaults and each of its tunings on a short run, and returns the best."""
    work, speeds = WORKLOADS[name].short(), {}
    for tuning in ("", *tunings(name)):
        try:
            speeds[tuning], gib = theirs(work, data, tuning, seconds=seconds if tuning else 10**6)
            row(f"`{name}`", tuning or "its defaults", f"{speeds[tuning]:.2f}", f"{gib:.2f}")
        except Broke as error:
            row(f"`{name}`", tuning, str(error).strip().splitlines()[-1][:80], "")
    return max(speeds, key=speeds.__getitem__)


def compare(name: str, data: Path, tuning: str, repeats: int, llama_factory: str | None) -> None:
    """The contestants take turns, and each ratio is that of neighbouring runs."""
    work, usual, own, rates = WORKLOADS[name], tunings(name)[0], [], []
    peers: dict[str, list] = {tuning: []}
    for repeat in range(repeats):
        rates.append(limit.matrix_rate())
        own.append(ours(work, data))
        peers[tuning].append(theirs(work, data, tuning))
        if tuning != usual and not repeat:
            peers[usual] = [theirs(work, data, usual)]
        if llama_factory and name == "dolly" and not repeat:
            words = f"llama-factory {usual}"
            peers[words] = [theirs(work, data, words, llama_factory)]
    operations, beside_limit = limit.operations(work, data), ["", ""]
    if operations:
        most = max(rates) / operations
        beside_limit = [f"{most:.1f}", spread([100 * result.speed / most for result in own])]
    for words, results in peers.items():
        cells = []
        for mine, others in zip(zip(*own, strict=True), zip(*results, strict=True), strict=True):
            ratios = [a / b for a, b in zip(mine, others, strict=False)]
            cells += map(spread, (mine, others, ratios))
        row(f"`{name}`", words, *cells, f"{max(rates) / 1e9:.0f}", *beside_limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--search", action="store_true", help="first look for the peers' best")
    parser.add_argument("--tuning", metavar="WORDS", help="the best of an earlier search")
    parser.add_argument("--patience", type=float, default=180, help="seconds for each tuning")
    parser.add_argument("--llama-factory", metavar="PYTHON", help="of an environment that has it")
    asked = parser.parse_args()
    best = {name: asked.tuning or tunings(name)[0] for name in asked.only}
    if asked.search:
        header("workload", "the peer's tuning", "examples/s", "GiB")
        best = {name: search(name, asked.data, asked.patience) for name in asked.only}
    if asked.repeats:
        speed, memory = ([f"{unit}: tunewell", "peer", "ratio"] for unit in ("examples/s", "GiB"))
        header("workload", "peer", *speed, *memory, "GFLOP/s", "limit", "% of it")
        for name, tuning in best.items():
            compare(name, asked.data, tuning, asked.repeats, asked.llama_factory)


if __name__ == "__main__":
    main()
