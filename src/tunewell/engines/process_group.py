"""Joins the workers that torch's launcher has started into a team."""

import atexit
import functools
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from tunewell.engines.world import World

# Nothing times out here, however long the data takes. `runs.watch` names a worker that is lost.
PATIENCE = timedelta(days=30)


@functools.cache
def joined() -> World:
    """Once for each process. A process group that the user's script has made is used as it is."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if not dist.is_initialized():
        store = os.environ.get("TUNEWELL_STORE")
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
            store=dist.FileStore(store, size) if store else None,
            rank=rank,
            world_size=size,
            timeout=PATIENCE,
        )
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    groups = (dist.new_group(backend="gloo", timeout=PATIENCE) for _ in range(2))
    return World(rank, size, *local, *groups)
