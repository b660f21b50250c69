"""A spare page, which takes the place of report.html if the process that writes that is killed.

A killed process can't correct its own page, which would then say "running" for ever. So it keeps
a second page ready that says "interrupted", and a shell waits to move that one into place.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunewell.files import write_text

SPARE = ".report-if-killed.html"


def write(folder: Path, text: str) -> None:
    """Write the page that replaces the folder's report.html if this process is killed."""
    write_text(folder / SPARE, text)


@contextmanager
def used_if_killed(folder: Path) -> Iterator[None]:
    """Has the spare page replace the folder's report.html if this process dies in the block."""
    spare = folder / SPARE
    spare.unlink(missing_ok=True)
    # `read` returns when the pipe closes, which the system does for a process that has died.
    script = 'read _; mv -f -- "$0" "$1"'
    command = ["/bin/sh", "-c", script, str(spare), str(folder / "report.html")]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        try:
            yield
        finally:
            shell.kill()
            with suppress(OSError):
                spare.unlink()
