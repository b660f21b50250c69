"""Wiring only: a job's data, task, network and engine go into the loop, and a model comes out."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from tunewell import baseline, loop, results
from tunewell.data.steps import StepPlan
from tunewell.engines.native import Native
from tunewell.engines.team import Team
from tunewell.errors import Interrupted
from tunewell.hardware.choices import Choices, choose
from tunewell.job.loading import dump
from tunewell.models import loading
from tunewell.models.assembly import assemble
from tunewell.models.blueprint import quiet_libraries
from tunewell.models.fast import check
from tunewell.models.network import Network
from tunewell.prepare.examples import Prepared, prepare
from tunewell.prepare.inputs import Inputs
from tunewell.progress import Transcript, say, short_path
from tunewell.runs.checkpoints import Checkpoints
from tunewell.runs.endings import recorded
from tunewell.runs.folder import RunFolder, create
from tunewell.runs.stopping import stop_requests
from tunewell.storage import write_text


@dataclass
class _Ready:
    prepared: Prepared
    choices: Choices
    network: Network


def start(inputs: Inputs, transcript: Transcript) -> RunFolder:
    """The folder is made only when nothing is left that could refuse the job."""
    with quiet_libraries():
        ready = _get_ready(prepare(inputs), None)
        job = ready.prepared.job
        folder = create(Path(job.output), job.name, job.model, lambda draft: _fill(draft, ready))
        with folder.owned():
            _attempt(folder, ready, transcript)
    return folder


def resume(folder: RunFolder, inputs: Inputs, transcript: Transcript) -> None:
    """The caller owns the folder."""
    setup = folder.read("setup")
    with quiet_libraries():
        ready = _get_ready(prepare(inputs, setup["fingerprints"]), setup["hardware"])
        folder.write("setup", setup | {"hardware": asdict(ready.choices)})
        _attempt(folder, ready, transcript)


def _get_ready(prepared: Prepared, earlier: dict[str, Any] | None) -> _Ready:
    job, blueprint, train = prepared.job, prepared.blueprint, prepared.splits["train"]
    choices = choose(job.compute, blueprint.size, int(train.lengths.max()), not job.lora, earlier)

    def load(dtype: torch.dtype) -> Any:
        return loading.for_training(blueprint, dtype, job=job, targets=prepared.targets)

    sample = train.take(index * len(train) // check.EXAMPLES for index in range(check.EXAMPLES))
    network, choices = assemble(
        blueprint, load, choices, prepared.task.probe, sample, training=True, lora=job.lora
    )
    return _Ready(prepared, choices, network)


def _fill(draft: RunFolder, ready: _Ready) -> None:
    prepared = ready.prepared
    job = prepared.job.model_copy(deep=True, update={"name": draft.path.name})
    for source in job.data.sources().values():
        if source.title:  # rows from Python move in, so that the run can be resumed
            source.path = [Path(shutil.copy(source.path[0], draft.path)).name]
    write_text(draft.job, dump(job))
    draft.write("setup", {"fingerprints": prepared.fingerprints, "hardware": asdict(ready.choices)})
    if prepared.skipped:
        lines = (json.dumps(row) + "\n" for row in prepared.skipped)
        write_text(draft.path / "skipped.jsonl", "".join(lines))


def _attempt(folder: RunFolder, ready: _Ready, transcript: Transcript) -> None:
    job, splits = ready.prepared.job, ready.prepared.splits
    plan = StepPlan(splits["train"].lengths, job.train)
    checkpoints = Checkpoints(folder.checkpoints, job.save.keep)
    state = checkpoints.newest()
    with stop_requests() as stop, recorded(folder):
        transcript.attach(folder.log)
        folder.rewind_metrics(state.step)
        folder.start_attempt(plan.steps)
        engine = Native(ready.network, ready.choices, job, Team())
        baseline.establish(engine, ready.prepared, plan, folder)
        if state.step:
            say(f"Resuming from the checkpoint of step {state.step}.")
            engine.restore(
                checkpoints.load(state.step, "weights"), checkpoints.load(state.step, "optimizer")
            )
        counts = ", ".join(f"{len(examples):,} {split}" for split, examples in splits.items())
        say(f"Run {short_path(folder.path)}: {counts} rows, {plan.steps:,} steps; {ready.choices}.")
        training = loop.Loop(
            job,
            ready.prepared.task,
            engine,
            plan,
            splits["train"],
            splits.get("eval"),
            folder,
            checkpoints,
        )
        if not training.run(state, stop.is_set):
            raise Interrupted(f"Saved step {state.step}.")
        if state.best_step not in (None, state.step):
            engine.restore(checkpoints.load(state.best_step or 0, "weights"), {})
        scores = {f"eval/{name}": value for name, value in (state.best_scores or {}).items()}
        if "test" in splits:
            tested = loop.evaluate(engine, ready.prepared.task, splits["test"])
            scores |= {f"test/{name}": value for name, value in tested.scores.items()}
        scores |= {f"before/{key}": value for key, value in baseline.before(folder).items()}
        results.finish(folder, ready.prepared, ready.network, ready.choices, state, scores)
