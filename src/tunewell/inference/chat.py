"""A conversation with a language model, whose answers arrive piece by piece."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tunewell.console import say, warn
from tunewell.data.encoding import Cells
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk
from tunewell.errors import Refused
from tunewell.generation.decoding import Prompt
from tunewell.inference.generation import RAISE_THE_LIMIT, prompt_of
from tunewell.inference.options import Decoding
from tunewell.inference.predictor import Predictor
from tunewell.job import code
from tunewell.tasks.base import Task

ROLES = {"messages": ["messages"]}


class Chat:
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
        self._task = predictor.build_task(task_class, job, ROLES)
        self._generator = predictor.generator
        self._system, self._decoding, self._turns = system, decoding, 0
        self._history: list[dict[str, Any]] = []
        self._keeps_history = _knows_conversations(predictor, self._task)

    def __call__(self, text: str, images: Sequence[str | Path] = ()) -> Iterator[str]:
        """Yield the answer's text in pieces. What has been written of it joins the history.

        Any reasoning is not part of that text, and is shown as a message before it.
        `images` are files or data URLs, which the model is shown before the text.
        """
        parts = [{"type": "image", "path": str(image)} for image in images]
        content = [*parts, {"type": "text", "text": text}] if images else text
        message = {"role": "user", "content": content}
        prompt = prompt_of(self._prompt(message), self._decoding, self._turns)
        self._turns += 1
        written: list[int] = []
        try:
            yield from self._pieces(prompt, written)
        finally:
            answer = self._task.read_answer(written)["text"]
            if answer.strip() and self._keeps_history:
                self._history += [message, {"role": "assistant", "content": answer}]

    def _pieces(self, prompt: Prompt, written: list[int]) -> Iterator[str]:
        """Yield the answer's text as it grows, and add its tokens to `written`."""
        shown = ""
        with closing(self._texts_so_far(prompt, written)) as texts:
            for text in texts:
                if len(text) > len(shown):
                    if not shown:
                        self._show_reasoning(written)
                    yield text[len(shown) :]
                    shown = text
        if not shown and self._show_reasoning(written) and len(written) >= prompt.max_new_tokens:
            warn(f"The reasoning was cut off before the answer began. {RAISE_THE_LIMIT}.")

    def _texts_so_far(self, prompt: Prompt, written: list[int]) -> Generator[str, None, None]:
        task = self._task
        with closing(self._generator.stream(prompt, task.stop_ids)) as tokens:
            for token in tokens:
                written.append(token)
                # U+FFFD stands for a character whose other bytes are yet to come.
                yield task.read_unfinished(written).rstrip("\ufffd")
        yield task.read_answer(written)["text"]

    def _show_reasoning(self, written: list[int]) -> bool:
        """Show the model's reasoning, and return whether it has any."""
        reasoning = self._task.read_answer(written).get("reasoning")
        if reasoning:
            say(f"Reasoning: {reasoning}")
        return bool(reasoning)

    def _prompt(self, message: dict[str, Any]) -> Example:
        limit = self._generator.limit
        room_to_answer = min(self._decoding.max_new_tokens or limit, limit // 4)
        prompt = self._tokenize(message)
        while len(prompt) + room_to_answer > limit and self._history:
            del self._history[:2]
            say(
                "The conversation is beyond the model's length, so its oldest exchange is left out."
            )
            prompt = self._tokenize(message)
        if len(prompt) > self._generator.max_prompt_tokens:
            raise Refused(
                f"The message's {len(prompt):,} tokens leave no room to answer. Shorten it."
            )
        return prompt

    def _tokenize(self, message: dict[str, Any]) -> Example:
        cells: Cells = {"messages": [[*self._history, message]], "system": [self._system]}
        try:
            return self._task.prompt(cells, Chunk("The chat", "row", [], {}, folder=Path.cwd()))
        except BadRow as fault:
            raise Refused(f"The message can't be used: {fault.cause}. {fault.fix}.") from None


def _knows_conversations(predictor: Predictor, task: Task) -> bool:
    """A translator or a summariser doesn't: it would take the earlier turns for its source."""
    template = getattr(task, "template", None)
    if not predictor.spec.config.is_encoder_decoder or (template and template.frames_prompts):
        return True
    trained = predictor.request.trained
    return bool(trained and {"messages", "history"} & set(trained.data.columns.roles()))
