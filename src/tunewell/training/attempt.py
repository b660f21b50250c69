"""Wiring only: a job's data, task, network and engine go into the loop, and a model comes out."""

from contextlib import nullcontext
from dataclasses import dataclass
from threading import Event
from typing import Any

import numpy as np
import torch

from tunewell import engines, tracking
from tunewell.console import say, short_path, warn
from tunewell.engines.world import World
from tunewell.errors import Interrupted, Refused
from tunewell.hardware import devices, fitting, heap
from tunewell.hardware.compute_plan import ComputePlan, choose, idle_gpus
from tunewell.models import loading
from tunewell.models.assembly import assemble
from tunewell.models.fast import check
from tunewell.models.network import Network
from tunewell.models.weights.pieces import Joined
from tunewell.prepare.examples import Prepared
from tunewell.runs import endings
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import RunFolder
from tunewell.runs.watch import Watch
from tunewell.tracking import uploaders
from tunewell.tracking.report import live
from tunewell.training import baseline, microbatches, oom, results, trainer
from tunewell.training.callbacks import MetricsLog


@dataclass
class Ready:
    prepared: Prepared
    compute_plan: ComputePlan
    network: Network


def get_ready(prepared: Prepared, folder: RunFolder | None, world: World) -> Ready:
    """Each `auto` is resolved once, by the first worker. `folder`: of a run that exists."""
    compute = prepared.job.compute
    devices.claim(compute, world.local_rank, world.local_size)

    is_even = set(world.gather(world.local_size)) == {world.local_size}
    nodes = world.size // world.local_size if is_even else 1

    def decide() -> ComputePlan:
        earlier = folder.read("setup").get("hardware") if folder else None
        hardware = devices.here(compute, world.local_size)
        compute_plan = choose(compute, prepared.workload, hardware, earlier, world.size, nodes)
        if objection := fitting.objection(prepared.workload, hardware, compute_plan):
            raise Refused(objection)
        if compute_plan.device == "cuda" and (idle := idle_gpus(prepared.workload, world.size)):
            warn(idle)
        return oom.remembered(folder, compute, compute_plan)

    return loaded(prepared, world.from_main(decide), world)


def loaded(prepared: Prepared, compute_plan: ComputePlan, world: World) -> Ready:
    job, spec, train = prepared.job, prepared.spec, prepared.splits["train"]
    engines.require_support(job, compute_plan, spec.config)
    if compute_plan.engine != "native" or compute_plan.recompute:
        heap.keep_freed_memory(False)

    def load(dtype: torch.dtype) -> Any:
        lazily = compute_plan.engine != "native"
        return loading.for_training(
            spec,
            dtype,
            job=job,
            targets=prepared.targets,
            lazily=lazily,
            device=compute_plan.device,
        )

    sample = train.take(index * len(train) // check.EXAMPLES for index in range(check.EXAMPLES))
    network, compute_plan = assemble(
        spec, load, compute_plan, prepared.task.probe, sample,
        training=True, lora=job.lora, once=world.from_main,
        lengths=np.concatenate([split.lengths for split in prepared.splits.values()]),
    )  # fmt: skip
    return Ready(prepared, compute_plan, network)


def run(folder: RunFolder, ready: Ready, world: World, stop: Event, watch: Watch | None) -> None:
    """The first worker owns the folder, and alone speaks to the trackers."""
    job, plan = ready.prepared.job, ready.prepared.plan
    checkpoints = Checkpoints(
        folder.checkpoints, job.save.keep, world.rank, world.gather_while_saving
    )

    def begin() -> State:
        state = checkpoints.newest()
        folder.write("setup", folder.read("setup") | {"hardware": ready.compute_plan.recorded()})
        folder.rewind_metrics(state.step)
        folder.start_attempt(plan.steps)
        return state

    state = world.from_main(begin)
    if state.step:
        say(f"Resuming from the checkpoint of step {state.step}.")
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in ready.prepared.splits.items())
    say(
        f"Run {short_path(folder.path)}: {counts} rows, {plan.steps:,} steps; {ready.compute_plan}."
    )
    with uploaders.tracked(
        tracking.chosen(job) if world.is_main else (), folder, job, state.step
    ) as end:
        with live.kept_current(folder) if world.is_main else nullcontext():
            _train(folder, ready, world, stop, watch, checkpoints, state)
        end("succeeded")
    world.from_main(lambda: folder.set_status(state="succeeded"))


def _train(
    folder: RunFolder,
    ready: Ready,
    world: World,
    stop: Event,
    watch: Watch | None,
    checkpoints: Checkpoints,
    state: State,
) -> None:
    prepared, job, splits = ready.prepared, ready.prepared.job, ready.prepared.splits
    plan = prepared.plan

    def stop_is_asked() -> bool:
        return stop.is_set() or (world.is_main and folder.stop_request() is not None)

    engine = engines.start(ready.network, ready.compute_plan, job, world)
    log = MetricsLog(folder, job, world.is_main)
    if not baseline.establish(engine, prepared, plan, folder, log, stop_is_asked):
        raise Interrupted(endings.stopped(folder))
    if state.step:
        engine.restore(*(checkpoints.load(state.step, part) for part in ("weights", "optimizer")))

    world.gather(None)  # from here on no worker has a reason to lag
    if watch:
        watch.expects_progress = True
    training = trainer.Trainer(
        job,
        prepared.task,
        engine,
        plan,
        splits["train"],
        splits.get("eval"),
        folder,
        checkpoints,
        log,
    )
    finished = training.run(state, stop_is_asked)
    if watch:
        watch.expects_progress = False
    world.gather(None)  # the last checkpoint is whole
    if not finished:
        raise Interrupted(endings.stopped(folder))

    if state.best_step not in (None, state.step):
        engine.restore(checkpoints.load(state.best_step or 0, "weights"), Joined())
    scores = {f"eval/{name}": value for name, value in (state.best_scores or {}).items()}
    if "test" in splits:
        tested = microbatches.evaluate(engine, prepared.task, splits["test"])
        scores |= {f"test/{name}": value for name, value in tested.scores.items()}
    if world.is_main:
        before = {f"before/{key}": value for key, value in baseline.before(folder).items()}
        results.finish(folder, prepared, ready.network, engine.compute_plan, state, scores | before)
