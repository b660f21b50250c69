"""Keeps report.html, and the curves shown in a notebook, up to date during a run."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tunewell.console import log, notebook, short_path
from tunewell.errors import Failed, Interrupted, first_line
from tunewell.files import write_text
from tunewell.runs import endings
from tunewell.runs.folder import RunFolder
from tunewell.tracking.report import page, spare

SECONDS_BETWEEN = 20
KILLED = "Its process ended unexpectedly, at this step or a little later."


def write(folder: RunFolder, state: str | None = None, reason: str | None = None) -> None:
    """Writes report.html, with `state` and its `reason` if given. An error is only logged."""
    try:
        status = folder.read_status()
        if state:
            status = status.replace(state=state, reason=reason)
        write_text(folder.report, page.render([folder], [status.to_dict()]))
    except Exception as error:
        with suppress(OSError):  # the disk may be what failed
            log(f"report.html was not written: {first_line(error)}.")


def _write_while_running(folder: RunFolder) -> None:
    """Write report.html, and first the spare page that replaces it if this process is killed.

    In that order, no page ever says "running" without a replacement being ready.
    """
    with suppress(Exception):  # `write` meets the same error below, and logs it.
        status = folder.read_status().replace(state="interrupted", reason=KILLED)
        spare.write(folder.path, page.render([folder], [status.to_dict() | {"is_spare": True}]))
    write(folder)


@contextmanager
def kept_current(folder: RunFolder) -> Iterator[None]:
    """Rewrites report.html now and then during the block, and once more when that ends."""
    with spare.used_if_killed(folder.path):
        try:
            with _repeating(lambda: _write_while_running(folder), SECONDS_BETWEEN):
                yield
        except KeyboardInterrupt:
            state = "cancelled" if folder.stop_request() == "cancel" else "interrupted"
            write(folder, state, endings.stopped(folder))
            raise
        except Exception as error:
            write(folder, "failed", endings.explained(error, folder))
            raise
        write(folder, "succeeded")


@contextmanager
def written_on_failure(folder: RunFolder) -> Iterator[None]:
    """Rewrite report.html if the block raises `Failed` or `Interrupted`.

    The workers, which usually write the page, may not have seen the failure.
    """
    try:
        yield
    except (Failed, Interrupted):
        write(folder)
        raise


@contextmanager
def shown_in_notebook(folder: RunFolder) -> Iterator[None]:
    """Draws the run's curves under the cell while it trains. Elsewhere it does nothing."""
    if not notebook.is_here():
        yield
        return
    output = notebook.Output()

    def draw() -> None:
        with suppress(OSError):
            output.show(page.curves(folder), f"The curves are in {short_path(folder.report)}")

    try:
        with _repeating(draw, 2):
            yield
    finally:
        draw()


@contextmanager
def _repeating(work: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `work` in a thread during the block, at least `seconds` apart.

    The pause grows if need be, so that the work takes at most 0.2% of a core.
    """
    ended = threading.Event()

    def repeat() -> None:
        pause = 2.0
        while not ended.wait(pause):
            started = time.thread_time()
            work()
            pause = max(seconds, 500 * (time.thread_time() - started))

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
