"""Runs a program to its end and takes its peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence


class Broke(SystemExit):
    """A program failed, or ran out of time."""


def peak_gib(*words: object, python: str = sys.executable, seconds: float = 10**6) -> float:
    """The peak resident size of `python WORDS`. Its output is shown only if it fails."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([python, *map(str, words)], stdout=output, stderr=output)
        (limit := threading.Timer(seconds, process.kill)).start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        finally:
            late = limit.finished.is_set()
            limit.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            said = output.read().decode(errors="replace")
            raise Broke(f"not done in {seconds:.0f} s" if late else said)
    return usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is one."""
    digits = 1 if max(values) >= 10 else 2
    low, middle, high = (f"{f(values):.{digits}f}" for f in (min, statistics.median, max))
    return middle if low == high else f"{middle} ({low}–{high})"


def row(*cells: object) -> None:
    """One line of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles: str) -> None:
    row(*titles)
    row(*["---"] * len(titles))
