"""Kills runs with SIGKILL at seeded moments, and checks that each resumes to the unbroken result.

A moment is a line of Python, counted from the start of a seeded occurrence of a phase. The process
that is killed is a fork of this one, which spares it the imports. It trains alone.
"""

import argparse
import collections
import json
import os
import random
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
TRACED = (str(Path(tunewell.__file__).parent), os.path.dirname(os.__file__) + "/shutil.py")  # noqa: PTH120
Moment = tuple[str, int, int]  # a phase, its occurrence, and a line within that


def traced(train: Callable[[], object], record: Path, moment: Moment | None) -> None:
    """Records how many lines each phase runs, or else dies at `moment` and records where."""
    lines: dict[str, list[int]] = {phase: [] for phase in PHASES}
    inside: list[str] = []

    def trace(frame: Any, event: str, _: object) -> Any:
        if event == "line":
            lines[phase := inside[-1]][-1] += 1
            if (phase, len(lines[phase]), lines[phase][-1]) == moment:
                record.write_text(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
                os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename.startswith(TRACED) else None

    def watch(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            inside.append(phase)
            lines[phase].append(0)
            sys.settrace(trace)
            try:
                return function(*arguments)
            finally:
                inside.pop()
                sys.settrace(trace if inside else None)

        return watched

    for phase, (owner, name) in PHASES.items():
        setattr(owner, name, watch(phase, getattr(owner, name)))
    train()
    record.write_text(json.dumps(lines))


def forked(work: Callable[..., object], *arguments: Any) -> int:
    if (child := os.fork()) == 0:
        os.dup2(os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        try:
            work(*arguments)
            os._exit(0)
        except BaseException as error:
            print(repr(error), flush=True)
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def check(name: str, unbroken: tunewell.Run) -> int:
    """Resumes a killed run, and returns the step that it went on from."""
    killed = tunewell.Run(Path("runs", name))
    assert killed.state == "interrupted", killed.state
    newest = max((int(p.name[5:]) for p in killed.path.glob("checkpoints/step-*")), default=0)
    assert forked(tunewell.resume, name) == 0
    said = Path("output.txt").read_text()
    assert "damaged" not in said
    assert (f"checkpoint of step {newest}." in said) if newest else ("Resuming" not in said), said

    def timeless(each: tunewell.Run) -> list[dict[str, Any]]:
        return [{k: v for k, v in line.items() if k != "seconds"} for line in each.metrics]

    assert timeless(killed) == timeless(unbroken)
    got, expected = tiny.weights(killed), tiny.weights(unbroken)
    assert got.keys() == expected.keys() and all(torch.equal(got[k], expected[k]) for k in got)
    left = [{p.name for p in r.path.glob("checkpoints/*")} for r in (killed, unbroken)]
    assert left[0] == left[1], left
    return newest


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
    assert forked(tunewell.train, *job, "name=warm") == 0  # fills the caches
    assert forked(traced, lambda: tunewell.train(*job, "name=unbroken"), record, None) == 0
    lines, fell = json.loads(record.read_text()), collections.Counter[str]()
    for number in range(kills):
        phase, name = list(PHASES)[number % len(PHASES)], f"kill-{number}"
        counts = lines[phase]
        (occurrence,) = rng.choices(range(len(counts)), weights=counts)
        # A few lines depend on timing, so the very last ones may not come.
        moment = (phase, occurrence + 1, rng.randint(1, max(1, counts[occurrence] - 8)))
        status = forked(traced, lambda n=name: tunewell.train(*job, f"name={n}"), record, moment)
        assert status == -signal.SIGKILL, (moment, status)
        step = check(name, tunewell.Run(Path("runs/unbroken")))
        fell[phase] += 1
        print(f"{phase} {moment[1]}, at {record.read_text()}: equal, from step {step}", flush=True)
    print(f"All {kills} resumed runs equal the unbroken one. The kills fell in: {dict(fell)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["TUNEWELL_CACHE"] = f"{scratch}/cache"
        soak(options.kills, options.seed)
