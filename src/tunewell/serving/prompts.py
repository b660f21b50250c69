"""Turns what a request gives a language model into tokens, or finds out why that can't be done."""

import copy
import itertools
import json
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import jinja2.meta
import jinja2.sandbox
import numpy as np

from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk
from tunewell.errors import Refused, quoted
from tunewell.inference.asking import Asking
from tunewell.prepare.changed_text import ChangedText
from tunewell.rendering.renderer import Renderer
from tunewell.rendering.templates.choice import without_argument
from tunewell.serving.changes import Changes
from tunewell.serving.parameters import TemplateVariables
from tunewell.serving.rejection import Rejected
from tunewell.tasks.base import Task

KEPT_TEMPLATES = 8  # for different values of `chat_template_kwargs`
_REASONING_SWITCHES = {"enable_thinking", "thinking"}
_SET_BY_THE_SERVER = re.compile(
    r"messages|tools|add_generation_prompt|raise_exception|strftime_now|\w+_token"
)


@dataclass
class Tokenized:
    example: Example
    task: Task  # whose template has made the prompt, and so must read the answer
    changes: Changes
    tools: list[Any] | None = None  # as the request gave them

    @property
    def renderer(self) -> Renderer:
        return self.task.renderer


class Prompts:
    """Each method raises `BadRow` for a prompt that the model can't be given."""

    def __init__(self, asking: Asking) -> None:
        self._asking = asking
        self._changed_text = ChangedText(asking.task.tokenizer, writes=False)
        self._task_with = lru_cache(KEPT_TEMPLATES)(self._build_task_with)

    def of_messages(
        self, messages: list[Any], tools: list[Any] | None, variables: TemplateVariables | None
    ) -> Tokenized:
        """Renders a conversation, with further `variables` for the chat template."""
        task = self._asking.chat_task
        if task is None:
            raise BadRow("this model holds no conversations", "Use /v1/completions")
        if variables:
            task = self._task_with(json.dumps(variables, sort_keys=True))
        if not self._reads_parts:
            messages = [_with_line_breaks(message) for message in messages]
        cells: Cells = {"messages": [messages], "tools": [tools]}
        # The chunk has no folder, so that no image can name one of this machine's files.
        example = task.prompt(cells, Chunk("The request", "row", [], {}))
        tokenized = self._checked(example, task, messages, task.lost_of_prompt(cells))
        return replace(tokenized, tools=tools)

    @cached_property
    def _reads_parts(self) -> bool:
        """Whether the chat template prints a content that is a list of parts by itself.

        Such parts are joined as in training. For any other template, vLLM and llama-server put a
        line break between them, and clients rely on that.
        """
        assert self._asking.chat_task is not None
        parts = [{"type": "text", "text": text} for text in ("\ue000", "\ue001")]
        try:
            text = self._asking.chat_task.tokenizer.apply_chat_template(
                [{"role": "user", "content": parts}], tokenize=False
            )
        except Exception:  # A template is a program, and may raise anything.
            return False
        return re.search("\ue000[^{]*\ue001", text) is not None  # and not as a raw list

    def of_completion(self, prompt: str | list[int]) -> Tokenized:
        """Reads a text as `predict` does. Token ids go in as they are."""
        task = self._asking.task
        if not isinstance(prompt, str):
            if not all(0 <= token < task.spec.needed_rows for token in prompt):
                raise BadRow("a token id is outside this model's vocabulary", "Send the text")
            return self._checked(Example(0, np.array(prompt)), task, None, 0)
        example = self._asking.of_completion(prompt)
        lost_tokens = 0
        if task is self._asking.chat_task:
            lost_tokens = task.lost_of_prompt({"messages": [[{"role": "user", "content": prompt}]]})
        return self._checked(example, task, prompt, lost_tokens)

    def _checked(self, example: Example, task: Task, given: Any, lost_tokens: int) -> Tokenized:
        """Refuses tokens that would break a batch, and notes what became of the `given` text."""
        if not len(example):
            raise BadRow("it has no tokens", "Fill it in")
        image_token = task.spec.media.placeholder if task.spec.media else None
        if image_token and not example.media:
            # Such a token would ask for the features of another request's image.
            image_id = task.tokenizer.convert_tokens_to_ids(image_token)
            if image_id in example.tokens:
                raise BadRow(f"it holds {image_token}, and no image", "Remove that token")
        chunk = Chunk("The request", "row", [0], {"prompt": [given]})
        encoded = EncodedChunk.of([EncodedRow(0, [Encoding(example.tokens)], 0)], {}, {})
        if given is not None:
            self._changed_text.check(chunk, ["prompt"], encoded)
        remarks = [remark for _, remark in chunk.remarks]
        return Tokenized(example, task, Changes(len(example), lost_tokens, remarks))

    def _build_task_with(self, variables_as_json: str) -> Task:
        """Builds a copy of the chat task whose template has these variables set."""
        task = self._asking.chat_task
        assert task is not None
        variables = json.loads(variables_as_json)
        source = task.tokenizer.chat_template
        for name in variables:
            source = without_argument(source, name)  # A run may have saved a value for it.
        known = _variables_of(source)
        template = getattr(task, "template", None)
        if template and template.reasoning_place is None:  # The model doesn't reason anyway.
            for name in _REASONING_SWITCHES - known:
                if variables.get(name) is False:
                    del variables[name]
            if not variables:
                return task
        for name in variables:
            if name not in known or _SET_BY_THE_SERVER.fullmatch(name):
                raise _bad_variables(
                    f"The model's template has no variable {quoted(name)} to set. Leave it out."
                )
        # A task installs its template on the tokenizer, so this one needs a tokenizer of its own.
        spec = copy.copy(task.spec)
        spec.tokenizer = copy.copy(task.tokenizer)
        job = task.job.model_copy(deep=True)
        job.data.template = "auto"
        job.data.template_args = variables
        try:
            return type(task)(spec, job, task.roles)
        except (Refused, BadRow) as error:
            raise _bad_variables(f"The template fails with these values: {error}") from None


def _with_line_breaks(message: dict[str, Any]) -> dict[str, Any]:
    """Puts a line break between each two text parts that follow one another."""

    def is_text(part: Any) -> bool:
        if isinstance(part, dict):
            return part.get("type") in ("text", "input_text", "output_text")
        return isinstance(part, str)

    content = message.get("content")
    if not isinstance(content, list):
        return message
    parts = content[:1]
    for before, part in itertools.pairwise(content):
        parts += ["\n", part] if is_text(before) and is_text(part) else [part]
    return message | {"content": parts}


def _variables_of(source: str) -> set[str]:
    """Returns the variables that a chat template reads and doesn't set itself."""
    source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source)  # a tag of transformers' own
    environment = jinja2.sandbox.SandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    return jinja2.meta.find_undeclared_variables(environment.parse(source))


def _bad_variables(message: str) -> Rejected:
    return Rejected(422, f"chat_template_kwargs: {message}", "chat_template_kwargs")
