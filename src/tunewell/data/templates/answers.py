"""Reads what a model has written back into a text, its reasoning and its tool calls.

Each template has formats of its own. They are learned from how it prints made-up replies.
"""

import json
import os
import re
from contextlib import suppress
from typing import Any

from tunewell.data.templates.render import (
    MARKED_REPLY,
    MARKER,
    QUESTION,
    THOUGHT,
    Template,
    call_of,
)
from tunewell.data.templates.replies import written_as

_NAME = r"[\w.-]+"
_ARGUMENTS = {"KEY1": "TEXT1", "KEY2": 24680, "KEY3": "TEXT3"}
_LEAD = 8  # characters before a function's name, by which a call is recognised


class Answers:
    def __init__(self, template: Template) -> None:
        self._template = template
        self.opening, _, self._closing = self._written(MARKED_REPLY).partition(MARKER)
        thinking = self._written(MARKED_REPLY | {"reasoning": THOUGHT}).partition(MARKER)[0]
        before, has_thought, after = thinking.partition(THOUGHT)
        self._thinking = None
        if has_thought and after.strip():
            pattern = f"{_loosely(before)}(.*?){_loosely(after)}"
            self._thinking = re.compile(pattern, re.DOTALL)
        call = self._written(call_of("FUNCTION", _ARGUMENTS)).removeprefix(self.opening)
        self._calls = _CallFormat(call) if "FUNCTION" in call and "TEXT3" in call else None

    def _written(self, reply: dict[str, Any]) -> str:
        text = written_as(self._template, [QUESTION, reply])
        stop = next((token for token in self._template.stop_tokens if text.endswith(token)), "")
        return text.removesuffix(stop)

    def read(self, written: str) -> dict[str, Any]:
        """Returns `text`, and any `reasoning` and `tool_calls`. `written` keeps special tokens."""
        result: dict[str, Any] = {}
        thinking = self._thinking.match(written) if self._thinking else None
        if thinking:
            written = written[thinking.end() :]
            if thinking[1].strip():
                result["reasoning"] = thinking[1].strip()
        written = written.removeprefix(self.opening).removesuffix(self._closing)
        text, calls = self._calls.split(written) if self._calls else (written, [])
        if calls:
            result["tool_calls"] = [{"type": "function", "function": call} for call in calls]
            text = text.strip()
        elif self._calls and self._calls.is_in(written):
            return {"text": written} | result  # a broken call is shown as it is
        return {"text": self._template.special.sub("", text).strip(" ")} | result


def _loosely(text: str) -> str:
    """A pattern for a text in which white space may vary."""
    return r"\s*" + "".join(rf"{re.escape(word)}\s*" for word in text.split())


class _CallFormat:
    """How a template prints a call. The arguments are JSON, or stand one by one."""

    def __init__(self, sample: str) -> None:
        before, _, after = sample.rpartition("FUNCTION")
        self._before = before
        self._start = re.compile(rf"{re.escape(before[-_LEAD:])}({_NAME})(?={re.escape(after[0])})")
        self._is_json = re.search(r'\{\s*"KEY1":', after) is not None
        signs = re.split(r"KEY\d|TEXT\d|24680", after)
        self._pair = None
        if not self._is_json and len(signs) == 7:
            _, opens_text, after_text, opens_other, after_other, _, last = map(re.escape, signs)
            # What follows the last argument, less the quote that closes a text.
            quote = os.path.commonprefix([signs[2], signs[6]])
            end = re.escape(signs[6].removeprefix(quote) if signs[2] != signs[4] else signs[6])
            self._are_quoted = signs[1] != signs[3]
            self._first = re.compile(re.escape(signs[0]))
            self._pair = re.compile(
                rf"({_NAME})(?:{opens_text}(?P<text>.*?)(?:{after_text}(?={_NAME}{opens_other})|{last})"
                rf"|{opens_other}(?P<other>.*?)(?:{after_other}(?={_NAME}{opens_other})|{end}))",
                re.DOTALL,
            )

    def is_in(self, written: str) -> bool:
        return bool(self._before.strip()) and self._before.strip() in written

    def split(self, written: str) -> tuple[str, list[dict[str, Any]]]:
        """Returns the text before the first call, and the calls. None counts if one is broken."""
        first = self._start.search(written)
        # The whole opening must be there, since an answer may be JSON with a "name" of its own.
        text = written[: first.start(1)] if first else ""
        opening = re.search(_loosely(self._before) + r"\Z", text)
        if not first or not opening:
            return written, []
        calls, position = [], first.start()
        while start := self._start.search(written, position):
            try:
                arguments, position = self._arguments(written, start.end())
            except ValueError:
                return written, []
            calls.append({"name": start[1], "arguments": arguments})
        return text[: opening.start()], calls

    def _arguments(self, written: str, position: int) -> tuple[Any, int]:
        if self._pair is None:
            return json.JSONDecoder().raw_decode(written, written.index("{", position))
        first = self._first.match(written, position)
        arguments: dict[str, Any] = {}
        position = first.end() if first else position
        while first and (pair := self._pair.match(written, position)):
            value = pair["other"] if pair["text"] is None else pair["text"]
            if pair["text"] is None or not self._are_quoted:
                with suppress(ValueError):
                    value = json.loads(value)
            arguments[pair[1]], position = value, pair.end()
        return arguments, position
