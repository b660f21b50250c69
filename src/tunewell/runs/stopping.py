"""Turns Ctrl-C and SIGTERM into a request that the loop honours after its step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests(*, quietly: bool = False) -> Iterator[threading.Event]:
    requested = threading.Event()

    def handle(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()
        # Unbuffered, since the signal may have landed inside a write to standard error.
        if not quietly:
            os.write(2, b"\nSaving after this step. Ctrl-C again stops without saving.\n")

    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
