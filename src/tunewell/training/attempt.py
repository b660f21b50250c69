"""Wiring only: a job's data, task, network and engine go into the loop, and a model comes out."""

from contextlib import nullcontext
from dataclasses import dataclass
from threading import Event
from typing import Any

import numpy as np
import torch

from tunewell import engines, tracking
from tunewell.console import say, short_path, warn
from tunewell.engines.world import Team
from tunewell.errors import Interrupted, Refused
from tunewell.hardware import devices, fitting, heap
from tunewell.hardware.compute_plan import Choices, choose, idle_gpus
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
    choices: Choices
    network: Network


def get_ready(prepared: Prepared, folder: RunFolder | None, team: Team) -> Ready:
    """Each `auto` is resolved once, by the first worker. `folder`: of a run that exists."""
    compute = prepared.job.compute
    devices.claim(compute, team.local_rank, team.local_size)

    is_even = set(team.gather(team.local_size)) == {team.local_size}
    nodes = team.size // team.local_size if is_even else 1

    def decide() -> Choices:
        earlier = folder.read("setup").get("hardware") if folder else None
        hardware = devices.here(compute, team.local_size)
        choices = choose(compute, prepared.demand, hardware, earlier, team.size, nodes)
        if objection := fitting.objection(prepared.demand, hardware, choices):
            raise Refused(objection)
        if choices.device == "cuda" and (idle := idle_gpus(prepared.demand, team.size)):
            warn(idle)
        return oom.remembered(folder, compute, choices)

    return loaded(prepared, team.from_leader(decide), team)


def loaded(prepared: Prepared, choices: Choices, team: Team) -> Ready:
    job, blueprint, train = prepared.job, prepared.blueprint, prepared.splits["train"]
    engines.require_support(job, choices, blueprint.config)
    if choices.engine != "native" or choices.recompute:
        heap.keep_freed_memory(False)

    def load(dtype: torch.dtype) -> Any:
        lazily = choices.engine != "native"
        return loading.for_training(
            blueprint,
            dtype,
            job=job,
            targets=prepared.targets,
            lazily=lazily,
            device=choices.device,
        )

    sample = train.take(index * len(train) // check.EXAMPLES for index in range(check.EXAMPLES))
    network, choices = assemble(
        blueprint, load, choices, prepared.task.probe, sample,
        training=True, lora=job.lora, once=team.from_leader,
        lengths=np.concatenate([split.lengths for split in prepared.splits.values()]),
    )  # fmt: skip
    return Ready(prepared, choices, network)


def run(folder: RunFolder, ready: Ready, team: Team, stop: Event, watch: Watch | None) -> None:
    """The first worker owns the folder, and alone speaks to the trackers."""
    job, plan = ready.prepared.job, ready.prepared.plan
    checkpoints = Checkpoints(
        folder.checkpoints, job.save.keep, team.rank, team.gather_while_saving
    )

    def begin() -> State:
        state = checkpoints.newest()
        folder.write("setup", folder.read("setup") | {"hardware": ready.choices.recorded()})
        folder.rewind_metrics(state.step)
        folder.start_attempt(plan.steps)
        return state

    state = team.from_leader(begin)
    if state.step:
        say(f"Resuming from the checkpoint of step {state.step}.")
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in ready.prepared.splits.items())
    say(f"Run {short_path(folder.path)}: {counts} rows, {plan.steps:,} steps; {ready.choices}.")
    with uploaders.tracked(
        tracking.chosen(job) if team.leads else (), folder, job, state.step
    ) as end:
        with live.kept_current(folder) if team.leads else nullcontext():
            _train(folder, ready, team, stop, watch, checkpoints, state)
        end("succeeded")
    team.from_leader(lambda: folder.set_status(state="succeeded"))


def _train(
    folder: RunFolder,
    ready: Ready,
    team: Team,
    stop: Event,
    watch: Watch | None,
    checkpoints: Checkpoints,
    state: State,
) -> None:
    prepared, job, splits = ready.prepared, ready.prepared.job, ready.prepared.splits
    plan = prepared.plan

    def stop_is_asked() -> bool:
        return stop.is_set() or (team.leads and folder.stop_request() is not None)

    engine = engines.start(ready.network, ready.choices, job, team)
    log = MetricsLog(folder, job, team.leads)
    if not baseline.establish(engine, prepared, plan, folder, log, stop_is_asked):
        raise Interrupted(endings.stopped(folder))
    if state.step:
        engine.restore(*(checkpoints.load(state.step, part) for part in ("weights", "optimizer")))

    team.gather(None)  # from here on no worker has a reason to lag
    if watch:
        watch.expects_progress = True
    training = trainer.Loop(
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
    team.gather(None)  # the last checkpoint is whole
    if not finished:
        raise Interrupted(endings.stopped(folder))

    if state.best_step not in (None, state.step):
        engine.restore(checkpoints.load(state.best_step or 0, "weights"), Joined())
    scores = {f"eval/{name}": value for name, value in (state.best_scores or {}).items()}
    if "test" in splits:
        tested = microbatches.evaluate(engine, prepared.task, splits["test"])
        scores |= {f"test/{name}": value for name, value in tested.scores.items()}
    if team.leads:
        before = {f"before/{key}": value for key, value in baseline.before(folder).items()}
        results.finish(folder, prepared, ready.network, engine.choices, state, scores | before)
