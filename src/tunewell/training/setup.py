"""Gets a worker ready to train: it chooses how to compute, and loads the network."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from tunewell import engines
from tunewell.console import warn
from tunewell.engines.world import World
from tunewell.errors import Refused
from tunewell.hardware import devices, memory_check
from tunewell.hardware.compute_plan import ComputePlan, choose, idle_gpus
from tunewell.hardware.cpu import heap
from tunewell.models.fast import check
from tunewell.models.loading import model_loading
from tunewell.models.loading.assembly import assemble
from tunewell.models.network import Network
from tunewell.prepare.examples import Prepared
from tunewell.runs import old_checkpoints
from tunewell.runs.folder import RunFolder
from tunewell.training import oom
from tunewell.training.frozen import fitted_start, linear_probe


@dataclass
class Ready:
    """What a worker needs to start training: the prepared job, the compute plan and the network."""

    prepared: Prepared
    compute_plan: ComputePlan
    network: Network


def get_ready(prepared: Prepared, folder: RunFolder | None, world: World) -> Ready:
    """Choose the compute plan, fit the head if the run starts from one, and load the network.

    `folder` is None if the run has no folder yet.
    """
    if folder and prepared.job.lora:
        stored_weights = old_checkpoints.newest_weights(folder)
        old_checkpoints.keep_adapter_layout(prepared.job, prepared.spec, stored_weights)
    return load_starting_point(prepared, folder, choose_plan(prepared, folder, world), world)


def choose_plan(prepared: Prepared, folder: RunFolder | None, world: World) -> ComputePlan:
    """Claim this worker's device. The main worker resolves the `auto` compute settings for all."""
    devices.claim(prepared.job.compute, world.local_rank, world.local_size)
    nodes_are_alike = set(world.gather(world.local_size)) == {world.local_size}
    nodes = world.size // world.local_size if nodes_are_alike else 1
    return world.from_main(lambda: _choose(prepared, folder, world, nodes))


def load_starting_point(
    prepared: Prepared, folder: RunFolder | None, compute_plan: ComputePlan, world: World
) -> Ready:
    """Load the network, with a fitted head if the job starts from one. `folder` may have it."""
    if linear_probe.is_needed(prepared):
        engines.require_support(
            prepared.job, compute_plan, prepared.spec, prepared.task.runs_on_xla
        )
        fit_head = partial(fitted_start.head, prepared, folder, compute_plan.device)
        prepared.task.targets.fitted_head = world.from_main(fit_head)
    return load_network(prepared, compute_plan, world)


def _choose(prepared: Prepared, folder: RunFolder | None, world: World, nodes: int) -> ComputePlan:
    """Choose the compute plan for this hardware, and refuse a job that can't fit in memory."""
    compute, workload = prepared.job.compute, prepared.workload
    earlier = folder.read_setup().hardware if folder else None
    hardware = devices.here(compute, world.local_size)
    compute_plan = choose(compute, workload, hardware, earlier, world.size, nodes)
    objection = memory_check.objection(workload, hardware, compute_plan)
    if objection:
        raise Refused(objection)
    idle = idle_gpus(workload, world.size)
    if idle and compute_plan.device == "cuda":
        warn(idle)
    return oom.apply_earlier_limits(folder, compute, compute_plan)


def load_network(prepared: Prepared, compute_plan: ComputePlan, world: World) -> Ready:
    """Load the model for training, with the fast paths that pass a check on a few examples."""
    job, spec, task, train = prepared.job, prepared.spec, prepared.task, prepared.splits["train"]
    engines.require_support(job, compute_plan, spec, task.runs_on_xla)
    is_sharded = compute_plan.engine != "native"
    if is_sharded or compute_plan.recompute:
        heap.keep_freed_memory(False)

    def load(dtype: torch.dtype) -> Any:
        return model_loading.for_training(
            spec,
            dtype,
            job=job,
            targets=task.targets,
            use_dropout=task.uses_dropout,
            lazily=is_sharded,
            device=compute_plan.device,
        )

    sample = train.take(index * len(train) // check.EXAMPLES for index in range(check.EXAMPLES))
    all_splits = prepared.splits | prepared.division.with_repeats
    network, compute_plan = assemble(
        spec,
        load,
        compute_plan,
        task.head.probe_for(task.job),
        sample,
        training=True,
        lora=job.lora,
        lengths=np.concatenate([split.lengths for split in all_splits.values()]),
        from_main=world.from_main,
    )
    return Ready(prepared, compute_plan, network)
