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
    atexit.register(_skip_last_collection)
    late_imports.install()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that is not UTF-8
    results.claim_process()
    app(prog_name="tunewell")


def _skip_last_collection() -> None:
    """Spares the garbage collection at exit, unless a library would report that as a leak.

    Libraries that are built with nanobind, such as Triton, list every object that outlives Python.
    """
    if not any(kind.__module__ == "nanobind" for kind in object.__subclasses__()):
        gc.freeze()
