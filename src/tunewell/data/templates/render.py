"""Renders a conversation and finds the characters that the assistant wrote, with any template.

Few templates mark the assistant's turns, and many render a turn differently once another follows.
So the conversation is rendered again with markers in place of the replies: what differs is a reply.
"""

import os
import re
from typing import Any

from tunewell.data.conversations import Conversation, Message
from tunewell.data.rows import BadRow
from tunewell.errors import Refused, first_line

Span = tuple[int, int]
_MARKER = "\ue000reply\ue001"  # private-use characters survive trimming and change of case
_ASK, _REPLY = {"role": "user", "content": "\ue002"}, {"role": "assistant", "content": _MARKER}
_ANOTHER = "Choose another data.template"


class Template:
    """The tokenizer's chat template, which transformers renders in Jinja's sandbox."""

    def __init__(self, tokenizer: Any, title: str) -> None:
        self._tokenizer = tokenizer
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        specials = {*tokenizer.all_special_tokens, *filter(str.strip, added)}
        self._special = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
        try:
            _, found, last = self._render([_ASK, _REPLY]).partition(_MARKER)
            self._places_context = "\ue003" in self._render([_ASK | {"context": "\ue003"}, _REPLY])
        except BadRow as fault:
            raise Refused(f"data.template={title}: {fault.cause}. Correct the template.") from None
        if not found:
            raise Refused(
                f"data.template={title} never prints the assistant's message. "
                "It should loop over `messages` and print each one's `content`."
            )
        try:
            rendered = self._render([_ASK, _REPLY, _ASK, _REPLY])
            middle = rendered.partition(_MARKER)[2].partition(_ASK["content"])[0]
        except BadRow:  # a template for single exchanges
            middle = last
        # What follows a reply up to its end token: for the last turn, and for those before it.
        ending = re.match(rf"(?s).*?({self._special})", last)
        shared = os.path.commonprefix([last, middle]).rstrip()
        self.ends_replies = ending is not None
        self._closings = [
            ending[0] if ending else "",
            "" if ending and ending[0] in shared else shared,
        ]
        self._end_token = re.compile(rf"\s*({self._special})")
        early = self._end_token.match(middle)
        self.stop_tokens = list(dict.fromkeys(found[1] for found in (ending, early) if found))

    def prompt(self, conversation: Conversation) -> str:
        return self._render(self._messages(conversation), conversation.tools, prompt=True)

    def with_replies(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the span of each reply to be learned, with its end token."""
        messages, tools = self._messages(conversation), conversation.tools
        text = self._render(messages, tools)
        self._require_tools(text, messages, tools)
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        spans = self._verbatim(text, messages, tools, turns) or [
            self._rewritten(text, messages, tools, turn) for turn in turns
        ]
        return text, [
            (start, self._closed(text, end))
            for turn, (start, end) in zip(turns, spans, strict=True)
            if messages[turn].get("weight") != 0
        ]

    def _messages(self, conversation: Conversation) -> list[Message]:
        messages = [dict(message) for message in conversation.messages]
        if conversation.context:
            first = next((m for m in messages if m["role"] == "user"), messages[0])
            if self._places_context:
                first["context"] = conversation.context
            else:
                first["content"] += f"\n\n{conversation.context}"
        for message in messages:
            for token in self.stop_tokens if message["role"] == "assistant" else ():
                if message["content"].rstrip().endswith(token):  # the template adds its own
                    message["content"] = message["content"].rstrip().removesuffix(token)
        return messages

    def _render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the template fails ({first_line(error)})", _ANOTHER) from None
        return text

    def _require_tools(self, text: str, messages: list[Message], tools: Any) -> None:
        """A template that knows no tools drops them without a word."""
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        if tools and self._render(messages) == text:
            raise BadRow("the template leaves out the tools", f"{_ANOTHER}, such as chatml")
        if calls:
            bare = [{k: v for k, v in m.items() if k != "tool_calls"} for m in messages]
            if self._attempt(bare, tools) == text:
                raise BadRow("the template leaves out tool calls", f"{_ANOTHER}, such as chatml")

    def _attempt(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        try:
            return self._render(messages, tools, prompt=prompt)
        except BadRow:
            return ""

    def _verbatim(
        self, text: str, messages: list[Message], tools: Any, turns: list[int]
    ) -> list[Span] | None:
        """The usual case, in one rendering: every reply is printed as it is, or trimmed."""
        if any("tool_calls" in messages[turn] for turn in turns):
            return None
        marked = [_REPLY if i in turns else message for i, message in enumerate(messages)]
        frames = self._attempt(marked, tools).split(_MARKER)
        if len(frames) != len(turns) + 1:
            return None
        for trim in (str, str.strip):
            rebuilt, spans = frames[0], []
            for turn, frame in zip(turns, frames[1:], strict=True):
                reply = trim(messages[turn]["content"])
                spans.append((len(rebuilt), len(rebuilt) + len(reply)))
                rebuilt += reply + frame
            if rebuilt == text:
                return spans
        return None

    def _rewritten(self, text: str, messages: list[Message], tools: Any, turn: int) -> Span:
        """A reply that the template reshapes, such as a tool call or a <think> block."""
        before, after = messages[:turn], messages[turn + 1 :]
        opening, found, closing = self._attempt([*before, _REPLY, *after], tools).partition(_MARKER)
        asked = self._attempt(before, tools, prompt=True)
        prompted = asked != self._attempt(before, tools) and asked and text.startswith(asked)
        if found:
            start = len(os.path.commonprefix([text, opening]))
            start = min(start, len(asked)) if prompted else start
            # What follows the reply's own end token is the same in both renderings.
            rest = closing[self._closed(closing, 0) :]
            if text.endswith(rest) and start < len(text) - len(rest):
                return start, self._unclosed(text, len(text) - len(rest))
        so_far = self._attempt(messages[: turn + 1], tools).rstrip()
        if prompted and text.startswith(so_far) and len(so_far) > len(asked):
            return len(asked), self._unclosed(text, len(so_far))
        raise BadRow(f"the assistant's turn {turn + 1} can't be found in the text", _ANOTHER)

    def _closed(self, text: str, end: int) -> int:
        """Moves a reply's end past its end token."""
        if token := self._end_token.match(text, end):
            return token.end()
        return end + max(len(c) for c in [*self._closings, ""] if text.startswith(c, end))

    def _unclosed(self, text: str, end: int) -> int:
        """The inverse of `_closed`."""
        token = re.search(rf"({self._special})$", text[max(0, end - 200) : end])
        if token:
            return end - len(token[0])
        return end - max(len(c) for c in [*self._closings, ""] if text.endswith(c, 0, end))
