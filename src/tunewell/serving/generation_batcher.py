"""Batches the requests to a language model, and streams each one's response."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunewell.data.order import seed_of
from tunewell.data.rows import BadRow
from tunewell.generation.generator import (
    Completion,
    Prompt,
    Sampling,
    length_limit,
    max_prompt_tokens,
)
from tunewell.generation.streamer import TextStreamer
from tunewell.inference.asking import Asking
from tunewell.inference.predictor import Predictor
from tunewell.models.spec import ModelSpec
from tunewell.serving.parameters import GenerationParameters
from tunewell.serving.prompts import Prompts, Tokenized
from tunewell.serving.queue import Queue, Work
from tunewell.serving.rejection import Rejected
from tunewell.serving.strict import StrictTools

MAX_NEW_TOKENS = 1024  # unless the request says otherwise
CAPACITY = 64  # completions that may wait


@dataclass
class GenerationResult:
    """A finished completion, with the counts of tokens for OpenAI's `usage`."""

    response: dict[str, Any]  # as `predict` gives it
    finish_reason: str  # stop, length or tool_calls
    prompt_tokens: int
    completion_tokens: int


class GenerationWork(Work):
    """One completion of a request.

    Its events are the prompt's `Changes`, then any streamed text, and then a `GenerationResult`.
    """

    def __init__(
        self, tokenize: Callable[[], Tokenized], body: GenerationParameters, number: int
    ) -> None:
        """`number` counts the request's completions, so that each has random draws of its own."""
        super().__init__()
        self._tokenize = tokenize
        self._body = body
        self._sampling = _sampling_of(body, number)
        # `begin` sets these on the model's thread, which alone may use the tokenizer.
        self._prompt: Prompt | None = None
        self._streamer: TextStreamer
        self._strict_tools: StrictTools

    def begin(self, spec: ModelSpec) -> Prompt:
        """Return the prompt to generate from. After a failed batch, this restarts the stream."""
        if self._prompt:
            self._streamer.restart(keep_streamed=bool(self._body.stream))
            return self._prompt
        tokenized = self._tokenize()
        self._strict_tools = StrictTools(tokenized.tools)
        ids = tokenized.example.tokens.tolist()
        if len(ids) > max_prompt_tokens(spec):
            cause = f"its {len(ids):,} tokens are beyond the model's {length_limit(spec):,}"
            raise BadRow(cause, "Shorten it")
        body = self._body
        stop_strings = [body.stop] if isinstance(body.stop, str) else body.stop
        self._streamer = TextStreamer(tokenized.renderer, stop_strings or ())
        self._prompt = Prompt(
            ids,
            body.max_completion_tokens or body.max_tokens or MAX_NEW_TOKENS,
            tokenized.renderer.stop_ids,
            self._sampling,
            media=tokenized.example.media,
            repetition_penalty=body.repetition_penalty or 1.0,
            on_token=self._on_token,
            on_finish=self._on_finish,
        )
        self.send(tokenized.changes)
        return self._prompt

    def _on_token(self, token: int) -> bool:
        """Take the next token, and return whether the completion should go on."""
        with self.ending_on_error():
            if self._body.stream or self._body.stop:
                self._stream(self._streamer.add(token))
            else:  # Nobody needs the text yet, so it isn't decoded for every token.
                self._streamer.tokens.append(token)
        return not (self.is_over or self._streamer.met_stop_string)

    def _on_finish(self, completion: Completion) -> None:
        """Send the rest of the text and the result, without waiting for the rest of the batch."""
        if not self.is_over:
            with self.ending_on_error():
                self._stream(self._streamer.flush())
                self.finish(self._result(completion))

    def _stream(self, piece: str) -> None:
        if piece and self._body.stream:
            self.send(piece)

    def _result(self, completion: Completion) -> GenerationResult:
        """Parse a finished completion. Raise `Rejected` if it breaks a strict tool's schema."""
        assert self._prompt is not None
        response = self._streamer.response()
        reason: str = "stop" if self._streamer.met_stop_string else completion.finish_reason
        if "tool_calls" in response:
            reason = "tool_calls"
            if getattr(self._body, "parallel_tool_calls", None) is False:
                del response["tool_calls"][1:]
            self._strict_tools.check(response["tool_calls"])
        return GenerationResult(response, reason, len(self._prompt.ids), len(completion.tokens))


def _sampling_of(body: GenerationParameters, number: int) -> Sampling | None:
    """Return a request's sampling settings, or None if it asks for greedy decoding."""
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
    """Serves a language model. It gives the generator all the prompts that have been waiting."""

    def __init__(self, predictor: Predictor) -> None:
        self.asking = Asking(predictor)
        self.prompts = Prompts(self.asking)
        self._spec = predictor.spec
        self._generator = predictor.generator
        self.queue = Queue(self._run, self._generator.max_prompts, CAPACITY)

    def _run(self, works: list[GenerationWork]) -> None:
        """Generate a batch's completions. A prompt that can't be used ends only its own work."""
        prompts = []
        for work in works:
            with work.ending_on_error():
                try:
                    prompts.append(work.begin(self._spec))
                except BadRow as fault:
                    message = f"The prompt can't be used: {fault.cause}. {fault.fix}."
                    raise Rejected(422, message) from None
        # Only neighbours with the same stop tokens can share a forward pass.
        prompts.sort(key=lambda prompt: tuple(prompt.stop_ids))
        for _ in self._generator.generate(prompts):
            pass  # Each work has received its completion already, through `on_finish`.
