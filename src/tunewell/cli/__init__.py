"""The `tunewell` command: parse, call the API, print."""

import gc
import io
import sys

from tunewell.cli import results
from tunewell.cli.commands import app


def main() -> None:
    """Set this process up for the command line, and run the command that it was given."""
    # Importing torch and transformers makes a million objects, and at the default threshold the
    # garbage collector would search them many times over.
    gc.set_threshold(20_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that is not UTF-8
    results.claim_process()
    app(prog_name="tunewell")
