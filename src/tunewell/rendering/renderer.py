"""Renderers, which translate between rows of data and a language model's tokens.

A renderer builds the generation prompt, knows the stop tokens, and parses what the model writes.
The two built-in kinds also tokenize training texts and mark the tokens that carry a loss. No
renderer changes the tokenizer, so several of them can share one.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tunewell.data.chat.conversations import Conversation, conversation_of
from tunewell.data.encoding import Cells
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk, as_text, joined
from tunewell.job.schema import Job
from tunewell.rendering.image_tokens import ImageTokens
from tunewell.rendering.loss_masks import MaskingTokenizer, Text
from tunewell.rendering.templates import choice
from tunewell.rendering.templates.answers import Answers
from tunewell.rendering.templates.literal import without_marks
from tunewell.rendering.templates.render import Template
from tunewell.rendering.templates.replies import Replies
from tunewell.rendering.texts import readable_characters

if TYPE_CHECKING:
    from tunewell.models.spec import ModelSpec

Response = dict[str, Any]  # It has `text`, and may have `reasoning` and `tool_calls`.


class RenderedPrompt(NamedTuple):
    """A generation prompt, and the number of tokens that truncation removed from it."""

    example: Example
    lost_tokens: int = 0


class Renderer(ABC):
    """The format in which a language model is prompted, and in which it responds.

    By default a response is plain text that ends with the tokenizer's EOS token.

    Example:
        >>> prompt = renderer.generation_prompt({"prompt": ["2 + 2?"]}, chunk)
        >>> ids = generate(prompt.example.tokens, renderer.stop_ids)
        >>> renderer.parse_response(ids)
        {'text': '4'}

    Attributes:
        stop_ids: The tokens that end a response.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.stop_ids: list[int] = [tokenizer.eos_token_id]

    @property
    def chat_template(self) -> Any:
        """The Jinja source that is saved with the trained model, or None if there is none."""
        return self.tokenizer.chat_template

    @abstractmethod
    def prompt_ids(self, cells: Cells) -> list[int]:
        """Tokenize a row's text up to where the response begins, or raise `BadRow`."""

    def generation_prompt(self, cells: Cells, chunk: Chunk) -> RenderedPrompt:
        """Build a row's generation prompt, with its token ids and any media, or raise `BadRow`.

        `chunk` is the chunk that the row belongs to. It says where media files may be read from.
        """
        return RenderedPrompt(Example(0, np.array(self.prompt_ids(cells))))

    def parse_response(self, ids: list[int]) -> Response:
        """Decode the tokens that the model has generated into a response."""
        return {"text": self.tokenizer.decode(ids, skip_special_tokens=True).strip(" ")}

    def parse_partial_response(self, ids: list[int]) -> str:
        """Decode the prefix of an unfinished response's text that is safe to stream."""
        return str(self.parse_response(ids)["text"])

    def decode_reference(self, ids: list[int]) -> str:
        """Decode the supervised tokens of an example into a text for `parse_reference`."""
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def parse_reference(self, text: str) -> Response:
        """Parse a true reply, as it was rendered for training, to compare it with a response."""
        return {"text": text}


class PlainRenderer(Renderer):
    """The renderer of a user's own task, whose `encode` function makes the prompt's tokens."""

    def __init__(
        self, tokenizer: Any, encode: Callable[[Cells], Sequence[int] | np.ndarray]
    ) -> None:
        super().__init__(tokenizer)
        self._encode = encode

    def prompt_ids(self, cells: Cells) -> list[int]:
        return [int(token) for token in self._encode(cells)]


class _TextRenderer(Renderer):
    """What the built-in renderers share: they render a row as text, and then tokenize that.

    Attributes:
        tokenize: Call it with rendered texts to get their tokens and loss masks.
    """

    def __init__(self, spec: ModelSpec, job: Job, *, adds_prefix: bool) -> None:
        super().__init__(spec.tokenizer)
        self._spec = spec
        self._job = job
        self.tokenize = MaskingTokenizer(
            spec,
            job.data.max_length or 0,
            adds_prefix=adds_prefix,
            max_target=job.data.max_target_length,
        )

    def _tokenize_prompt(self, text: str) -> list[int]:
        limit = self._spec.length_limit or len(text)  # A longer prompt is refused or cut anyway.
        return self.tokenize.prompt_ids(text[: readable_characters(limit)])

    def decode_reference(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids))

    def parse_reference(self, text: str) -> Response:
        return {"text": text.replace(self.tokenizer.eos_token, "")}


class DocumentRenderer(_TextRenderer):
    """Renders plain documents, which the model learns whole and later continues."""

    def __init__(self, spec: ModelSpec, job: Job) -> None:
        super().__init__(spec, job, adds_prefix=True)

    @property
    def chat_template(self) -> Any:
        """The job's template if another of its sources has conversations, or else the model's."""
        return self._spec.trained_template or self.tokenizer.chat_template

    def render(self, cells: Cells) -> str:
        """Return a row's document, ending with exactly one EOS token."""
        eos = self.tokenizer.eos_token
        text = joined(cells["text"], "text").removesuffix(eos)
        return self._without_prefix(text) + eos

    def prompt_ids(self, cells: Cells) -> list[int]:
        return self._tokenize_prompt(self._without_prefix(joined(cells["text"], "text")))

    def _without_prefix(self, text: str) -> str:
        """Remove a BOS token that a text spells, since `tokenize` adds one itself."""
        return text.removeprefix(self.tokenize.prefix)


