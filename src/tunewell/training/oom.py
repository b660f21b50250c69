"""Recovers from running out of memory, by repeating the step in smaller micro-batches.

The step's result stays the same.
"""

import gc
from dataclasses import replace
from typing import Any

import torch

from tunewell.console import warn
from tunewell.engines import Engine
from tunewell.errors import Failed, OutOfMemory, first_line, is_out_of_memory
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.hardware.cpu import heap
from tunewell.job.schema import Compute
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import MemoryLimits


class Catcher:
    """Swallows an out-of-memory error and keeps only its `cause`.

    The error itself would keep the failed micro-batch's tensors alive.
    """

    cause: str | None = None

    def __enter__(self) -> "Catcher":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception) and is_out_of_memory(error):
            self.cause = cause_of(error) or type(error).__name__
        return self.cause is not None


def make_room(
    engine: Engine, folder: RunFolder, compute: Compute, longest: int, cause: str
) -> None:
    """Recover from running out of memory, with smaller micro-batches or gradient checkpointing.

    The new limits are saved for later attempts. Raise `OutOfMemory` if the engine can't repeat the
    step without restarting all workers, and `Failed` if nothing is left to reduce.
    """
    smaller = engine.compute_plan.shrunk(longest)
    if smaller is None or (smaller.recompute and not engine.network.can_recompute):
        raise Failed(
            f"Memory ran out even with one example at a time ({cause}). Free some and resume, or "
            "train again with a lower data.max_length, with LoRA or on more memory."
        )
    how = f"{smaller.micro_batch_tokens:,} tokens a micro-batch"
    if smaller.recompute:
        how += " and gradient checkpointing"
    limits = {"micro_batch_tokens": smaller.micro_batch_tokens, "recompute": smaller.recompute}
    folder.save(MemoryLimits(under=_setting(compute, smaller), limits=limits))
    if not engine.start_over(smaller):
        raise OutOfMemory(f"Memory ran out, so the run goes on from its last checkpoint with {how}")
    heap.keep_freed_memory(False)
    gc.collect()
    torch.cuda.empty_cache()
    warn(f"Memory ran out, so the step is repeated with {how}.")


def apply_earlier_limits(
    folder: RunFolder | None, compute: Compute, compute_plan: ComputePlan
) -> ComputePlan:
    """Apply the limits that an earlier attempt recorded after running out of memory.

    The plan is returned unchanged if the hardware or the job's compute settings have changed since.
    """
    record = folder.read_memory_limits() if folder else None
    if record is None or record.under != _setting(compute, compute_plan):
        return compute_plan
    return replace(compute_plan, kept_tokens=0, **record.limits)


def cause_of(error: BaseException) -> str:
    """Return the first line of an error's message, shortened for quoting."""
    return first_line(error)[:160]


def _setting(compute: Compute, compute_plan: ComputePlan) -> list[Any]:
    """Return the hardware and settings under which recorded memory limits stay valid."""
    return [
        compute_plan.device,
        compute_plan.workers,
        compute_plan.engine,
        compute.micro_batch_tokens,
        compute.recompute,
    ]
