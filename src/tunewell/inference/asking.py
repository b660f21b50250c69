"""Builds generation prompts for single texts and conversations, which come from no data file."""

from pathlib import Path
from typing import Any

import numpy as np

from tunewell.data import columns
from tunewell.data.columns import Roles
from tunewell.data.encoding import Cells
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk
from tunewell.inference.predictor import Predictor
from tunewell.rendering.renderer import ChatRenderer, RenderedPrompt, Renderer
from tunewell.tasks.base import Task

CONVERSATIONS = {"messages": ["messages"], "tools": ["tools"]}
# This chunk has no folder, so that no image in a request can name one of this machine's files.
NO_FILES = Chunk("The request", "row", [], {})


def name_of(predictor: Predictor) -> str:
    """Return the name under which a model is served or exported: that of its run or its folder."""
    request = predictor.request
    return (request.folder.path if request.folder else Path(request.job.model)).name


def task_for(predictor: Predictor, roles: Roles) -> Task:
    """Build the task that reads inputs with these column roles at inference."""
    job = predictor.request.job.model_copy(deep=True)
    job.eval.samples = job.eval.metric = job.eval.turns = None
    return predictor.build_task(predictor.inference_class, job, roles)


def _renderer_of(task: Task) -> Renderer:
    assert task.renderer is not None, "only a language model is asked"
    return task.renderer


class Asking:
    """Prompts a language model in the format that it was trained on.

    Attributes:
        name: The model's name.
        can_chat: Whether the model's task takes conversations.
        is_taught_to_answer: Whether a text is a user's message. If not, the model continues it.
        task: The task that reads a single text.
        renderer: That task's renderer.
        chat_renderer: The renderer of conversations, if the model takes them.
    """

    def __init__(self, predictor: Predictor) -> None:
        task_class = predictor.inference_class
        spec = predictor.spec
        self.name = name_of(predictor)
        self.can_chat = task_class.detector.fits(CONVERSATIONS)
        self.is_taught_to_answer = self.can_chat and bool(
            spec.tokenizer.chat_template or spec.config.is_encoder_decoder
        )
        inputs = columns.without_answers({role: [role] for role in task_class.shapes[0].required})
        self._text_role = "text" if self.can_chat else next(iter(inputs))
        text_roles = {self._text_role: [self._text_role]}
        self.task = task_for(predictor, CONVERSATIONS if self.is_taught_to_answer else text_roles)
        self.renderer = _renderer_of(self.task)
        self.stop_ids = self.renderer.stop_ids
        self.chat_renderer: Renderer | None = None
        if self.is_taught_to_answer:
            self.chat_renderer = self.renderer
        elif self.can_chat:
            self.chat_renderer = _renderer_of(task_for(predictor, CONVERSATIONS))

    def of_messages(self, messages: list[Any], tools: list[Any] | None = None) -> RenderedPrompt:
        """Build the prompt for a conversation. Any image in it must be a data URL."""
        if self.chat_renderer is None:
            raise BadRow("this model holds no conversations", "Give it a text")
        cells: Cells = {"messages": [messages], "tools": [tools]}
        return self.chat_renderer.generation_prompt(cells, NO_FILES)

    def of_text(self, text: str) -> RenderedPrompt:
        """Build the prompt for a text, which a chat model answers and another model continues."""
        if self.is_taught_to_answer:
            return self.of_messages([{"role": "user", "content": text}])
        return self.renderer.generation_prompt({self._text_role: [text]}, NO_FILES)

    def of_completion(self, text: str) -> RenderedPrompt:
        """Build the prompt for a text that the client may have put through the template itself.

        Such a text starts with a special token, and is tokenized as it is.
        """
        renderer = self.renderer
        if isinstance(renderer, ChatRenderer) and renderer.template.special.match(text):
            ids = renderer.tokenizer(text, add_special_tokens=False)["input_ids"]
            return RenderedPrompt(Example(0, np.array(ids)))
        return self.of_text(text)
