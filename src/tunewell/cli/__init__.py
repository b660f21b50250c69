"""The `tunewell` command: parse, call the API, print."""

import atexit
import gc
import io
import sys

from tunewell import late_imports
from tunewell.cli import results
from tunewell.cli.commands import app


def main() -> None:
    # Importing torch and transformers makes a million objects, which would be searched many times.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    late_imports.install()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that is not UTF-8
    results.claim_process()
    app(prog_name="tunewell")
