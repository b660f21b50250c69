"""Memory that the workers of one Linux node share, and that vanishes with the last of them.

It is a memfd, since /dev/shm has a small limit in a Kubernetes pod.
"""

import mmap
import os
import secrets
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from tunewell.engines.world import World


class _Memfd(NamedTuple):
    link: Path  # under /proc, where other processes can open it
    name: str


def allocate(world: World, size: int) -> mmap.mmap | None:
    """Maps the same `size` bytes into every worker. If any can't map them, all get None."""
    with ExitStack() as stack:
        memfd = None
        if world.is_main and world.local_size == world.size:
            memfd = _create(size, stack)
        memfd = world.gather(memfd)[0]
        memory = _map(memfd, size) if memfd else None
        if all(world.gather(memory is not None)):
            return memory
        return None


def _create(size: int, stack: ExitStack) -> _Memfd | None:
    """Creates a file in memory, which stays open until `stack` closes."""
    if sys.platform == "linux":
        name = f"tunewell-{secrets.token_hex(8)}"
        with suppress(OSError, AttributeError):  # some builds of Python lack memfd_create
            descriptor = os.memfd_create(name)
            stack.callback(os.close, descriptor)
            os.ftruncate(descriptor, size)
            return _Memfd(Path(f"/proc/{os.getpid()}/fd/{descriptor}"), name)
    return None


def _map(memfd: _Memfd, size: int) -> mmap.mmap | None:
    """Map the main worker's memory file into this process, or return None if it is out of reach."""
    with suppress(OSError):
        # In another container, the same process id is another process's.
        if memfd.name in str(memfd.link.readlink()):
            with memfd.link.open("r+b") as file:
                return mmap.mmap(file.fileno(), size)
    return None
