"""Parses a model's response into its text, its reasoning and its tool calls.

Each chat template has its own formats for these. They are inferred from how the template prints
made-up replies.
"""

import json
import os
import re
from contextlib import suppress
from typing import Any

from tunewell.rendering.templates.render import (
    MARKED_REPLY,
    MARKER,
    QUESTION,
    THOUGHT,
    Template,
    call_of,
)
from tunewell.rendering.templates.replies import written_as

_NAME = r"[\w.-]+"
_SPACE = r"\s*"
_ARGUMENTS = {"KEY1": "TEXT1", "KEY2": 24680, "KEY3": "TEXT3"}
_LEAD = 8  # characters before a function's name, by which a call is recognised


class Answers:
    """Parses responses that are written in the format of one chat template."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self.opening, _, self._closing = self._written(MARKED_REPLY).partition(MARKER)
        call = call_of("FUNCTION", _ARGUMENTS)
        once = self._written(call).removeprefix(self.opening)
        twice = self._written(call | {"tool_calls": call["tool_calls"] * 2})
        self._calls = _CallFormat(once, twice) if "FUNCTION" in once and "TEXT3" in once else None

        self._reasoning = self._learn_reasoning(call)

    def _learn_reasoning(self, call: dict[str, Any]) -> "_ReasoningFormat | None":
        """Infer how the template marks reasoning, or return None if it doesn't.

        Some templates close the reasoning differently before a tool call, or print it only there.
        """
        lead = self._calls.lead if self._calls else ""
        opening = ""
        closings: dict[str, str] = {}
        for reply, follower in ((MARKED_REPLY, MARKER), (call, lead)):
            written = self._written(reply | {"reasoning": THOUGHT})
            before, _, after = written.partition(THOUGHT)
            closing = after.partition(follower)[0] if follower and follower in after else ""
            if closing.strip() and not closings:
                opening = before
                closings = {closing: ""}
            elif closing.strip():
                closings.setdefault(closing, lead)
        return _ReasoningFormat(opening, closings) if closings else None

    def _written(self, reply: dict[str, Any]) -> str:
        """Return the text that a model would write for a reply, without the stop token."""
        text = written_as(self._template, [QUESTION, reply])
        stop = next((token for token in self._template.stop_tokens if text.endswith(token)), "")
        return text.removesuffix(stop)

    def read(self, written: str) -> dict[str, Any]:
        """Parse a response into `text`, and any `reasoning` and `tool_calls`.

        `written` is decoded with its special tokens. If the model was stopped before its answer
        began, `text` is empty.
        """
        result: dict[str, Any] = {}
        if self._reasoning:
            reasoning, written = self._reasoning.split(written)
            reasoning = self._template.special.sub("", reasoning).strip()
            if reasoning:
                result["reasoning"] = reasoning
        return self._read_after_reasoning(written) | result

    def _read_after_reasoning(self, written: str) -> dict[str, Any]:
        """Parse the part of a response that follows the reasoning into text and tool calls."""
        if self.opening.startswith(written):  # it was stopped within the opening
            return {"text": ""}
        written = written.removeprefix(self.opening).removesuffix(self._closing)
        text, calls = self._calls.split(written) if self._calls else (written, [])
        # The text must begin alike whether or not a call follows, since it is streamed before that.
        if calls:
            return {
                "text": self._template.special.sub("", text).rstrip().lstrip(" "),
                "tool_calls": [{"type": "function", "function": call} for call in calls],
            }
        if self._calls and self._calls.is_in(written):
            return {"text": written.lstrip(" ")}  # A malformed call is shown as it is.
        return {"text": self._template.special.sub("", text).strip(" ")}

    def read_unfinished(self, written: str) -> str:
        """Return the text so far, without what may yet turn out to be reasoning or a tool call."""
        if self._reasoning:
            written = self._reasoning.split(written)[1]
        if self.opening.startswith(written):
            return ""
        lead = self._calls.lead if self._calls else ""
        if not lead:
            return str(self._read_after_reasoning(written)["text"])
        starts = [match.start() for match in re.finditer(re.escape(lead[0]), written)]
        end = next((start for start in starts if _agree(written[start:], lead)), len(written))
        return str(self._read_after_reasoning(written[:end])["text"])


def _agree(first: str, second: str) -> bool:
    """Return whether either text begins with the other, ignoring white space."""
    shorter, longer = sorted((_without_space(first), _without_space(second)), key=len)
    return longer.startswith(shorter)


def _without_space(text: str) -> str:
    return "".join(text.split())


def _loosely(text: str) -> str:
    """Build a pattern that matches a text with any white space around its words."""
    return r"\s*" + "".join(rf"{re.escape(word)}\s*" for word in text.split())


class _ReasoningFormat:
    """How a template marks the start and the end of the reasoning."""

    def __init__(self, opening: str, closings: dict[str, str]) -> None:
        """Take the marks as the template prints them.

        Args:
            opening: It is empty if the template's prompt has opened the reasoning already.
            closings: Each with the text that must follow it, if any. The usual one comes first.
        """
        self._opening = opening
        self._closing = next(iter(closings))
        self._opens = re.compile(_loosely(opening))
        patterns = [
            f"{_loosely(closing).removeprefix(_SPACE)}(?={_loosely(follower)})"
            for closing, follower in closings.items()
        ]
        self._closes = re.compile("|".join(patterns))

    def split(self, written: str) -> tuple[str, str]:
        """Return the reasoning and what follows it. Reasoning that is never closed is cut off."""
        opening = self._opens.match(written)
        if not opening:
            is_within_opening = _without_space(self._opening).startswith(_without_space(written))
            if is_within_opening:
                return "", ""
            return "", written
        rest = written[opening.end() :]
        closing = self._closes.search(rest)
        mark = self._closing.strip()
        if closing and not mark.startswith(rest[closing.start() :]):
            return rest[: closing.start()], rest[closing.end() :]
        begun = next((mark[:n] for n in range(len(mark), 0, -1) if rest.endswith(mark[:n])), "")
        return rest.removesuffix(begun), ""


class _CallFormat:
    """How a template prints a tool call, whose arguments are either JSON or listed one by one."""

    def __init__(self, once: str, twice: str) -> None:
        """Infer the format from a reply that holds the made-up call once, and one with it twice."""
        self._before, _, after = once.rpartition("FUNCTION")
        self.lead = once.partition("FUNCTION")[0].strip()
        after_call = twice.partition("TEXT3")[2]
        # What stands before a function's name in the first call and in a later one.
        later = after_call.rpartition("FUNCTION")[0] if "FUNCTION" in after_call else self._before
        leads = "|".join(re.escape(text[-_LEAD:]) for text in (self._before, later[-2:]))
        self._start = re.compile(rf"(?:{leads})({_NAME})(?={re.escape(after[0])})")
        opening = _loosely(self._before).removeprefix(_SPACE)
        self._opening = re.compile(opening.replace("FUNCTION", _NAME))  # some name it twice
        self._first_key: re.Pattern[str] | None = None
        self._pair: re.Pattern[str] | None = None
        signs = re.split(r"KEY\d|TEXT\d|24680", after)
        if not re.search(r'\{\s*"KEY1":', after) and len(signs) == 7:
            last = os.path.commonprefix([signs[6], after_call]) if after_call else signs[6]
            self._learn_pairs([*signs[:6], last.rstrip()])

    def _learn_pairs(self, signs: list[str]) -> None:
        """Build the patterns that match arguments which are listed one by one.

        `signs` are the seven texts that the template prints around the made-up call's three keys
        and their values, which are a text, a number and a text.
        """
        first, opens_text, after_text, opens_other, after_other, _, last = signs
        self._are_quoted = opens_text != opens_other
        quote = after_text.removesuffix(after_other)
        following = rf"(?={_NAME}(?:{re.escape(opens_text)}|{re.escape(opens_other)}))"

        def value(name: str, opening: str, before_next: str, at_end: str) -> str:
            closing = f"{re.escape(before_next)}{following}|(?={re.escape(at_end)})"
            return f"{re.escape(opening)}(?P<{name}>.*?)(?:{closing})"

        text = value("text", opens_text, after_text, last)
        other = value("other", opens_other, after_other, last.removeprefix(quote))
        self._last = (last, last.removeprefix(quote))
        self._first_key = re.compile(re.escape(first))
        self._pair = re.compile(rf"({_NAME})(?:{text}|{other})", re.DOTALL)

    def is_in(self, written: str) -> bool:
        """Return whether a response holds the opening of a tool call."""
        return bool(self._before.strip() and self._opening.search(written))

    def split(self, written: str) -> tuple[str, list[dict[str, Any]]]:
        """Return the text before the first tool call, and the calls.

        If any call is malformed, the whole response is returned as text.
        """
        # The whole opening must be there, since an answer may be JSON with a "name" of its own.
        opening = self._opening.search(written)
        if not opening:
            return written, []
        calls: list[dict[str, Any]] = []
        position = max(0, opening.end() - _LEAD - 1)
        while start := self._start.search(written, position):
            try:
                arguments, position = self._arguments(written, start.end())
            except ValueError:
                return written, []
            calls.append({"name": start[1], "arguments": arguments})
        if not calls:
            return written, []
        return written[: opening.start()], calls

    def _arguments(self, written: str, position: int) -> tuple[Any, int]:
        """Parse the arguments that start at `position`, and return them with the position after.

        Raises `ValueError` if they are malformed.
        """
        if self._pair is None or self._first_key is None:
            return json.JSONDecoder().raw_decode(written, written.index("{", position))
        first = self._first_key.match(written, position)
        arguments: dict[str, Any] = {}
        position = first.end() if first else position
        while first and (pair := self._pair.match(written, position)):
            value = pair["other"] if pair["text"] is None else pair["text"]
            if pair["text"] is None or not self._are_quoted:
                with suppress(ValueError):
                    value = json.loads(value)
            arguments[pair[1]] = value
            position = pair.end()
        if arguments and not written.startswith(self._last, position):
            raise ValueError("the call doesn't end after its arguments")
        return arguments, position
