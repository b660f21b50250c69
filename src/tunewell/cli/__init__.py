"""The `tunewell` command: parse, call the API, print."""

from tunewell.cli.commands import app


def main() -> None:
    app(prog_name="tunewell")
