"""The `tunewell` command: parse, call the API, print."""

import atexit
import gc

from tunewell.cli.commands import app


def main() -> None:
    # Importing torch and transformers makes a million objects, which would be searched many times.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    app(prog_name="tunewell")
