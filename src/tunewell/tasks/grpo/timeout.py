"""Gives up on a reward when its time has passed, or when the run is asked to stop.

Code that waits for another process calls `check` as it waits. A function in this process is run
by `interruptible`, which breaks into it with a signal.
"""

import contextvars
import faulthandler
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tunewell.errors import StepAbandoned

# Graders such as math-verify set alarms of their own, so SIGALRM is left to them.
SIGNAL = signal.SIGVTALRM
POLL_SECONDS = 0.1
SECONDS_AFTER_A_STOP = 3  # in which a reward may still finish, so that its step is kept
SECONDS_UNTIL_EXIT = 30  # after the deadline, for a function that no signal interrupts
STANDARD_ERROR = 2


class Overdue(BaseException):
    """The time has passed. This is no `Exception`, which the reward might catch."""


@dataclass
class _Deadline:
    """When a reward is overdue, and when a stopping run gives it up, by `time.monotonic`."""

    overdue_at: float
    abandoned_at: float = math.inf


_deadline: contextvars.ContextVar[_Deadline | None] = contextvars.ContextVar(
    "deadline", default=None
)
_stop_is_asked = contextvars.ContextVar("stop_is_asked", default=lambda: False)


@contextmanager
def watching_for_stop(stop_is_asked: Callable[[], bool]) -> Iterator[None]:
    """Within the block, a reward that is slow to finish is abandoned once a stop is asked for."""
    token = _stop_is_asked.set(stop_is_asked)
    try:
        yield
    finally:
        _stop_is_asked.reset(token)


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Set the deadline that `check` and `interruptible` enforce within the block."""
    token = _deadline.set(_Deadline(time.monotonic() + seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


@contextmanager
def paused() -> Iterator[None]:
    """Keep the time that is spent within the block from counting towards the deadline."""
    deadline = _deadline.get()
    started = time.monotonic()
    with within(math.inf):
        yield
    if deadline:
        deadline.overdue_at += time.monotonic() - started


def check() -> None:
    """Raise `Overdue` after the deadline, and `StepAbandoned` soon after a request to stop."""
    deadline = _deadline.get()
    if deadline is None:
        return
    now = time.monotonic()
    if _stop_is_asked.get()():
        deadline.abandoned_at = min(deadline.abandoned_at, now + SECONDS_AFTER_A_STOP)
    if now >= deadline.abandoned_at:
        raise StepAbandoned
    if now >= deadline.overdue_at:
        raise Overdue


def interruptible(function: Callable[[], Any]) -> Any:
    """Call a function in this process, and raise what `check` does if it takes too long.

    Native code that never looks at signals can't be interrupted. Rather than hang for ever, the
    process then prints where it is stuck, and exits.
    """
    deadline = _deadline.get()
    assert deadline is not None
    seconds_left = max(0, deadline.overdue_at - time.monotonic())
    faulthandler.dump_traceback_later(
        seconds_left + SECONDS_UNTIL_EXIT, exit=True, file=STANDARD_ERROR
    )
    try:
        if threading.current_thread() is threading.main_thread():
            return _call_with_signals(function)
        return call_in_thread(function)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _call_with_signals(function: Callable[[], Any]) -> Any:
    """Call a function on the main thread, and interrupt it with a signal once `check` raises.

    Two sources send the signal, since neither reaches every function. The kernel's timer counts CPU
    time and needs no GIL, so it reaches a regular expression that backtracks. A thread watches the
    clock, and reaches a function that sleeps or waits.
    """
    is_done = threading.Event()
    thread_id = threading.get_ident()
    context = contextvars.copy_context()

    def interrupt(*_: object) -> None:
        if not is_done.is_set():
            context.copy().run(check)

    def watch() -> None:
        while not is_done.wait(POLL_SECONDS):
            try:
                context.copy().run(check)
            except (Overdue, StepAbandoned):
                signal.pthread_kill(thread_id, SIGNAL)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    earlier_handler = signal.signal(SIGNAL, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, POLL_SECONDS, POLL_SECONDS)
        return function()
    finally:
        is_done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(SIGNAL, earlier_handler)


def call_in_thread(function: Callable[[], Any]) -> Any:
    """Call a function in a new thread, which is left behind if `check` raises."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([result], POLL_SECONDS).done:
        check()
    return result.result()
