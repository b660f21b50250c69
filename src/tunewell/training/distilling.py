"""Runs a teacher once, before the first step, and keeps its outputs in the run folder.

`teacher.bin` has a row of fp32 values for each target of each example that the run trains on, in
the examples' order. `teacher.json` says how many examples it holds.
"""

import gc
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tunewell.console import Bar, format_metrics, muted, say
from tunewell.data.examples import Example, Examples
from tunewell.data.order import permutation
from tunewell.engines import Engine
from tunewell.engines.native import Native
from tunewell.engines.world import World
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.models import quantized
from tunewell.models.fast import check
from tunewell.models.loading import model_loading
from tunewell.models.loading.assembly import assemble
from tunewell.models.network import Network, Objective
from tunewell.prepare.examples import Prepared
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import TeacherState
from tunewell.tasks.protocols import Distils
from tunewell.training import microbatches, runner

FILE = "teacher.bin"
EXAMPLES_BETWEEN_SAVES = 256  # for each worker
ROWS_TO_TIME = 256


def attach_teachers_outputs(
    prepared: Prepared,
    compute_plan: ComputePlan,
    folder: RunFolder,
    world: World,
    stop_is_asked: Callable[[], bool],
) -> bool:
    """Precompute the teacher's outputs, and attach them to the training examples.

    Outputs that an earlier attempt has saved are reused. Return False if a request to stop has
    interrupted the work.
    """
    train = prepared.splits["train"]
    used = train.subset(np.flatnonzero(prepared.plan.uses()))
    starts = np.concatenate([[0], np.cumsum(used.column("num_targets"), dtype=np.int64)])
    state = world.from_main(lambda: _saved_state(folder, starts))
    if state.examples < len(used) or not state.figures:
        if not _Teaching(prepared, compute_plan, folder, world).run(state, used, stop_is_asked):
            return False
        gc.collect()  # Free the teacher's memory before the optimizer is built.
        torch.cuda.empty_cache()
    world.barrier()
    rows = np.memmap(folder.path / FILE, np.float32, "r", shape=(starts[-1], state.width))

    def outputs_of(example: int) -> np.ndarray | None:
        position = np.searchsorted(used.ids, example)
        # No step trains on this example.
        if position == len(used) or used.ids[position] != example:
            return None
        return np.asarray(rows[starts[position] : starts[position + 1]])

    train.teacher_outputs = outputs_of
    return True


def _saved_state(folder: RunFolder, starts: np.ndarray) -> TeacherState:
    """Load the progress of the teacher's pass, and truncate its file of outputs to match.

    If the file is shorter than the saved progress says, the pass starts from the beginning.
    """
    state = folder.read_teacher_state()
    file = folder.path / FILE
    file.touch()
    size = 4 * state.width * int(starts[min(state.examples, len(starts) - 1)])
    if file.stat().st_size < size:
        state = TeacherState()
        size = 0
    os.truncate(file, size)
    return state