class ChatRenderer(_TextRenderer):
    """Renders conversations with the job's chat template, and parses replies in its format.

    Attributes:
        template: The chat template, with the job's variables and prompt prefix built in.
    """

    def __init__(self, spec: ModelSpec, job: Job, template: Template | None = None) -> None:
        """Load the template that the job names, unless another `template` is given."""
        super().__init__(spec, job, adds_prefix=False)
        data = job.data
        self.template = template or choice.load(
            self.tokenizer,
            data.template,
            data.template_args,
            self.tokenize.prefix,
            data.prompt_prefix,
        )
        self.stop_ids = self.tokenizer.convert_tokens_to_ids(self.template.stop_tokens)
        self._is_encoder_decoder = bool(spec.config.is_encoder_decoder)

    @property
    def chat_template(self) -> str:
        return self.template.source

    def with_variables(self, variables: dict[str, Any]) -> ChatRenderer:
        """Return a renderer whose template also sets these variables, or raise `Refused`."""
        template = choice.with_variables(self.tokenizer, self.template, variables)
        return ChatRenderer(self._spec, self._job, template)

    # Training texts

    def render(self, conversation: Conversation) -> list[Text]:
        """Render a conversation for training, and mark the characters that carry a loss.

        The result is usually one text. It is several if the template rewrites earlier replies,
        for example by dropping their reasoning.
        """
        learns_all = self._job.data.loss_on == "all" and not self._is_encoder_decoder
        rendered = self._replies.render(conversation)
        question = conversation.question()
        return [
            Text(as_text(each.text, "conversation"), None if learns_all else each.spans, question)
            for each in rendered
        ]

    def render_with_media(self, conversation: Conversation, chunk: Chunk) -> list[Text]:
        """Render a conversation for training, with the tokens that stand for its media."""
        return self._with_media(conversation, chunk, lambda: self.render(conversation))

    def conversation_ids(self, conversation: Conversation) -> list[int]:
        """Tokenize a whole conversation without a loss mask, for a model that scores it."""
        text = self.template.render(self.template.messages(conversation), conversation.tools)
        return self.tokenize.ids(text[: readable_characters(self._job.data.max_length or 0)])

    @cached_property
    def _replies(self) -> Replies:
        loss_on = self._job.data.loss_on
        return Replies(
            self.template,
            last_only=loss_on == "last" or self._is_encoder_decoder,
            may_divide=loss_on != "all",
        )

    # Media

    @cached_property
    def image_tokens(self) -> ImageTokens:
        """The tokens that stand for images. Only a model that takes images has them."""
        image_tokens = ImageTokens(self._spec)
        self.template.learn_images(image_tokens.token)
        return image_tokens

    def _with_media(
        self, conversation: Conversation, chunk: Chunk, render: Callable[[], list[Text]]
    ) -> list[Text]:
        """Call `render`, and expand the placeholders in its texts into the media's tokens."""
        if conversation.images:
            image_tokens = self.image_tokens  # The template must know the placeholder first.
            return image_tokens.expand(render(), conversation.images, chunk)
        texts = render()
        token = self._spec.media.placeholder if self._spec.media else None
        has_token = token and any(token in without_marks(each.text) for each in texts)
        if has_token and not self._job.data.ignore_columns:
            cause = f"the text holds {token}, and the row has no image"
            raise BadRow(cause, "Add it, and name its column in data.columns.image")
        return texts

    # Generation prompts

    def prompt_ids(self, cells: Cells) -> list[int]:
        return self._tokenize_prompt(self.template.prompt(conversation_of(cells, answered=False)))

    def generation_prompt(self, cells: Cells, chunk: Chunk) -> RenderedPrompt:
        conversation = conversation_of(
            cells, answered=False, takes_images=self._spec.media is not None
        )

        def render() -> list[Text]:
            return [Text(self.template.prompt(conversation), [], "")]

        if self._spec.media:
            (text,) = self._with_media(conversation, chunk, render)
        else:
            (text,) = render()
        if text.images:
            tokens = np.array(self.tokenize.prompt_ids(text.text))
            example = Example(0, tokens, media=self.image_tokens.place(text.images, tokens))
        else:
            example = Example(0, np.array(self._tokenize_prompt(text.text)))
        if not self._job.data.max_target_length:  # Only an encoder-decoder's source is truncated.
            return RenderedPrompt(example)
        _, lost_tokens = self.tokenize.source_ids(text.text)
        return RenderedPrompt(example, lost_tokens)

    # Responses. Those of an encoder-decoder are plain text, since its targets have no template.

    @cached_property
    def _answers(self) -> Answers:
        return Answers(self.template)

    def parse_response(self, ids: list[int]) -> Response:
        if self._is_encoder_decoder:
            return super().parse_response(ids)
        return self._answers.read(self.tokenizer.decode(ids))

    def parse_partial_response(self, ids: list[int]) -> str:
        if self._is_encoder_decoder:
            return super().parse_partial_response(ids)
        return self._answers.read_unfinished(self.tokenizer.decode(ids))

    def parse_reference(self, text: str) -> Response:
        for token in self.template.stop_tokens:
            if token in text:
                text = text.rstrip().removesuffix(token)
        if self._is_encoder_decoder:
            return super().parse_reference(text)
        return self._answers.read(text)


def tokenizer_to_save(tokenizer: Any, renderer: Renderer | None) -> Any:
    """Return a tokenizer that carries the renderer's chat template, for saving or exporting.

    The given tokenizer is left as it is.
    """
    if renderer is None or renderer.chat_template == tokenizer.chat_template:
        return tokenizer
    with_template = copy.copy(tokenizer)
    with_template.chat_template = renderer.chat_template
    return with_template
