"""Batches the requests to a model that doesn't generate, such as a classifier or an embedder."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tunewell.data import columns
from tunewell.data.rows import Chunk
from tunewell.errors import quoted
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
Input = dict[str, str | list[int]]  # Each role has a text, or that text's token ids.


@dataclass
class PredictionResult:
    """One input's prediction, and what happened to the input on its way into the model."""

    prediction: dict[str, Any]  # as `predict` gives it
    output: Tensor  # the head's, for the input's first example
    changes: Changes


class PredictionWork(Work):
    """One input to predict from. Its only event is a `PredictionResult`."""

    def __init__(self, cells: Input) -> None:
        super().__init__()
        self.cells = cells


class PredictionBatcher:
    """Serves a model that predicts in one forward pass, as `predict` would run it.

    Attributes:
        roles: The column roles that an input's one or two texts fill, in order.
        required_roles: The first of those roles, without which an input is rejected.
        task: The task for an input that has only the required roles.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.queue = Queue(self._run, BATCH_SIZE, CAPACITY)
        self.sides = predictor.inference_class.sides
        self.roles, self.required_roles = _input_roles(predictor)
        self._tasks: dict[tuple[str, ...], Task] = {}
        self.task = self._task_for(self.required_roles)
        self._changed_text = None
        if self.task.tokenizer is not None:
            self._changed_text = ChangedText(self.task.tokenizer, writes=False)

    def input_of(self, texts: list[str] | dict[str, str]) -> Input:
        """Give each of one input's texts its role. Raise `Rejected` for too many or too few."""
        if isinstance(texts, dict):
            if not set(self.required_roles) <= set(texts) <= set(self.roles):
                form = json.dumps(dict.fromkeys(self.roles, "..."))
                raise Rejected(422, f"An input has the keys {quoted(list(texts))}. Give {form}.")
            return {role: texts[role] for role in self.roles if role in texts}
        if len(texts) > len(self.roles):
            raise Rejected(
                422,
                "A list of two is a pair, which this model does not read. "
                'A batch is [["a"], ["b"]].',
            )
        if len(texts) < len(self.required_roles):
            fix = f"Give {json.dumps(self.required_roles)}"
            if "/rerank" in self.task.head.routes:
                fix = 'Give ["first", "second"], or use /rerank'
            raise Rejected(422, f"The model was trained on pairs. {fix}.")
        return dict(zip(self.roles, texts, strict=False))

    def label_scores(self, result: PredictionResult, *, raw: bool) -> list[float]:
        """Return a result's score for each of the task's labels, or its logits if `raw`."""
        scores = self.task.head.label_scores(result.output, self.task.targets, raw=raw)
        assert scores is not None, "only a head that scores labels is asked for them"
        return scores

    def format(self, result: PredictionResult, *, raw: bool) -> Any:
        """Return the body with which /predict answers one input.

        That is every label with its score, the highest first, as in TEI. If the model scores no
        labels, it is the prediction's entities, or else the prediction as `predict` gives it.
        """
        prediction = result.prediction
        if "entities" in prediction:
            return [entity | {"score": entity["confidence"]} for entity in prediction["entities"]]
        if not self.task.head.scores_labels:
            return prediction
        scores = zip(self.task.targets.names, self.label_scores(result, raw=raw), strict=True)
        ranked = sorted(scores, key=lambda pair: -pair[1])
        if "label" not in prediction and "labels" not in prediction:
            return [prediction | {"label": label, "score": score} for label, score in ranked]
        chosen = prediction.get("labels", [prediction.get("label")])
        return [
            {"label": label, "score": score, "predicted": label in chosen}
            for label, score in ranked
        ]

    def _task_for(self, roles: tuple[str, ...]) -> Task:
        """Return the task that reads inputs with these roles. Each is built once."""
        if roles not in self._tasks:
            self._tasks[roles] = task_for(self.predictor, {role: [role] for role in roles})
        return self._tasks[roles]

    def _run(self, works: list[PredictionWork]) -> None:
        """Predict a batch of works, together for all those that have the same roles."""
        by_roles = defaultdict(list)
        for work in works:
            try:
                work.cells = {role: self._as_text(cell) for role, cell in work.cells.items()}
                by_roles[tuple(work.cells)].append(work)
            except Rejected as rejection:
                work.finish(rejection)
        for roles, alike in by_roles.items():
            self._predict_alike(self._task_for(roles), alike)

    def _as_text(self, cell: str | list[int]) -> str:
        """Return an input as a text, and decode it if it was sent as token ids."""
        if isinstance(cell, str):
            return cell
        if not all(0 <= token < len(self.task.tokenizer) for token in cell):
            raise Rejected(
                422, "A token id is outside this model's vocabulary. Send the text itself."
            )
        return str(self.task.tokenizer.decode(cell, skip_special_tokens=True))

    def _predict_alike(self, task: Task, works: list[PredictionWork]) -> None:
        """Run the model on inputs that have the task's roles, and finish each work."""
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


def _input_roles(predictor: Predictor) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the roles that a request's texts can fill, in order, and those that they must fill."""
    task_class = predictor.inference_class
    shape = task_class.shapes[0]
    required = tuple(columns.without_answers({role: [] for role in shape.required})) or ("text",)
    if task_class.head.media:
        return (task_class.head.media.role,), (task_class.head.media.role,)
    if task_class.sides:  # A lone text is a query.
        return (task_class.sides["query"],), (task_class.sides["query"],)

    # A reward model reads a pair as a prompt and its response.
    has_pairs = any("text_pair" in shape.optional for shape in task_class.shapes)
    if len(required) > 1 or not (has_pairs or task_class.reads_conversations):
        return required, required
    pair = (*required, "text_pair")
    trained = predictor.request.trained
    if trained and {"text_pair", "positive", "chosen"} & set(trained.data.columns.roles()):
        return pair, pair
    return pair, required