class _Teaching:
    """Runs the teacher over the training examples. Each worker holds the whole teacher."""

    def __init__(
        self, prepared: Prepared, compute_plan: ComputePlan, folder: RunFolder, world: World
    ) -> None:
        assert prepared.teacher is not None
        self._prepared = prepared
        self._teacher = prepared.teacher
        self._folder = folder
        self._task = self._teacher.task_for(prepared.task.roles)
        self._class_places = self._teacher.class_places()
        self._theirs = {s: self._teacher.all_examples(own) for s, own in prepared.splits.items()}
        train = self._theirs["train"]
        spec = self._teacher.spec
        in_4_bits = quantized.is_stored_in_4_bits(spec)
        with muted():
            network, plan = assemble(
                spec,
                partial(
                    model_loading.for_inference,
                    spec,
                    quantize=in_4_bits,
                    device=compute_plan.device,
                ),
                replace(compute_plan, engine="native", recompute=False, replicas=1),
                self._task.head.probe_for(self._task.job),
                train.take(range(min(check.EXAMPLES, len(train)))),
                training=False,
                from_main=world.from_main,
            )
        self._engine = Native(network, plan, prepared.job, world)

    def _predict_batches(self, objective: Objective, examples: list[Example]) -> np.ndarray:
        """Return the teacher's outputs, with any classes put in the student's order."""
        outputs = microbatches.predict_batches(self._engine, objective, examples, None)
        return outputs if self._class_places is None else outputs[..., self._class_places]

    def _same_rows(self, split: str, own: Examples) -> Examples:
        """Return the teacher's examples for the data rows of the student's examples `own`."""
        theirs = self._theirs[split]
        return theirs.subset(np.isin(theirs.column("rows"), own.column("rows")))

    def run(self, state: TeacherState, used: Examples, stop_is_asked: Callable[[], bool]) -> bool:
        """Save the teacher's remaining outputs for `used`, and then its metrics.

        Return False if the run was asked to stop.
        """
        world = self._engine.world
        student = self._prepared.task
        size = EXAMPLES_BETWEEN_SAVES * world.size
        with Bar("Asking the teacher", len(used)) as bar:
            while state.examples < len(used):
                own = used.subset(np.arange(state.examples, min(len(used), state.examples + size)))
                assert isinstance(student, Distils)
                outputs = student.teacher_outputs(
                    self._task, self._predict_batches, own, self._same_rows("train", own)
                )
                state.examples, state.width = state.examples + len(own), outputs[0].shape[1]
                if world.is_main:
                    self._append(np.concatenate(outputs), state)
                bar.show(state.examples, f"{state.examples:,} of {len(used):,} rows")
                if any(world.gather(stop_is_asked())):
                    return False
        state.figures = self._metrics()
        if world.is_main:
            self._folder.save(state)
        return True

    def _append(self, rows: np.ndarray, state: TeacherState) -> None:
        with (self._folder.path / FILE).open("ab") as file:
            file.write(np.ascontiguousarray(rows, np.float32).data)
            file.flush()
            os.fsync(file.fileno())
        self._folder.save(state)

    def _metrics(self) -> dict[str, float]:
        """Evaluate the teacher on each scored split, and measure its size and speed."""
        prepared = self._prepared
        scores: dict[str, float] = {}
        for split in prepared.scored_splits:
            examples = self._same_rows(split, prepared.splits[split])
            evaluation = self._task.evaluate(self._predict_batches, examples)
            runner.add_users_score(self._engine, self._task, evaluation)
            scores |= {f"{split}/{name}": value for name, value in evaluation.scores.items()}
        if scores:
            say(f"The teacher: {format_metrics(scores)}")
        timed = self._same_rows("train", _rows_to_time(prepared))
        return scores | _size_and_speed(self._engine, self._teacher.spec.size.weights, timed)


def _rows_to_time(prepared: Prepared) -> Examples:
    """Return a fixed sample of training examples on which to time the teacher and the student."""
    train = prepared.splits["train"]
    count = max(1, min(ROWS_TO_TIME, int(2**13 / train.lengths.mean())))
    return train.subset(np.sort(permutation(len(train), "timing")[:count]))


def _size_and_speed(engine: Engine, weights: int, rows: Examples) -> dict[str, float]:
    """Return a model's parameter count and its measured rows per second on `rows`.

    Only the forward pass is timed: a language model generates nothing.
    """
    examples = rows.all()
    started = time.perf_counter()
    microbatches.predict_batches(engine, Network.outputs, examples, None)
    seconds = time.perf_counter() - started
    return {"weights": weights, "rows_per_second": len(set(rows.column("rows"))) / seconds}


def compare_with_teacher(engine: Engine, prepared: Prepared, folder: RunFolder) -> dict[str, Any]:
    """Return the size and speed of the student and the teacher, for the run's summary.

    Every worker must call this, since it times the student.
    """
    student = _size_and_speed(engine, prepared.spec.size.weights, _rows_to_time(prepared))
    teacher = folder.read_teacher_state().figures if engine.world.is_main else {}
    return {f"student/{key}": value for key, value in student.items()} | {
        f"teacher/{key}": value for key, value in teacher.items()
    }
