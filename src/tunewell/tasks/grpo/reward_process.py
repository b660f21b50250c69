"""A second Python process, for work that may have to be killed.

No signal or thread can stop native code that holds the GIL, but its process can be killed. The
process lives on between calls, so modules are imported once and keep their state.
"""

import fcntl
import json
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from tunewell.tasks.grpo import timeout

SECONDS_TO_EXIT = 5
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    f"from {__name__} import serve; serve(int(sys.argv.pop(1)), int(sys.argv.pop(1)))"
)


class ProcessDied(Exception):
    """The process ended during a call. The message is the rest of a sentence about the caller."""


class RewardProcess:
    """Calls module-level functions in a process that is started on demand.

    Args:
        set_up: Called with this object whenever its process has started, outside any deadline.
    """

    def __init__(self, set_up: Callable[["RewardProcess"], object] | None = None) -> None:
        self._set_up = set_up
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    def start(self) -> None:
        """Start the process, unless it is running."""
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            self._connection, theirs = Pipe()
            their_lifeline, lifeline = Pipe(duplex=False)
            descriptors = [theirs.fileno(), their_lifeline.fileno()]
            search_path = json.dumps(sys.path, default=str)
            with theirs, their_lifeline:
                self._process = subprocess.Popen(
                    [sys.executable, "-Puc", _PROGRAM, *map(str, descriptors), search_path],
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    start_new_session=True,  # out of Ctrl-C's reach, and killed as one group
                )
            self._close = weakref.finalize(
                self, _close, self._process, self._connection, lifeline, os.getpid()
            )
            with timeout.paused():
                self.call(os.getpid)  # which returns once the process is ready
                if self._set_up:
                    self._set_up(self)

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float = 0) -> Any:
        """Return `function(*arguments)`. The arguments and the result travel as JSON.

        The process is killed if `timeout.check` raises, or with a `TimeoutError` if `seconds` is
        given and passes first.
        """
        request = json.dumps([f"{function.__module__}:{function.__qualname__}", arguments])
        with self._lock:
            self.start()
            started = time.monotonic()
            try:
                self._connection.send_bytes(request.encode())
                while not self._connection.poll(timeout.POLL_SECONDS):
                    timeout.check()
                    if seconds and time.monotonic() - started > seconds:
                        raise TimeoutError
                return json.loads(self._connection.recv_bytes())
            except (EOFError, ConnectionError):
                self._close()
                raise ProcessDied(f"ended its process ({self._describe_end()})") from None
            except BaseException:
                assert self._process is not None
                _kill(self._process)
                self._close()
                raise

    def _describe_end(self) -> str:
        assert self._process is not None
        status = self._process.returncode
        if status < 0:
            return str(signal.strsignal(-status))
        return f"exit status {status}"


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a process that has not been waited for, with any that it has started."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _close(
    process: subprocess.Popen[bytes], connection: Connection, lifeline: Connection, owner: int
) -> None:
    """Let the process exit by itself, so that it flushes its files, and kill it otherwise."""
    if os.getpid() != owner:  # a forked copy of the process that started it
        return
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(SECONDS_TO_EXIT)
    _kill(process)
    lifeline.close()


def serve(descriptor: int, lifeline: int) -> None:
    """The second process's main function: answers calls until the connection is closed."""
    # If the parent is killed, its end of the lifeline closes. Linux then sends this group SIGIO,
    # which ends it even in native code.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    # Slurm sends SIGTERM to every process of a job, but the parent decides when to stop.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        os.register_at_fork(after_in_child=connection.close)
        while True:
            name, arguments = json.loads(connection.recv_bytes())
            result = pkgutil.resolve_name(name)(*arguments)
            connection.send_bytes(json.dumps(result).encode())
