"""Batches the requests to a language model, and turns its tokens into pieces of an answer."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunewell.data.order import seed_of
from tunewell.data.rows import BadRow
from tunewell.generation.decoding import Prompt, Sampling
from tunewell.inference.asking import Asking
from tunewell.inference.predictor import Predictor
from tunewell.serving.parameters import GenerationParameters
from tunewell.serving.prompts import Prompts, Tokenized
from tunewell.serving.queue import Queue, Work
from tunewell.serving.rejection import Rejected
from tunewell.serving.strict import StrictTools
from tunewell.tasks.base import Task

MAX_NEW_TOKENS = 1024  # unless the request says otherwise
CAPACITY = 64  # answers that may wait


@dataclass
class GenerationResult:
    answer: dict[str, Any]  # as `predict` gives it
    reason: str  # stop, length or tool_calls
    prompt_tokens: int
    tokens: int


class GenerationWork(Work):
    """One answer. Its events are the prompt's `Changes`, any streamed text, and an `GenerationResult`."""

    def __init__(
        self, tokenize: Callable[[], Tokenized], body: GenerationParameters, number: int
    ) -> None:
        """`number` counts the request's answers, so that each has random draws of its own."""
        super().__init__()
        self._tokenize = tokenize
        self._body = body
        self._sampling = _sampling_of(body, number)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        self._stops = [stop for stop in stops if stop]
        self._streams = bool(body.stream)
        self._prompt: Prompt | None = None
        self._written: list[int] = []
        self._sent = ""
        self._is_repeated = False

    def begin(self, limit: int) -> Prompt:
        """Returns the prompt to generate from. If its batch fails, this starts the answer anew."""
        if self._prompt:
            self._written = []
            self._is_repeated = True
            return self._prompt
        tokenized = self._tokenize()
        self.task = tokenized.task
        self._strict_tools = StrictTools(tokenized.tools)
        self._ids = tokenized.example.tokens.tolist()
        used = 1 if self.task.spec.config.is_encoder_decoder else len(self._ids)
        if used >= limit or len(self._ids) > limit:
            raise BadRow(
                f"its {len(self._ids):,} tokens are beyond the model's {limit:,}", "Shorten it"
            )
        body = self._body
        max_new_tokens = body.max_completion_tokens or body.max_tokens or MAX_NEW_TOKENS
        self._room = min(max_new_tokens, limit - used)
        self._prompt = Prompt(
            self._ids,
            self._room,
            self._sampling,
            on_token=self._on_token,
            on_end=self.end,
            media=tokenized.example.media,
            repetition_penalty=body.repetition_penalty or 1.0,
        )
        self.send(tokenized.changes)
        return self._prompt

    def _on_token(self, token: int) -> bool:
        try:
            return self._add(token)
        except Exception as error:  # It must not reach the loop that writes the whole batch.
            self.fail(error)
            return False

    def end(self) -> None:
        if self.is_over:
            return
        try:
            self.finish(self._ending())
        except Rejected as rejection:
            self.finish(rejection)
        except Exception as error:
            self.fail(error)

    def _add(self, token: int) -> bool:
        """Takes the next token, and returns whether the answer should go on."""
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
        return not self.is_over

    def _send_up_to(self, text: str) -> None:
        if self._streams and len(text) > len(self._sent) and text.startswith(self._sent):
            self.send(text[len(self._sent) :])
            self._sent = text

    def _ending(self) -> GenerationResult:
        answer = self.task.read_answer(self._written)
        reason = "length" if len(self._written) >= self._room else "stop"
        places = [answer["text"].index(stop) for stop in self._stops if stop in answer["text"]]
        if places:
            answer["text"], reason = answer["text"][: min(places)], "stop"
        if self._is_repeated and not answer["text"].startswith(self._sent):
            # In bf16, a smaller batch can round differently. What was streamed can't be taken back.
            raise RuntimeError("the answer had to be started again, and came out differently")
        self._send_up_to(answer["text"])
        if "tool_calls" in answer:
            reason = "tool_calls"
            if getattr(self._body, "parallel_tool_calls", None) is False:
                del answer["tool_calls"][1:]
            self._strict_tools.check(answer["tool_calls"])
        return GenerationResult(answer, reason, len(self._ids), len(self._written))


def _sampling_of(body: GenerationParameters, number: int) -> Sampling | None:
    """Returns None for greedy decoding, which `top_p`, `top_k` and `min_p` can't change."""
    if not body.temperature:
        return None
    seed = secrets.randbits(63) if body.seed is None else body.seed
    return Sampling(
        body.temperature,
        seed_of(seed, number),
        top_p=1.0 if body.top_p is None else body.top_p,  # 0 keeps only the likeliest token
        top_k=None if body.top_k in (0, -1) else body.top_k,
        min_p=body.min_p or 0.0,
    )


class GenerationBatcher:
    def __init__(self, predictor: Predictor) -> None:
        self.asking = Asking(predictor)
        self.prompts = Prompts(self.asking)
        self._generator = predictor.generator
        self.queue = Queue(self._run, self._generator.max_prompts, CAPACITY)

    def _run(self, works: list[GenerationWork]) -> None:
        begun: dict[Task, list[tuple[GenerationWork, Prompt]]] = {}
        for work in works:
            try:
                prompt = work.begin(self._generator.limit)
                begun.setdefault(work.task, []).append((work, prompt))
            except BadRow as fault:
                work.finish(Rejected(422, f"The prompt can't be used: {fault.cause}. {fault.fix}."))
            except Rejected as rejection:
                work.finish(rejection)
            except Exception as error:
                work.fail(error)
        for task, pairs in begun.items():
            answers = self._generator.answer([prompt for _, prompt in pairs], task.stop_ids)
            for (work, _), _ in zip(pairs, answers, strict=True):
                work.end()
