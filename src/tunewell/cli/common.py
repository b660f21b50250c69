"""What all commands do alike: their help, their errors and their output."""

import errno
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tunewell.cli import results
from tunewell.errors import Failed, GateFailed, Interrupted, Refused

EXIT_STATUS = {Failed: 1, Refused: 2, Interrupted: 3, GateFailed: 4}
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]


def by_purpose(purposes: dict[str, str]) -> type[TyperGroup]:
    """Return a command group class whose help lists its commands under section titles."""

    class Grouped(TyperGroup):
        def format_commands(self, ctx: Any, formatter: Any) -> None:
            width = max(map(len, self.commands))
            for title, names in purposes.items():
                rows = [
                    (name.ljust(width), self.commands[name].get_short_help_str(limit=120))
                    for name in names.split()
                ]
                with formatter.section(title):
                    formatter.write_dl(rows)

    return Grouped


def group(
    about: str, *, completes: bool = False, kind: type[TyperGroup] | None = None
) -> typer.Typer:
    """Makes a group of commands, with plain help and plain tracebacks."""
    return typer.Typer(
        cls=kind,
        help=about,
        no_args_is_help=True,
        add_completion=completes,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turn the block's expected errors into a message on standard error and an exit status.

    Within the block, standard output is reserved for the command's results.
    """
    from tunewell.console import printable

    try:
        with results.reserved():
            yield
    except (Failed, Refused, Interrupted, GateFailed) as error:
        print(printable(str(error)), file=sys.stderr)
        raise typer.Exit(EXIT_STATUS[type(error)]) from None
    except OSError as error:  # a run reports its own faults
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            where = error.filename or "The output"
            print(f"{where} can't be written: {error.strerror}. Free some space.", file=sys.stderr)
            raise typer.Exit(EXIT_STATUS[Failed]) from None
        if error.filename is None:
            raise
        message = f"{error.filename}: {error.strerror}. Check the path and its permissions."
        print(printable(message), file=sys.stderr)
        raise typer.Exit(EXIT_STATUS[Refused]) from None


def report_gated(verb: Callable[[], Any], as_json: bool, layout: str) -> None:
    """Call `verb` and print its result, even if it raises `GateFailed` for missing a threshold."""
    try:
        report(verb(), as_json, layout)
    except GateFailed as failure:
        report(failure.result, as_json, layout)
        raise


def report(value: Any, as_json: bool, layout: str, **options: Any) -> None:
    """Print a result as JSON, or as text from the function of `views` that `layout` names.

    `options` are passed to that function.
    """
    from tunewell.cli import views
    from tunewell.console import printable

    if as_json:
        results.show(json.dumps(value, indent=2))
    else:
        view = getattr(views, layout)
        results.show(printable(view(value, **options)))
