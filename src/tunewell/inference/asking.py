"""A prompt's tokens as the trained model knows them, for a lone text or conversation."""

from pathlib import Path
from typing import Any

import numpy as np

from tunewell.data import columns
from tunewell.data.columns import Roles
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk
from tunewell.inference.predictor import Predictor
from tunewell.rendering.renderer import Renderer
from tunewell.tasks.base import Task

CONVERSATIONS = {"messages": ["messages"], "tools": ["tools"]}
_NO_FILES = Chunk("The request", "row", [], {})


def name_of(predictor: Predictor) -> str:
    request = predictor.request
    return (request.folder.path if request.folder else Path(request.job.model)).name


def task_for(predictor: Predictor, roles: Roles) -> Task:
    job = predictor.request.job.model_copy(deep=True)
    job.eval.samples = job.eval.metric = job.eval.turns = None
    return predictor.build_task(predictor.inference_class, job, roles)


class Asking:
    def __init__(self, predictor: Predictor) -> None:
        task_class, spec = predictor.inference_class, predictor.spec
        self.name, self.can_chat = name_of(predictor), task_class.detector.fits(CONVERSATIONS)
        self.is_taught_to_answer = self.can_chat and bool(
            spec.tokenizer.chat_template or spec.config.is_encoder_decoder
        )
        own = columns.without_answers({role: [role] for role in task_class.shapes[0].required})
        self._role = "text" if self.can_chat else next(iter(own))
        self._tokenizer = spec.tokenizer
        # The conversations' task is built last, so that its template stays on the tokenizer.
        self.text_task = (
            None if self.is_taught_to_answer else task_for(predictor, {self._role: [self._role]})
        )
        self.chat_task = task_for(predictor, CONVERSATIONS) if self.can_chat else None
        self.template = getattr(self.chat_task, "template", None)
        task = self.text_task or self.chat_task
        assert task is not None
        self.task, self.stop_ids = task, task.stop_ids  # for a text

    @property
    def renderer(self) -> Renderer:
        return self.task.renderer

    def of_messages(self, messages: list[Any], tools: list[Any] | None = None) -> Example:
        """An image must be a data URL, since whoever asks may not read this machine's files."""
        if self.chat_task is None:
            raise BadRow("this model holds no conversations", "Give it a text")
        return self.chat_task.prompt({"messages": [messages], "tools": [tools]}, _NO_FILES)

    def of_text(self, text: str) -> Example:
        """A user's message, for a model that was taught to answer. Otherwise it is continued."""
        if self.text_task:
            return self.text_task.prompt({self._role: [text]}, _NO_FILES)
        return self.of_messages([{"role": "user", "content": text}])

    def of_completion(self, text: str) -> Example:
        """Like `of_text`, unless the text has been through the template already."""
        if self.is_taught_to_answer and self.template and self.template.special.match(text):
            return Example(
                0, np.array(self._tokenizer(text, add_special_tokens=False)["input_ids"])
            )
        return self.of_text(text)
