"""Runs a program to its end and takes its peak memory."""

import os
import subprocess
import sys
import tempfile


def peak_gib(*words: object) -> float:
    """The peak resident size of `python WORDS`. Its output is shown only if it fails."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, *map(str, words)]
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(output.read().decode(errors="replace"))
    return usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def row(*cells: object) -> None:
    """One line of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles: str) -> None:
    row(*titles)
    row(*["---"] * len(titles))
