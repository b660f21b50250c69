"""Wiring only: a job's data, task, network and engine go into the loop, and a model comes out."""

import json
import shutil
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from tunewell import loop
from tunewell.data.steps import StepPlan
from tunewell.engines.native import Native
from tunewell.errors import Failed, Interrupted, first_line
from tunewell.hardware.choices import Choices, choose
from tunewell.job.loading import dump
from tunewell.models import export, loading
from tunewell.models.assembly import assemble
from tunewell.models.blueprint import quiet_libraries
from tunewell.models.fast import check
from tunewell.models.network import Network
from tunewell.prepare.examples import Prepared, prepare
from tunewell.prepare.inputs import Inputs
from tunewell.progress import Transcript, clock, figures, log, say, shell_word, short_path
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import RunFolder, create
from tunewell.runs.stopping import stop_requests
from tunewell.storage import whole_folder, write_text

LIBRARIES = ("tunewell", "torch", "transformers", "peft")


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
        return loading.for_training(
            blueprint,
            dtype,
            labels=prepared.facts["labels"],
            lora=job.lora,
            dropout=job.train.dropout,
            seed=job.train.seed,
        )

    sample = train.take(index * len(train) // check.EXAMPLES for index in range(check.EXAMPLES))
    network, choices = assemble(
        blueprint, load, choices, prepared.task.loss, sample, training=True, lora=job.lora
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
    with stop_requests() as stop, _recording_the_end(folder):
        transcript.attach(folder.log)
        folder.rewind_metrics(state.step)
        folder.start_attempt(plan.steps)
        engine = Native(ready.network, ready.choices, job.train)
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
        if not training.run(state, stop):
            raise Interrupted(f"Saved step {state.step}.")
        if state.best_step not in (None, state.step):
            engine.restore(checkpoints.load(state.best_step or 0, "weights"), {})
        scores = {f"eval/{name}": value for name, value in (state.best_scores or {}).items()}
        if "test" in splits:
            tested = loop.evaluate(engine, ready.prepared.task, splits["test"])
            scores |= {f"test/{name}": value for name, value in tested.items()}
        _finish(folder, ready, state, scores)


@contextmanager
def _recording_the_end(folder: RunFolder) -> Iterator[None]:
    again = f"tunewell resume {shell_word(folder.path)}"
    try:
        yield
    except KeyboardInterrupt as stop:
        folder.set_status(state="interrupted")
        message = f"{str(stop) or 'Stopped.'} Go on with: {again}"
        log(message)
        raise Interrupted(message) from None
    except Exception as error:
        message = str(error)
        if not isinstance(error, Failed):
            message = (
                f"The run failed: {type(error).__name__}: {first_line(error)}. The details are in "
                f"{short_path(folder.log)}. Once the cause is gone, go on with: {again}"
            )
        with suppress(OSError):  # the disk may be what failed
            folder.set_status(state="failed", reason=message)
            log(traceback.format_exc())
        raise Failed(message) from error
    folder.set_status(state="succeeded")


def _finish(folder: RunFolder, ready: _Ready, state: State, scores: dict[str, float]) -> None:
    prepared, job = ready.prepared, ready.prepared.job
    steps = [line for line in folder.metrics() if "loss" in line]
    seconds = sum(line["seconds"] for line in steps)
    hardware = asdict(ready.choices)
    summary = {
        "task": job.task,
        "steps": state.step,
        "best_step": state.best_step or state.step,
        **scores,
        "train/loss": steps[-1]["loss"],
        "train/seconds": seconds,
        "train/examples_per_second": sum(line["examples"] for line in steps) / seconds,
        **{f"rows/{split}": count for split, count in prepared.facts["rows"].items()},
        "rows/skipped": prepared.facts["skipped"],
        "rows/truncated": prepared.facts["truncated"],
        "fast_path": ready.network.packed,
        "fast_paths": list(ready.network.fast_paths),
        **{f"compute/{key}": value for key, value in hardware.items()},
        **{f"versions/{name}": metadata.version(name) for name in LIBRARIES},
        "finished": time.time(),
    }
    with whole_folder(folder.model) as draft:
        export.save(draft, ready.network, prepared.blueprint, prepared.task.stop_ids)
        export.write_card(draft, job, prepared.blueprint.source.root.name, scores)
    folder.write("summary", summary)

    result = figures(scores or {"train/loss": summary["train/loss"]})
    source = job.data.test or job.data.eval or job.data.train
    example = source.path[0] if not source.title else "DATA"
    say(f"Done: {state.step:,} steps in {clock(seconds)}. {result}")
    say(f"The model, from step {summary['best_step']:,}, is in {short_path(folder.model)}")
    say(f"Try: tunewell predict {shell_word(folder.path)} {shell_word(example)}")
