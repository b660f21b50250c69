"""Tokenizes and validates the prompts of requests to a language model."""

import itertools
import json
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import jinja2.meta
import jinja2.sandbox
import numpy as np

from tunewell.data.encoding import EncodedChunk, EncodedRow, Encoding
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk
from tunewell.errors import Refused, quoted
from tunewell.inference.asking import NO_FILES, Asking
from tunewell.prepare.changed_text import ChangedText
from tunewell.rendering.renderer import ChatRenderer, RenderedPrompt, Renderer, tokenizer_to_save
from tunewell.rendering.templates.choice import without_argument
from tunewell.serving.changes import Changes
from tunewell.serving.parameters import TemplateVariables
from tunewell.serving.rejection import Rejected

KEPT_TEMPLATES = 8  # for different values of `chat_template_kwargs`
_REASONING_SWITCHES = {"enable_thinking", "thinking"}
_SET_BY_THE_SERVER = re.compile(
    r"messages|tools|add_generation_prompt|raise_exception|strftime_now|\w+_token"
)


@dataclass
class Tokenized:
    """A request's prompt, ready for the generator."""

    example: Example
    renderer: Renderer  # It has built the prompt, and so it must parse the response.
    changes: Changes
    tools: list[Any] | None = None  # as the request gave them


class Prompts:
    """Tokenizes the prompts of requests, and raises `BadRow` for one that the model can't take."""

    def __init__(self, asking: Asking) -> None:
        self._asking = asking
        renderer = asking.chat_renderer or asking.renderer
        self._changed_text = ChangedText(renderer.tokenizer, writes=False, renderer=renderer)
        self._renderer_with = lru_cache(KEPT_TEMPLATES)(self._build_renderer_with)

    def of_messages(
        self, messages: list[Any], tools: list[Any] | None, variables: TemplateVariables | None
    ) -> Tokenized:
        """Tokenize a conversation. `variables` are set in the chat template for this request."""
        renderer = self._asking.chat_renderer
        if renderer is None:
            raise BadRow("this model holds no conversations", "Use /v1/completions")
        if variables:
            renderer = self._renderer_with(json.dumps(variables, sort_keys=True))
        if not self._reads_parts:
            messages = [_with_line_breaks(message) for message in messages]
        prompt = renderer.generation_prompt({"messages": [messages], "tools": [tools]}, NO_FILES)
        return replace(self._checked(prompt, renderer, messages), tools=tools)

    @cached_property
    def _reads_parts(self) -> bool:
        """Whether the chat template prints a content that is a list of parts by itself.

        Such parts are joined as in training. For any other template, vLLM and llama-server put a
        line break between them, and clients rely on that.
        """
        renderer = self._asking.chat_renderer
        assert renderer is not None
        parts = [{"type": "text", "text": text} for text in ("\ue000", "\ue001")]
        try:
            text = tokenizer_to_save(renderer.tokenizer, renderer).apply_chat_template(
                [{"role": "user", "content": parts}], tokenize=False
            )
        except Exception:  # A template is a program, and may raise anything.
            return False
        return re.search("\ue000[^{]*\ue001", text) is not None  # and not as a raw list

    def of_completion(self, prompt: str | list[int]) -> Tokenized:
        """Tokenize the prompt of a completion request. Token ids are used as they are."""
        asking = self._asking
        if isinstance(prompt, str):
            return self._checked(asking.of_completion(prompt), asking.renderer, prompt)
        if not all(0 <= token < asking.task.spec.needed_rows for token in prompt):
            raise BadRow("a token id is outside this model's vocabulary", "Send the text")
        return self._checked(RenderedPrompt(Example(0, np.array(prompt))), asking.renderer, None)

    def _checked(self, prompt: RenderedPrompt, renderer: Renderer, given: Any) -> Tokenized:
        """Refuse a prompt that would break a batch, and record what tokenizing has changed.

        `given` is the request's own text or messages, or None if it sent token ids.
        """
        example = prompt.example
        if not len(example):
            raise BadRow("it has no tokens", "Fill it in")
        media = self._asking.task.spec.media
        image_token = media.placeholder if media else None
        if image_token and not example.media:
            # Such a token would ask for the features of another request's image.
            image_id = renderer.tokenizer.convert_tokens_to_ids(image_token)
            if image_id in example.tokens:
                raise BadRow(f"it holds {image_token}, and no image", "Remove that token")
        chunk = Chunk("The request", "row", [0], {"prompt": [given]})
        encoded = EncodedChunk.of([EncodedRow(0, [Encoding(example.tokens)], 0)], {}, {})
        if given is not None:
            self._changed_text.check(chunk, ["prompt"], encoded)
        remarks = [remark for _, remark in chunk.remarks]
        return Tokenized(example, renderer, Changes(len(example), prompt.lost_tokens, remarks))

    def _build_renderer_with(self, variables_as_json: str) -> Renderer:
        """Build a renderer whose template has a request's `chat_template_kwargs` set."""
        renderer = self._asking.chat_renderer
        if not isinstance(renderer, ChatRenderer):
            raise _bad_variables("This model's task uses no chat template. Leave it out.")
        variables = json.loads(variables_as_json)
        source = renderer.chat_template
        for name in variables:
            source = without_argument(source, name)  # A run may have saved a value for it.
        known = _variables_of(source)
        if renderer.template.reasoning_place is None:  # The model doesn't reason anyway.
            for name in _REASONING_SWITCHES - known:
                if variables.get(name) is False:
                    del variables[name]
            if not variables:
                return renderer
        for name in variables:
            if name not in known or _SET_BY_THE_SERVER.fullmatch(name):
                raise _bad_variables(
                    f"The model's template has no variable {quoted(name)} to set. Leave it out."
                )
        try:
            return renderer.with_variables(variables)
        except (Refused, BadRow) as error:
            raise _bad_variables(f"The template fails with these values: {error}") from None


def _with_line_breaks(message: dict[str, Any]) -> dict[str, Any]:
    """Return a message with a line break between each two adjacent text parts."""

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
    """Return the variables that a chat template reads and doesn't set itself."""
    source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source)  # a tag of transformers' own
    environment = jinja2.sandbox.SandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    return jinja2.meta.find_undeclared_variables(environment.parse(source))


def _bad_variables(message: str) -> Rejected:
    return Rejected(422, f"chat_template_kwargs: {message}", "chat_template_kwargs")
