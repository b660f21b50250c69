"""Turns Ctrl-C and SIGTERM into a request that the loop honours after its step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests(*, quietly: bool = False) -> Iterator[threading.Event]:
    """Yields an event that SIGINT or SIGTERM sets. A second Ctrl-C raises `KeyboardInterrupt`."""
    requested = threading.Event()

    def handle(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()
        # Unbuffered, since the signal may have landed inside a write to standard error.
        if not quietly:
            os.write(2, b"\nSaving after this step. Ctrl-C again stops without saving.\n")

    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            earlier_handlers[number] = signal.signal(number, handle)
    try:
        yield requested
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
