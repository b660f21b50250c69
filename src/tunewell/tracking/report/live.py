"""Keeps the page, and a notebook's curves, current while a run goes on."""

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
    """Writes the spare page first, so that none says "running" without one to replace it."""
    with suppress(Exception):  # which `write` then meets too, and logs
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
    """Writes the page once a failure has been recorded, which the workers may not have seen."""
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
    """Repeats `work` in a thread, so seldom that it takes at most a five-hundredth of a core."""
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
