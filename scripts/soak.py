"""Kills runs with SIGKILL at seeded moments, and checks that each resumes to the unbroken result.

A moment is a line of Python, counted from the start of a seeded occurrence of a phase. The process
that is killed is a fork of this one, which spares it the imports. It trains alone.
"""

import argparse
import collections
import json
import os
import random
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch

import tiny
import tunewell
from tunewell import files  # noqa: F401 (imported once, for all forks)
from tunewell.runs.checkpoints import Checkpoints
from tunewell.training import results, trainer

PHASES = {
    "step": (trainer.Trainer, "train_step"),
    "evaluation": (trainer.Trainer, "evaluate"),
    "save": (Checkpoints, "save"),
    "rotation": (Checkpoints, "rotate"),
    "export": (results, "finish"),
}
# Lines count in these files. shutil is among them, since it deletes old checkpoints.
TRACED = (str(Path(tunewell.__file__).parent), shutil.__file__)


class Moment(NamedTuple):
    phase: str
    occurrence: int  # counted from 1
    line: int  # of those executed in that occurrence


def run_traced(train: Callable[[], object], record: Path, kill_at: Moment | None) -> None:
    """Trains, and writes to `record` how many lines each occurrence of each phase has executed.

    If it reaches `kill_at`, it writes the file and line there instead, and kills this process.
    """
    line_counts: dict[str, list[int]] = {phase: [] for phase in PHASES}
    open_phases: list[str] = []  # a rotation lies inside a save

    def trace(frame: Any, event: str, _: object) -> Any:
        if event == "line":
            phase = open_phases[-1]
            counts = line_counts[phase]
            counts[-1] += 1
            if Moment(phase, len(counts), counts[-1]) == kill_at:
                record.write_text(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
                os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename.startswith(TRACED) else None

    def with_tracing(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            open_phases.append(phase)
            line_counts[phase].append(0)
            sys.settrace(trace)
            try:
                return function(*args, **kwargs)
            finally:
                open_phases.pop()
                sys.settrace(trace if open_phases else None)

        return wrapper

    for phase, (owner, name) in PHASES.items():
        setattr(owner, name, with_tracing(phase, getattr(owner, name)))
    train()
    record.write_text(json.dumps(line_counts))


def run_in_fork(function: Callable[..., object], *arguments: Any) -> int:
    """Calls a function in a child, and returns its exit code. Its stderr goes to output.txt."""
    child = os.fork()
    if child == 0:
        os.dup2(os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        try:
            function(*arguments)
            os._exit(0)
        except BaseException as error:
            print(repr(error), flush=True)
            os._exit(1)
    _, status = os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(status)


def metrics_without_time(run: tunewell.Run) -> list[dict[str, Any]]:
    return [{k: v for k, v in line.items() if k != "seconds"} for line in run.metrics]


def checkpoint_names(run: tunewell.Run) -> set[str]:
    return {path.name for path in run.path.glob("checkpoints/*")}


def resume_and_compare(name: str, unbroken: tunewell.Run) -> int:
    """Resumes a killed run, checks its result, and returns the step that it went on from."""
    killed = tunewell.Run(Path("runs", name))
    assert killed.state == "interrupted", killed.state
    saved = [int(p.name.removeprefix("step-")) for p in killed.path.glob("checkpoints/step-*")]
    newest = max(saved, default=0)
    assert run_in_fork(tunewell.resume, name) == 0
    output = Path("output.txt").read_text()
    assert "damaged" not in output
    if newest:
        assert f"checkpoint of step {newest}." in output, output
    else:
        assert "Resuming" not in output, output

    assert metrics_without_time(killed) == metrics_without_time(unbroken)
    weights, expected = tiny.weights(killed), tiny.weights(unbroken)
    assert weights.keys() == expected.keys()
    assert all(torch.equal(weights[key], expected[key]) for key in expected)
    assert checkpoint_names(killed) == checkpoint_names(unbroken), checkpoint_names(killed)
    return newest


def draw_moment(rng: random.Random, phase: str, line_counts: list[int]) -> Moment:
    """Draws evenly from the lines that all occurrences of a phase have executed."""
    (index,) = rng.choices(range(len(line_counts)), weights=line_counts)
    # A few lines depend on timing, so the very last ones may not come.
    line = rng.randint(1, max(1, line_counts[index] - 8))
    return Moment(phase, index + 1, line)


def soak(kills: int, seed: int) -> None:
    job = [
        f"model={tiny.save(Path('model').absolute(), 'bert')}",
        f"data={{train: {tiny.write('rows.jsonl', tiny.labelled(30))}, holdout: 6}}",
        "train={steps: 14, batch_size: 5, learning_rate: 0.01, dropout: 0.1}",
        "eval={every: 3, metric: loss}",
        "save={every: 2, keep: 2}",
        "compute={device: cpu, precision: fp32}",
    ]
    record, rng = Path("record"), random.Random(seed)
    train = partial(tunewell.train, *job)
    assert run_in_fork(train, "name=warm") == 0  # fills the caches
    assert run_in_fork(run_traced, partial(train, "name=unbroken"), record, None) == 0
    line_counts = json.loads(record.read_text())
    unbroken = tunewell.Run(Path("runs/unbroken"))
    kills_by_phase = collections.Counter[str]()
    for number in range(kills):
        phase = list(PHASES)[number % len(PHASES)]
        moment = draw_moment(rng, phase, line_counts[phase])
        name = f"kill-{number}"
        status = run_in_fork(run_traced, partial(train, f"name={name}"), record, moment)
        assert status == -signal.SIGKILL, (moment, status)
        step = resume_and_compare(name, unbroken)
        kills_by_phase[phase] += 1
        where = record.read_text()
        print(f"{phase} {moment.occurrence}, at {where}: equal, from step {step}", flush=True)
    print(
        f"All {kills} resumed runs equal the unbroken one. "
        f"The kills fell in: {dict(kills_by_phase)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["TUNEWELL_CACHE"] = f"{scratch}/cache"
        soak(options.kills, options.seed)
