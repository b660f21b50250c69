"""Batches the requests to a model that reads: a classifier, a tagger or an embedder."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tunewell.data import columns
from tunewell.data.rows import Chunk
from tunewell.inference import prediction
from tunewell.inference.asking import task_for
from tunewell.inference.predictor import Predictor
from tunewell.prepare.changed_text import ChangedText, text_columns
from tunewell.serving.changes import Changes
from tunewell.serving.queue import Queue, Work
from tunewell.serving.rejection import Rejected
from tunewell.tasks.base import Task

BATCH_SIZE = 64
CAPACITY = 1024  # inputs that may wait
Input = dict[str, str | list[int]]  # for each role a text, or its token ids


@dataclass
class PredictionResult:
    prediction: dict[str, Any]  # as `predict` gives it
    output: Tensor
    changes: Changes


class PredictionWork(Work):
    """One input to a model that reads. Its only event is a `PredictionResult`."""

    def __init__(self, cells: Input) -> None:
        super().__init__()
        self.cells = cells


class PredictionBatcher:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.queue = predictor, Queue(self._run, BATCH_SIZE, CAPACITY)
        task_class, trained = predictor.inference_class, predictor.request.trained
        self.sides = task_class.sides
        inputs = columns.without_answers({role: [] for role in task_class.shapes[0].required})
        self.role = next(iter(self.sides.values() or inputs), "text")  # of a lone text
        has_pairs = any("text_pair" in shape.optional for shape in task_class.shapes)
        self.takes_pairs = has_pairs or task_class.reads_conversations  # a prompt and an answer
        if task_class.head.media:
            self.role, self.takes_pairs = "image", False
        self.needs_pairs = bool(
            trained
            and {"text_pair", "positive", "chosen"} & set(trained.data.columns.roles())
            and not self.sides
        )
        self._tasks: dict[tuple[str, ...], Task] = {}
        self.task = self._task_for((self.role,))
        self._changed_text = None
        if task_class.head.has_tokenizer:
            self._changed_text = ChangedText(self.task.tokenizer, writes=False)

    def _task_for(self, roles: tuple[str, ...]) -> Task:
        if roles not in self._tasks:
            self._tasks[roles] = task_for(self.predictor, {role: [role] for role in roles})
        return self._tasks[roles]

    def _run(self, works: list[PredictionWork]) -> None:
        by_roles = defaultdict(list)
        for work in works:
            try:
                work.cells = {role: self._as_text(cell) for role, cell in work.cells.items()}
                by_roles[tuple(work.cells)].append(work)
            except Rejected as rejection:
                work.finish(rejection)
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

    def _read_alike(self, task: Task, works: list[PredictionWork]) -> None:
        cells = {role: [work.cells[role] for work in works] for role in task.roles}
        chunk = Chunk("The request", "row", list(range(len(works))), cells)
        encoded = task.encode_chunk(chunk)
        if self._changed_text:
            self._changed_text.check(chunk, text_columns(task.roles), encoded)
        readings = prediction.read(self.predictor, task, encoded)
        for position, (work, row) in enumerate(zip(works, chunk.rows(task.roles), strict=True)):
            if fault := encoded.faults.get(position):
                work.finish(Rejected(422, f"An input can't be used: {fault.cause}. {fault.fix}."))
                continue
            reading = readings[position]
            changes = Changes(
                tokens=sum(len(example) for example, _ in reading),
                lost_tokens=int(encoded.lost_tokens[encoded.positions == position].sum()),
                remarks=[remark for number, remark in chunk.remarks if number == position],
            )
            work.finish(
                PredictionResult(prediction.result_of(task, row, reading), reading[0][1], changes)
            )
