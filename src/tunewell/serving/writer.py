"""Batches the requests to a language model, and turns its tokens into pieces of an answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tunewell.data.examples import Example
from tunewell.data.rows import BadRow
from tunewell.inference.asking import Asking
from tunewell.inference.generation import prompt_of
from tunewell.inference.options import Decoding
from tunewell.inference.predictor import Predictor
from tunewell.models.generation import Prompt
from tunewell.serving.protocol import Rejected
from tunewell.serving.queue import Queue, Work
from tunewell.tasks.base import Task

CAPACITY = 64  # answers that may wait


@dataclass
class Ending:
    answer: dict[str, Any]  # as `predict` gives it
    reason: str  # stop, length or tool_calls
    prompt_tokens: int
    tokens: int


class Writing(Work):
    """Its events are a first empty piece of text, further ones if it streams, and an `Ending`."""

    def __init__(
        self,
        tokenize: Callable[[], Example],
        task: Task,
        decoding: Decoding,
        number: int,
        stops: list[str],
        streams: bool,
    ) -> None:
        super().__init__()
        self._tokenize, self.task, self._decoding, self._number = tokenize, task, decoding, number
        self._stops, self._streams = stops, streams
        self._written: list[int] = []
        self._sent, self._has_ended = "", False

    def begin(self, limit: int) -> Prompt:
        prompt = self._tokenize()
        self._ids = prompt.tokens
        used = 1 if self.task.spec.config.is_encoder_decoder else len(self._ids)
        if used >= limit or len(self._ids) > limit:
            raise BadRow(
                f"its {len(self._ids):,} tokens are beyond the model's {limit:,}", "Shorten it"
            )
        self._room = min(self._decoding.max_new_tokens or limit, limit - used)
        self.send("")
        return replace(
            prompt_of(prompt, self._decoding, self._number), on_token=self._add, on_end=self.end
        )

    def _add(self, token: int) -> bool:
        self._written.append(token)
        if self._stops or self._streams:
            text = self.task.read_unfinished(self._written)
            if any(stop in text for stop in self._stops):
                return False
            # Held back: half a character, space that the end may trim, and a stop string's start.
            text = text.rstrip("\ufffd").rstrip()
            begun = [
                size
                for stop in self._stops
                for size in range(len(stop))
                if text.endswith(stop[:size])
            ]
            self._send_up_to(text[: len(text) - max(begun, default=0)])
        return not self.is_abandoned

    def _send_up_to(self, text: str) -> None:
        if self._streams and len(text) > len(self._sent) and text.startswith(self._sent):
            self.send(text[len(self._sent) :])
            self._sent = text

    def end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        answer = self.task.read_answer(self._written)
        reason = "length" if len(self._written) >= self._room else "stop"
        places = [answer["text"].index(stop) for stop in self._stops if stop in answer["text"]]
        if places:
            answer["text"], reason = answer["text"][: min(places)], "stop"
        self._send_up_to(answer["text"])
        self.send(
            Ending(
                answer,
                "tool_calls" if "tool_calls" in answer else reason,
                len(self._ids),
                len(self._written),
            )
        )


class Writer:
    def __init__(self, predictor: Predictor) -> None:
        self.asking, self._generator = Asking(predictor), predictor.generator
        self.queue = Queue(self._run, self._generator.max_prompts, CAPACITY)

    def _run(self, works: list[Writing]) -> None:
        begun: dict[Task, list[tuple[Writing, Prompt]]] = {}
        for work in works:
            try:
                prompt = work.begin(self._generator.limit)
                begun.setdefault(work.task, []).append((work, prompt))
            except BadRow as fault:
                work.send(Rejected(422, f"The prompt can't be used: {fault.cause}. {fault.fix}."))
        for task, pairs in begun.items():
            answers = self._generator.answer([prompt for _, prompt in pairs], task.stop_ids)
            for (work, _), _ in zip(pairs, answers, strict=True):
                work.end()
