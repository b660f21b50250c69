"""Sets up torch.distributed for the workers that torch's launcher has started."""

import atexit
import functools
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from tunewell.engines.world import World

# No collective times out, however long the data takes. `runs.watch` names a worker that is lost.
TIMEOUT = timedelta(days=30)


@functools.cache
def joined() -> World:
    """Joins the other workers, on the first call, and returns this process's `World`.

    If the user's script has made a process group already, that one is used.
    """
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    if not dist.is_initialized():
        store = os.environ.get("TUNEWELL_STORE")
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
            store=dist.FileStore(store, size) if store else None,
            rank=rank,
            world_size=size,
            timeout=TIMEOUT,
        )
        atexit.register(_destroy_process_group)
    return World(
        rank=rank,
        size=size,
        local_rank=int(os.environ.get("LOCAL_RANK", rank)),
        local_size=int(os.environ.get("LOCAL_WORLD_SIZE", size)),
        group=dist.new_group(backend="gloo", timeout=TIMEOUT),
        saving_group=dist.new_group(backend="gloo", timeout=TIMEOUT),
    )


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
