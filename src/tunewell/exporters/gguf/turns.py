"""Learns a chat template as a table of the texts that it prints between a conversation's parts.

Ollama can't run Jinja, so the Modelfile needs the template in another language. Made-up
conversations are rendered with a marker for each part, and most templates turn out to print a
text between two markers that depends on nothing but those two.
"""

import itertools
import json
import re
import time
from contextlib import suppress
from typing import Any

from tunewell.data.chat.conversations import Conversation
from tunewell.data.chat.messages import Message
from tunewell.data.rows import BadRow
from tunewell.rendering.templates.render import MARKED_REPLY, QUESTION, THOUGHT, Template, call_of

Table = dict[tuple[str, str], str]  # the text between two parts, by their names

_MARKER = re.compile("\ue000(\\w+)\ue001")
_ARGUMENTS = {"a": "b", "c": [1, 2]}
_FUNCTION = {
    "name": "f",
    "description": "g",
    "parameters": {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]},
}
_TOOL = {"type": "function", "function": _FUNCTION}

# Each made-up conversation is the list of its parts. "function" defines a tool, "call" names one
# and is followed by its arguments, and "tool" is a call's result.
_SYSTEM = ["system user"]
_HISTORY = ["user assistant user", "user assistant user assistant user"]
_SYSTEM_AND_HISTORY = ["system user assistant user assistant user"]
_TOOLS = [
    "function user",
    "system function function user assistant user",
    "function user call arguments tool",
    "function user call arguments call arguments tool tool assistant user",
    "function user assistant call arguments tool call arguments tool assistant call arguments tool",
]


def _marker(part: str) -> str:
    return f"\ue000{part}\ue001"


class Turns:
    """What a chat template prints around the parts of a conversation.

    Attributes:
        between: The table. It is empty if not even a single question fits into one.
        trimmed: The roles whose content loses the white space around it.
        wraps_functions: Whether a tool is defined as {"type": "function", "function": ...}.
        thinks: Whether a reply may begin with reasoning between <think> and </think>.
        differences: The kinds of prompts for which the table is not exact.
    """

    def __init__(self, template: Template) -> None:
        self._template = template
        self.between: Table = {}
        self.trimmed: list[str] = []
        self.differences: list[str] = []
        with_tool = self._prompt("function user")
        self.wraps_functions = json.dumps(_TOOL) in with_tool
        self.knows_tools = with_tool not in ("", self._prompt("user"))
        reasoned = template.try_render([QUESTION, MARKED_REPLY | {"reasoning": THOUGHT}])
        self.thinks = "</think>" in reasoned
        if not self._learn(["user"]):
            return
        self._learn_or_note(_SYSTEM, "a system prompt")
        self._learn_or_note(_HISTORY, "earlier turns")
        if not self.differences:
            self._learn_or_note(_SYSTEM_AND_HISTORY, "a system prompt with earlier turns")
        self._learn(_TOOLS)
        self._learn_trimming()
        if time.strftime("%Y") in self._prompt("user"):
            self.differences.append("the date, which stays that of the export")

        # Whatever the template refuses or can't express still gets a reasonable prompt.
        self.between.setdefault(("start", "system"), self.between["start", "user"])
        self.between.setdefault(("system", "user"), "\n\n")
        self.between.setdefault(("user", "assistant"), self.between["user", "end"])
        self.between.setdefault(("assistant", "user"), self.between["start", "user"])

    @property
    def has_tools(self) -> bool:
        """Whether the table covers tools, calls and their results."""
        return ("call", "arguments") in self.between

    def _learn_or_note(self, conversations: list[str], title: str) -> None:
        """Add a conversation to the table, or record that the table is not exact for it.

        A conversation that the template refuses is ignored, since it has no trained prompt.
        """
        results = [self._learn([each]) for each in conversations if self._prompt(each)]
        if not all(results):
            self.differences.append(title)

    def _learn(self, conversations: list[str]) -> bool:
        """Add to the table, unless a conversation contradicts it or has its parts out of order."""
        table = dict(self.between)
        for parts in conversations:
            text = self._prompt(parts).replace(json.dumps(_ARGUMENTS), _marker("arguments"))
            definition = json.dumps(_TOOL if self.wraps_functions else _FUNCTION)
            pieces = _MARKER.split(text.replace(definition, _marker("function")))
            if pieces[1::2] != parts.split():
                return False
            pairs = itertools.pairwise(["start", *parts.split(), "end"])
            for pair, between in zip(pairs, pieces[::2], strict=True):
                if table.setdefault(pair, between) != between:
                    return False
        self.between = table
        return True

    def _learn_trimming(self) -> None:
        """Find the roles whose content the template strips of surrounding white space."""
        is_exact = True
        conversations = {"system": _SYSTEM[0], "user": "user", "assistant": _HISTORY[0]}
        if self.has_tools:
            conversations["tool"] = _TOOLS[2]
        for role, parts in conversations.items():
            expected = self._prompt(parts)
            padded = self._prompt(parts, padded=role)
            if f"{_marker(role)} " in padded and padded != expected:
                expected = expected.replace(_marker(role), f" {_marker(role)} ")
            else:
                self.trimmed.append(role)
            is_exact = is_exact and padded == expected
        if not is_exact:
            self.differences.append("white space around a message")

    def _prompt(self, parts: str, padded: str | None = None) -> str:
        """Render a made-up conversation, or return "" if the template refuses it."""
        messages: list[Message] = []
        tools: list[Any] = []
        for part in parts.split():
            if part == "function":
                tools.append(_TOOL)
            elif part == "call":
                call = call_of(_marker("call"), _ARGUMENTS)
                call["tool_calls"][0]["id"] = _marker("id")
                if messages[-1]["role"] == "assistant":
                    messages[-1].setdefault("tool_calls", []).extend(call["tool_calls"])
                else:
                    messages.append(call)
            elif part != "arguments":
                content = f" {_marker(part)} " if part == padded else _marker(part)
                messages.append({"role": part, "content": content})
                if part == "tool":  # a template that prints these can't be a table
                    messages[-1] |= {"name": _marker("name"), "tool_call_id": _marker("id")}
        with suppress(BadRow):
            return self._template.prompt(Conversation(messages, tools=tools or None))
        return ""
