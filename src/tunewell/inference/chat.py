"""A conversation with a language model, whose answers arrive piece by piece."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tunewell.console import say
from tunewell.data.encoding import Cells
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk
from tunewell.errors import Refused
from tunewell.inference.generation import prompt_of
from tunewell.inference.options import Decoding
from tunewell.inference.predictor import Predictor
from tunewell.job import code

ROLES = {"messages": ["messages"]}


class Chat:
    def __init__(self, predictor: Predictor, system: str | None, decoding: Decoding) -> None:
        task_class = predictor.task_class.prediction_task()
        if not task_class.head.is_generative or not task_class.fits(ROLES):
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

    def __call__(self, text: str, images: Sequence[str | Path] = ()) -> Iterator[str]:
        """Yields the answer's pieces. What has been written of it joins the history.

        `images` are files or data URLs, which the model is shown before the text.
        """
        parts = [{"type": "image", "path": str(image)} for image in images]
        content = [*parts, {"type": "text", "text": text}] if images else text
        message = {"role": "user", "content": content}
        prompt, task = self._prompt(message), self._task
        written: list[int] = []
        pieces = self._generator.stream(
            prompt_of(prompt, self._decoding, self._turns), task.stop_ids, written
        )
        self._turns += 1
        try:
            with closing(pieces):
                yield from _without_opening(pieces, task.answer_opening)
        finally:
            answer = task.read_answer(written)["text"]
            if answer.strip():
                self._history += [message, {"role": "assistant", "content": answer}]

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


def _without_opening(pieces: Iterator[str], opening: str) -> Iterator[str]:
    """Leaves out what a template has every answer begin with, such as an empty think block."""
    held = ""
    for piece in pieces if opening else ():
        held += piece
        if len(held) >= len(opening) or not opening.startswith(held):
            break
    if held.removeprefix(opening):
        yield held.removeprefix(opening)
    yield from pieces
