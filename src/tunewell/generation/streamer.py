"""Streams a completion: its tokens as they are generated, and its text in pieces."""

import queue
import threading
from collections import abc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol

from tunewell.generation.generator import Generator, Prompt

# A tokenizer decodes the first bytes of a character as this, until the other bytes have come.
_INCOMPLETE_CHARACTER = "\ufffd"


class ResponseParser(Protocol):
    """The part of a `Renderer` that turns generated tokens into text."""

    def parse_response(self, ids: list[int]) -> dict[str, Any]:
        """Return a whole completion's `text`, with any `reasoning` and `tool_calls`."""

    def parse_partial_response(self, ids: list[int]) -> str:
        """Return an unfinished completion's text, without what may become reasoning or a call."""


class TextStreamer:
    """Turns a completion's tokens into pieces of text that join to the response's whole text.

    A piece can't be taken back. So the streamer holds back what later tokens may still change: half
    a character, white space that the end would trim, and the beginning of a stop string.

    Example:
        for piece in TextStreamer(renderer).pieces(stream_tokens(generator, prompt)):
            print(piece, end="")
    """

    def __init__(self, parser: ResponseParser, stop_strings: abc.Sequence[str] = ()) -> None:
        """Start an empty stream. Its text ends before the first of the `stop_strings`."""
        self.tokens: list[int] = []
        self.streamed = ""  # all pieces so far
        self.met_stop_string = False
        self._parser = parser
        self._stop_strings = [stop for stop in stop_strings if stop]
        self._was_restarted = False

    def add(self, token: int) -> str:
        """Take the next token, and return the text that has become final, which may be empty."""
        self.tokens.append(token)
        text = self._parser.parse_partial_response(self.tokens)
        if any(stop in text for stop in self._stop_strings):
            self.met_stop_string = True
            return ""
        text = text.rstrip(_INCOMPLETE_CHARACTER).rstrip()
        text = text[: len(text) - self._length_of_begun_stop(text)]
        if len(text) <= len(self.streamed):
            return ""
        return self._advance_to(text)

    def flush(self) -> str:
        """Return the text that was held back. Call this after the last token."""
        return self._advance_to(self.response()["text"])

    def pieces(self, tokens: abc.Iterable[int]) -> abc.Iterator[str]:
        """Yield the text of a whole completion in pieces, none of them empty, as tokens arrive."""
        for token in tokens:
            if piece := self.add(token):
                yield piece
            if self.met_stop_string:
                break
        if piece := self.flush():
            yield piece

    def response(self) -> dict[str, Any]:
        """Parse the tokens so far as a whole response, whose text ends before any stop string."""
        response = self._parser.parse_response(self.tokens)
        text = response["text"]
        starts = [text.index(stop) for stop in self._stop_strings if stop in text]
        if starts:
            self.met_stop_string = True
            response["text"] = text[: min(starts)]
        return response

    def restart(self, *, keep_streamed: bool) -> None:
        """Forget the tokens, because they will be generated again.

        With `keep_streamed`, no piece is repeated, and a text that departs from them is an error.
        """
        if not keep_streamed:
            self.streamed = ""
        self.tokens = []
        self.met_stop_string = False
        self._was_restarted = keep_streamed

    def _length_of_begun_stop(self, text: str) -> int:
        """Return the length of the longest end of the text with which a stop string begins."""
        lengths = (
            length
            for stop in self._stop_strings
            for length in range(len(stop))
            if text.endswith(stop[:length])
        )
        return max(lengths, default=0)

    def _advance_to(self, text: str) -> str:
        """Return the part of the text that has not been streamed, and count it as streamed."""
        if self._was_restarted and not text.startswith(self.streamed):
            # In bf16, a batch of another size can round differently.
            raise RuntimeError("the answer had to be started again, and came out differently")
        piece = text[len(self.streamed) :]
        self.streamed += piece
        return piece


def stream_tokens(generator: Generator, prompt: Prompt) -> abc.Generator[int, None, None]:
    """Yield one completion's tokens as they are generated. Closing the iterator stops the model."""
    tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    closed = threading.Event()

    def on_token(token: int) -> bool:
        tokens.put(token)
        return not closed.is_set()

    def generate() -> None:
        try:
            next(generator.generate([replace(prompt, on_token=on_token)]))
        finally:
            tokens.put(None)

    with ThreadPoolExecutor(1) as thread:
        generation = thread.submit(generate)
        try:
            yield from iter(tokens.get, None)
            generation.result()  # This raises the thread's error, if it had one.
        finally:
            closed.set()
