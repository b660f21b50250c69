"""A conversation with a language model, whose answers arrive piece by piece."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tunewell.console import say, warn
from tunewell.data.encoding import Cells
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk
from tunewell.errors import Refused
from tunewell.generation.generator import Prompt, length_limit, max_prompt_tokens
from tunewell.generation.streamer import TextStreamer, stream_tokens
from tunewell.inference.generation import RAISE_THE_LIMIT, prompt_of
from tunewell.inference.options import Decoding
from tunewell.inference.predictor import Predictor
from tunewell.job import code
from tunewell.rendering.renderer import ChatRenderer, Renderer

ROLES = {"messages": ["messages"]}


class Chat:
    """Keeps a conversation's history, and generates the reply to each new message."""

    def __init__(self, predictor: Predictor, system: str | None, decoding: Decoding) -> None:
        task_class = predictor.inference_class
        if not task_class.head.is_generative or not task_class.detector.fits(ROLES):
            lack = "holds no conversations" if task_class.head.is_generative else "doesn't write"
            raise Refused(
                f"{predictor.spec.source.name} is a model for {code.name_of(predictor.task_name)}, "
                f"which {lack}. Use predict."
            )
        job = predictor.request.job.model_copy(deep=True)
        job.eval.samples = job.eval.metric = job.eval.turns = None
        renderer = predictor.build_task(task_class, job, ROLES).renderer
        assert renderer is not None
        self._renderer = renderer
        self._spec = predictor.spec
        self._generator = predictor.generator
        self._system = system
        self._decoding = decoding
        self._turns = 0
        self._history: list[dict[str, Any]] = []
        self._keeps_history = _knows_conversations(predictor, renderer)

    def __call__(self, text: str, images: Sequence[str | Path] = ()) -> Iterator[str]:
        """Yield the answer's text in pieces. Whatever was generated joins the history.

        Any reasoning is not part of that text, and is shown as a message before it.
        `images` are files or data URLs, which the model is shown before the text.
        """
        parts = [{"type": "image", "path": str(image)} for image in images]
        content = [*parts, {"type": "text", "text": text}] if images else text
        message = {"role": "user", "content": content}
        stop_ids = self._renderer.stop_ids
        prompt = prompt_of(self._prompt(message), self._decoding, self._turns, stop_ids)
        self._turns += 1
        streamer = TextStreamer(self._renderer)
        try:
            yield from self._pieces(prompt, streamer)
        finally:
            answer = streamer.response()["text"]
            if answer.strip() and self._keeps_history:
                self._history += [message, {"role": "assistant", "content": answer}]

    def _pieces(self, prompt: Prompt, streamer: TextStreamer) -> Iterator[str]:
        """Yield the answer's text as it is generated. Any reasoning is shown before it begins."""
        with closing(stream_tokens(self._generator, prompt)) as tokens:
            pieces = streamer.pieces(tokens)
            first = next(pieces, None)
            reasoning = streamer.response().get("reasoning")
            if reasoning:
                say(f"Reasoning: {reasoning}")
            if first:
                yield first
                yield from pieces
            elif reasoning and len(streamer.tokens) == prompt.max_new_tokens:
                warn(f"The reasoning was cut off before the answer began. {RAISE_THE_LIMIT}.")

    def _prompt(self, message: dict[str, Any]) -> Example:
        """Render the conversation, and drop its oldest exchanges until a reply fits after it."""
        limit = length_limit(self._spec)
        room_to_answer = min(self._decoding.max_new_tokens or limit, limit // 4)
        prompt = self._tokenize(message)
        while len(prompt) + room_to_answer > limit and self._history:
            del self._history[:2]
            say(
                "The conversation is beyond the model's length, so its oldest exchange is left out."
            )
            prompt = self._tokenize(message)
        if len(prompt) > max_prompt_tokens(self._spec):
            raise Refused(
                f"The message's {len(prompt):,} tokens leave no room to answer. Shorten it."
            )
        return prompt

    def _tokenize(self, message: dict[str, Any]) -> Example:
        """Render the history and the new message as a generation prompt."""
        cells: Cells = {"messages": [[*self._history, message]], "system": [self._system]}
        chunk = Chunk("The chat", "row", [], {}, folder=Path.cwd())
        try:
            return self._renderer.generation_prompt(cells, chunk).example
        except BadRow as fault:
            raise Refused(f"The message can't be used: {fault.cause}. {fault.fix}.") from None


def _knows_conversations(predictor: Predictor, renderer: Renderer) -> bool:
    """Return whether the model should be given a chat's earlier turns.

    A translator or a summariser should not, since it would take them for part of its source.
    """
    if not predictor.spec.config.is_encoder_decoder:
        return True
    if isinstance(renderer, ChatRenderer) and renderer.template.frames_prompts:
        return True
    trained = predictor.request.trained
    return bool(trained and {"messages", "history"} & set(trained.data.columns.roles()))
