"""Renders conversations with a tokenizer's chat template, and learns that template's habits."""

import json
import re
from os.path import commonprefix
from typing import Any

from tunewell.data.conversations import Conversation, Message
from tunewell.data.rows import BadRow
from tunewell.errors import Refused, first_line

MARKER = "\ue000reply\ue001"  # private-use characters survive trimming and change of case
MARKED_REPLY = {"role": "assistant", "content": MARKER}
ANOTHER = "Choose another data.template"
_ASK = {"role": "user", "content": "\ue002"}


class Template:
    """The tokenizer's chat template, which transformers renders in Jinja's sandbox."""

    def __init__(self, tokenizer: Any, title: str) -> None:
        self._tokenizer = tokenizer
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        specials = sorted({*tokenizer.all_special_tokens, *filter(str.strip, added)}, key=len)
        self._special = re.compile("|".join(map(re.escape, reversed(specials))))
        self._end_token = re.compile(rf"\s*({self._special.pattern})")

        last = self._after_last_reply(title)
        self._places_context = "\ue003" in self.attempt(
            [_ASK | {"context": "\ue003"}, MARKED_REPLY]
        )
        twice = self.attempt([_ASK, MARKED_REPLY, _ASK, MARKED_REPLY])
        middle = twice.partition(MARKER)[2].partition(_ASK["content"])[0]
        ending, early = self._special.search(last), self._end_token.match(middle)
        self.ends_replies = ending is not None
        self.stop_tokens = list(dict.fromkeys(m[0].strip() for m in (ending, early) if m))
        # What closes a reply: the text up to the end token, or in a turn that gets none, the text
        # that it shares with the last turn.
        shared = commonprefix([last[: ending.start()] if ending else last, middle]).rstrip()
        self._closings = [last[: ending.end()] if ending else "", shared, ""]

    def _after_last_reply(self, title: str) -> str:
        """Also finds out whether contents must be lists of parts, as for models that see images."""
        self._in_parts = False
        plain = self.attempt([_ASK, MARKED_REPLY])
        self._in_parts = MARKER not in plain
        _, found, last = self.attempt([_ASK, MARKED_REPLY]).partition(MARKER)
        if found:
            return last
        self._in_parts = False
        try:
            self.render([_ASK, MARKED_REPLY])
        except BadRow as fault:
            raise Refused(f"data.template={title}: {fault.cause}. Correct the template.") from None
        raise Refused(
            f"data.template={title} never prints the assistant's message. "
            "It should loop over `messages` and print each one's `content`."
        )

    def prompt(self, conversation: Conversation) -> str:
        return self.render(self.messages(conversation), conversation.tools, prompt=True)

    def messages(self, conversation: Conversation) -> list[Message]:
        """With the context placed, and without end tokens that the template would double."""
        messages = [dict(message) for message in conversation.messages]
        if conversation.context:
            first = next((m for m in messages if m["role"] == "user"), messages[0])
            if self._places_context:
                first["context"] = conversation.context
            else:
                first["content"] += f"\n\n{conversation.context}"
        for message in messages:
            for token in self.stop_tokens if message["role"] == "assistant" else ():
                if message["content"].rstrip().endswith(token):
                    message["content"] = message["content"].rstrip().removesuffix(token)
        return messages

    def render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        if self._in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]

        def rendered(given: list[Message]) -> str:
            text: str = self._tokenizer.apply_chat_template(
                given, tools=tools, add_generation_prompt=prompt, tokenize=False
            )
            return text

        try:
            try:
                return rendered(messages)
            except TypeError:  # some templates want a call's arguments as a string
                return rendered([_with_text_arguments(message) for message in messages])
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the template fails ({first_line(error)})", ANOTHER) from None

    def attempt(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """Empty if the template refuses these messages."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except BadRow:
            return ""

    def closed(self, text: str, end: int) -> int:
        """Moves the end of a reply's content past its end token."""
        if token := self._end_token.match(text, end):
            return token.end()
        return end + max(len(c) for c in self._closings if text.startswith(c, end))

    def agreement(self, text: str, other: str) -> int:
        """How far two renderings agree, not counting half a special token."""
        length = len(commonprefix([text, other]))
        nearby = self._special.finditer(text, max(0, length - 100), length + 100)
        return next((m.start() for m in nearby if m.start() < length < m.end()), length)


def _with_text_arguments(message: Message) -> Message:
    def spelled(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [c | {"function": spelled(c["function"])} for c in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
