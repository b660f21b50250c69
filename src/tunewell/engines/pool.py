"""Memory that the workers of one Linux node all see, and that vanishes with the last of them."""

import mmap
import os
import secrets
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from tunewell.engines.world import World


def opened(world: World, size: int) -> mmap.mmap | None:
    """None for all, unless all can reach it. Unlike /dev/shm, it has no small limit in a pod."""
    offer = memory = None
    with ExitStack() as offering:
        if world.is_main and world.local_size == world.size and sys.platform == "linux":
            with suppress(OSError, AttributeError):  # some builds of Python lack the call
                descriptor = os.memfd_create(name := f"tunewell-{secrets.token_hex(8)}")
                offering.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                offer = Path(f"/proc/{os.getpid()}/fd/{descriptor}"), name
        if offer := world.gather(offer)[0]:
            link, name = offer
            with suppress(OSError):
                if name in str(link.readlink()):  # in another container it is another process
                    with link.open("r+b") as file:
                        memory = mmap.mmap(file.fileno(), size)
        return memory if all(world.gather(memory is not None)) else None
