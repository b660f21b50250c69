"""What all commands do alike: their help, their errors and their output."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from tunewell.errors import Failed, Interrupted, Refused

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]


def group(about: str, *, completes: bool = False) -> typer.Typer:
    return typer.Typer(
        help=about,
        no_args_is_help=True,
        add_completion=completes,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Gives each way of ending its message and exit status."""
    from tunewell.console import printable

    try:
        yield
    except (Failed, Refused, Interrupted) as error:
        print(printable(str(error)), file=sys.stderr)
        raise typer.Exit({Failed: 1, Refused: 2, Interrupted: 3}[type(error)]) from None
    except OSError as error:  # a path that can't even be looked at; a run reports its own faults
        if error.filename is None:
            raise
        said = f"{error.filename}: {error.strerror}. Check the path and its permissions."
        print(printable(said), file=sys.stderr)
        raise typer.Exit(2) from None


def report(value: Any, as_json: bool, layout: str) -> None:
    from tunewell.cli import views
    from tunewell.console import printable

    print(json.dumps(value, indent=2) if as_json else printable(getattr(views, layout)(value)))
