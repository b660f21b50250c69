"""Bounds the memory that the graph cache of MPS takes.

Apple's GPU compiles a graph for each new shape and keeps them all (pytorch#181213).

Packed batches have new shapes at almost every step, and a graph can take 40 MB.
"""

import itertools

import torch

CALLS_BETWEEN_CLEARINGS = 16
_calls = itertools.count(1)


def can_clear_graphs() -> bool:
    """Return whether this torch's `mps.empty_cache` also frees compiled graphs."""
    return torch.__version__ >= "2.13"


def bound_graph_cache() -> None:
    """Clear the MPS graph cache periodically, to bound it. Call this after each model call."""
    if next(_calls) % CALLS_BETWEEN_CLEARINGS == 0:
        clear_graphs()


def clear_graphs() -> None:
    torch.mps.empty_cache()
