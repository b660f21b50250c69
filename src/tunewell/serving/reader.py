"""Batches the requests to a model that reads: a classifier, a tagger or an embedder."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from torch import Tensor

from tunewell.data import columns
from tunewell.data.rows import Chunk
from tunewell.inference import prediction
from tunewell.inference.asking import task_for
from tunewell.inference.predictor import Predictor
from tunewell.serving.protocol import Rejected, abandoning
from tunewell.serving.queue import Queue, Work
from tunewell.tasks.base import Task

BATCH_SIZE = 64
CAPACITY = 1024  # inputs that may wait
Input = dict[str, str | list[int]]  # for each role a text, or its token ids


@dataclass
class Result:
    prediction: dict[str, Any]  # as `predict` gives it
    output: Tensor
    tokens: int
    is_cut: bool


class _Reading(Work):
    def __init__(self, cells: Input) -> None:
        super().__init__()
        self.cells = cells


class Reader:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.queue = predictor, Queue(self._run, BATCH_SIZE, CAPACITY)
        task_class, trained = predictor.task_class.prediction_task(), predictor.request.trained
        self.sides = task_class.sides
        inputs = columns.without_answers({role: [] for role in task_class.shapes[0].required})
        self.role = next(iter(self.sides.values() or inputs), "text")  # of a lone text
        has_pairs = any("text_pair" in shape.optional for shape in task_class.shapes)
        self.takes_pairs = has_pairs or task_class.reads_conversations  # a prompt and an answer
        if not task_class.head.reads_text:
            self.role, self.takes_pairs = "image", False
        self.needs_pairs = bool(
            trained
            and {"text_pair", "positive", "chosen"} & set(trained.data.columns.roles())
            and not self.sides
        )
        self._tasks: dict[tuple[str, ...], Task] = {}
        self.task = self._task_for((self.role,))

    def _task_for(self, roles: tuple[str, ...]) -> Task:
        if roles not in self._tasks:
            self._tasks[roles] = task_for(self.predictor, {role: [role] for role in roles})
        return self._tasks[roles]

    async def read(self, request: Request, inputs: list[Input]) -> list[Result]:
        works = [_Reading(cells) for cells in inputs]
        self.queue.put(works)
        async with abandoning(request, works):
            return [await work.receive() for work in works]

    def _run(self, works: list[_Reading]) -> None:
        by_roles = defaultdict(list)
        for work in works:
            try:
                work.cells = {role: self._as_text(cell) for role, cell in work.cells.items()}
                by_roles[tuple(work.cells)].append(work)
            except Rejected as rejection:
                work.send(rejection)
        for roles, alike in by_roles.items():
            self._read_alike(self._task_for(roles), alike)

    def _as_text(self, cell: str | list[int]) -> str:
        if isinstance(cell, str):
            return cell
        if not all(0 <= token < len(self.task.tokenizer) for token in cell):
            raise Rejected(
                422, "A token id is outside this model's vocabulary. Send the text itself."
            )
        return str(self.task.tokenizer.decode(cell, skip_special_tokens=True))

    def _read_alike(self, task: Task, works: list[_Reading]) -> None:
        cells = {role: [work.cells[role] for work in works] for role in task.roles}
        chunk = Chunk("The request", "row", list(range(len(works))), cells)
        encoded = task.encode_chunk(chunk)
        readings, cut = (
            prediction.read(self.predictor, task, encoded),
            set(encoded.positions[encoded.lost_tokens > 0]),
        )
        for position, (work, row) in enumerate(zip(works, chunk.rows(task.roles), strict=True)):
            if fault := encoded.faults.get(position):
                work.send(Rejected(422, f"An input can't be used: {fault.cause}. {fault.fix}."))
                continue
            reading = readings[position]
            tokens = sum(len(example) for example, _ in reading)
            work.send(
                Result(
                    prediction.result_of(task, row, reading), reading[0][1], tokens, position in cut
                )
            )
