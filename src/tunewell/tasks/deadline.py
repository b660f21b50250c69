"""Calls a user's function, and gives up on it after a time."""

import asyncio
import functools
import inspect
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

# Graders such as math-verify set alarms of their own, so SIGALRM is left to them.
SIGNAL = signal.SIGVTALRM


class Overdue(BaseException):
    """No `Exception`, which the function might catch."""


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    """Raises `Overdue` if it takes longer. A coroutine is awaited."""
    if threading.current_thread() is not threading.main_thread():
        return _call_in_thread(seconds, function)
    is_done, thread_id = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not is_done.is_set():
            raise Overdue

    def watch() -> None:
        patience = seconds
        while not is_done.wait(patience):
            signal.pthread_kill(thread_id, SIGNAL)
            patience = 1  # again, in case it catches everything

    earlier, watcher = signal.signal(SIGNAL, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        return _awaited(function())
    finally:
        is_done.set()
        watcher.join()
        signal.signal(SIGNAL, earlier)


def _call_in_thread(seconds: float, function: Callable[[], Any]) -> Any:
    """Only the main thread can be interrupted. Here a function that hangs is left behind."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(_awaited(function()))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([result], seconds).done:
        raise Overdue
    return result.result()


def _awaited(result: Any) -> Any:
    if inspect.iscoroutine(result):
        return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
    return result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client's connections belong to their loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
