"""The queue of the model's thread. Whatever arrives during one batch forms the next batch."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from tunewell.console import warn
from tunewell.errors import first_line
from tunewell.serving.rejection import Rejected


class Work:
    """One input on its way through the model, whose thread sends events back to the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Any] = asyncio.Queue()
        self.is_over = False  # It has its last event, or its client has left.

    def send(self, event: Any) -> None:
        """Send an event from the model's thread to the request's handler."""
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def finish(self, event: Any) -> None:
        """Send the last event: the result, or a `Rejected`."""
        if not self.is_over:
            self.is_over = True
            self.send(event)

    def fail(self, error: Exception) -> None:
        """End the work with an error that nobody has foreseen."""
        message = f"The model failed ({type(error).__name__}: {first_line(error)})."
        warn(message)
        self.finish(Rejected(500, message))

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """End this work with any error that the block raises, so that its batch can go on."""
        try:
            yield
        except Rejected as rejection:
            self.finish(rejection)
        except Exception as error:
            self.fail(error)

    async def receive(self) -> Any:
        """Wait for the next event, and raise it if it is a `Rejected`."""
        event = await self._events.get()
        if isinstance(event, Rejected):
            raise event
        return event

    def abandon(self) -> None:
        """Give the work up because its client has left. The model then skips or stops it."""
        self.is_over = True
        self._events.put_nowait(Rejected(499, "The client has left."))


W = TypeVar("W", bound=Work)


class Queue(Generic[W]):
    """Holds up to `capacity` works, and hands them to `run` in batches of up to `batch_size`."""

    def __init__(self, run: Callable[[list[W]], None], batch_size: int, capacity: int) -> None:
        self._run = run
        self._batch_size = batch_size
        self._capacity = capacity
        self._waiting: deque[W] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._is_running = False

    @property
    def is_busy(self) -> bool:
        with self._changed:
            return self._is_running or bool(self._waiting)

    def put(self, works: Sequence[W]) -> None:
        """Add all of a request's works, or raise `Rejected` if they don't fit."""
        with self._changed:
            self._waiting = deque(work for work in self._waiting if not work.is_over)
            if len(self._waiting) + len(works) > self._capacity:
                raise Rejected(
                    429, f"{len(self._waiting):,} inputs are waiting. Try again shortly."
                )
            self._waiting.extend(works)
            self._changed.notify()

    def close(self) -> None:
        """Make `work` return once its current batch is done."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def work(self) -> None:
        """Run batches on the calling thread until the queue is closed."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if self._is_closed:
                    return
                batch = [
                    self._waiting.popleft()
                    for _ in range(min(self._batch_size, len(self._waiting)))
                ]
                self._is_running = True
            self._run_or_split(batch)
            self._is_running = False

    def _run_or_split(self, batch: list[W]) -> None:
        """Run a batch. If it fails, each half is retried, so that only the input at fault fails.

        That also helps when the batch as a whole was too much for the memory.
        """
        batch = [work for work in batch if not work.is_over]
        if not batch:
            return
        try:
            self._run(batch)
        except Exception as error:
            if len(batch) == 1:
                batch[0].fail(error)
        else:
            return
        # The retries stand outside the handler, whose traceback keeps the batch's tensors alive.
        if len(batch) > 1:
            middle = len(batch) // 2
            self._run_or_split(batch[:middle])
            self._run_or_split(batch[middle:])
